#pragma once

#include "device/core/params.h"

// How a Hopper kernel cuts up its GEMM. Shared by host and device.
//
// Rows (wgmma's M) are the output's channels and columns (N) are its pixels. Channel counts are
// nearly always multiples of M's fixed 64, while N, any multiple of 8, can be fitted to the image
// and to the SM count.
namespace kiln::device::hopper {

constexpr int kBlockRows = 64;
constexpr int kWarpgroup = 128;
constexpr int kSwizzleBytes = 128;
constexpr int kTileAlignment = 1024;
constexpr int kBarrierBytes = 1024;  // ClusterReduce's, and 63 stages' of the rings

// The operand that two CTAs share: each loads half of it, for both.
enum class Multicast { kNone, kRows, kColumns };

struct Tiling {
  int consumers = 1;      // warpgroups
  bool pingpong = false;  // they take turns on tiles of their own, instead of splitting one's rows
  int blocks = 1;         // of 64 rows, for each consumer
  int columns = 64;
  bool pixel_rows = false;  // rows and columns trade places, for a channels-first output
  int split = 1;            // CTAs of a cluster that share one tile's reduction
  Multicast multicast = Multicast::kNone;
  int resident = 1;             // CTAs that fit an SM
  int producers = 1;            // warps
  int transformers = 0;         // warps that apply the prologue, and fill the producers' warpgroups
  int producer_registers = 40;  // what the producers and transformers need
  int spare_registers = 40;     // what a consumer needs beside its accumulators
  int stages = 2;
  int feed_bytes = 0;            // of all the operands' buffers
  int second_stages = 0;         // of the second filter's ring, in a fused pair
  bool second_overlaps = false;  // its next GEMM runs during each store, in more registers
  int piece = 32;                // columns that the epilogue stages at a time
  int buffers = 2;               // pieces that each consumer has room for
  // Elements in each store. 8 and 16 mean results transposed by stmatrix; others go through f32.
  int store_vector = 1;
  int run = 0;  // steps after which the accumulators are added to a second set, if ever
  KILN_FIELDS(consumers, pingpong, blocks, columns, pixel_rows, split, multicast, resident,
              producers, transformers, producer_registers, spare_registers, stages, feed_bytes,
              second_stages, second_overlaps, piece, buffers, store_vector, run);

  [[nodiscard]] KILN_CONSTEXPR int tile_consumers() const { return pingpong ? 1 : consumers; }
  [[nodiscard]] KILN_CONSTEXPR int tile_blocks() const { return blocks * tile_consumers(); }
  [[nodiscard]] KILN_CONSTEXPR int rows() const { return kBlockRows * tile_blocks(); }
  [[nodiscard]] KILN_CONSTEXPR int accumulators() const { return blocks * columns / 2; }
  [[nodiscard]] KILN_CONSTEXPR int pair() const { return multicast == Multicast::kNone ? 1 : 2; }
  [[nodiscard]] KILN_CONSTEXPR int cluster() const { return split * pair(); }

  [[nodiscard]] KILN_CONSTEXPR int pieces() const {
    return ceil_div(own_columns(), piece) * blocks;
  }

  [[nodiscard]] KILN_CONSTEXPR int producer_groups() const {
    return ceil_div(producers + transformers, 4);
  }
  [[nodiscard]] KILN_CONSTEXPR int needed_registers() const {
    return accumulators() * (second_overlaps || run > 0 ? 2 : 1) + spare_registers;
  }
  // Each quarter of an SM has 16384 registers for its share of the warps.
  [[nodiscard]] KILN_CONSTEXPR int even_registers() const {
    return 512 / ceil_div((4 * consumers + producers + transformers) * resident, 4) / 8 * 8;
  }
  // Whether the producers, as a whole warpgroup, hand registers to the consumers. That costs
  // nothing, so it starts well before they run short.
  [[nodiscard]] KILN_CONSTEXPR bool rebalances() const {
    return resident == 1 && consumers > 1 && needed_registers() + 24 > even_registers();
  }
  [[nodiscard]] KILN_CONSTEXPR int consumer_registers() const {
    if (!rebalances()) return smaller(even_registers(), 255);
    return (even_registers() +
            (even_registers() - producer_registers) * producer_groups() / consumers) /
           8 * 8;
  }
  [[nodiscard]] KILN_CONSTEXPR int threads() const {
    return consumers * kWarpgroup +
           (rebalances() ? producer_groups() * kWarpgroup : 32 * (producers + transformers));
  }

  // The columns that each CTA finishes and stores.
  [[nodiscard]] KILN_CONSTEXPR int own_columns() const { return 8 * ceil_div(columns / 8, split); }
  // Partial results arrive where the operands were.
  [[nodiscard]] KILN_CONSTEXPR int inbox_bytes() const {
    return split == 1 ? 0 : split * rows() * own_columns() * 4;
  }
  [[nodiscard]] KILN_CONSTEXPR bool packs() const { return store_vector >= 8; }
  // Four floats of padding spread a warp's writes over all banks.
  static constexpr int kStagedFloats = kBlockRows + 4;
  [[nodiscard]] KILN_CONSTEXPR int piece_bytes() const {
    return piece * (packs() ? kBlockRows * 16 / store_vector : kStagedFloats * 4);
  }
  [[nodiscard]] KILN_CONSTEXPR int second_stage_bytes() const { return rows() * kSwizzleBytes; }
  [[nodiscard]] KILN_CONSTEXPR int middle_block_bytes() const {
    return round_up(columns, 16) * kSwizzleBytes;
  }
  [[nodiscard]] KILN_CONSTEXPR int middle_offset() const {
    return feed_bytes + second_stages * second_stage_bytes();
  }
  [[nodiscard]] KILN_CONSTEXPR int staging_offset() const {
    if (second_stages > 0) return middle_offset() + consumers * blocks * middle_block_bytes();
    return larger(feed_bytes, inbox_bytes());
  }
  [[nodiscard]] KILN_CONSTEXPR int barrier_offset() const {
    return staging_offset() + consumers * buffers * piece_bytes();
  }
  [[nodiscard]] KILN_CONSTEXPR int shared_bytes() const { return barrier_offset() + kBarrierBytes; }
};

// The grid of tiles. Layers are the phases of an fprop, or the slices of a reduction.
struct TileCounts {
  int rows;
  int columns;
  int layers;

  // The same grid, counted in what one cluster takes at a time.
  [[nodiscard]] KILN_CONSTEXPR TileCounts paired(Multicast multicast) const {
    return {multicast == Multicast::kColumns ? ceil_div(rows, 2) : rows,
            multicast == Multicast::kRows ? ceil_div(columns, 2) : columns, layers};
  }
  [[nodiscard]] KILN_CONSTEXPR i64 total() const { return i64{rows} * columns * layers; }
};

struct alignas(64) TensorMap {
  u64 opaque[16];
};

struct Params {
  device::Params common;
  u32 prefetch_bytes = 0;  // of the filter, for each CTA
  u32 filter_bytes = 0;
  TensorMap row_map = {};
  TensorMap column_map = {};
};

}  // namespace kiln::device::hopper
