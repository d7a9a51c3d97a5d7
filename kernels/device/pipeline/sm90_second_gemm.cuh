#pragma once

#include "device/load/sm90_tma.cuh"
#include "device/store/sm90_tile_store.cuh"

namespace kiln::device::hopper {

// The 1x1 convolution that follows in a fused pair. The tile holds every middle channel of its
// pixels. stmatrix leaves them in shared memory just as TMA would have, so they serve as the
// column operand of one more GEMM for each tile of the second filter's rows.
template <class Layer>
class SecondGemm {
  using Last = typename Layer::Last;
  using In = typename Layer::In;
  static constexpr Tiling kTiling = Layer::kConfig.tiling;
  static constexpr int kBlocks = kTiling.blocks;
  static constexpr int kChannels = Last::kShape.c;
  static constexpr int kChunks = ceil_div(+kChannels, +kBlockRows);
  static constexpr int kRowTiles = ceil_div(+Last::kShape.k, kTiling.rows());
  static constexpr int kStageBytes = kTiling.second_stage_bytes();
  static constexpr int kBlockBytes = kBlockRows * kSwizzleBytes;
  static constexpr int kMiddleBlockBytes = kTiling.middle_block_bytes();
  static constexpr int kTileBlocks = kTiling.tile_blocks();
  static constexpr int kTileThreads = kTiling.tile_consumers() * kWarpgroup;
  static constexpr int kFirstBarrier = 8;  // past TileStore's and the turns'
  static constexpr bool kKept = kTiling.second_stages == kChunks * kRowTiles;
  static constexpr OperandLayout kLayout = OperandLayout::along_rows(kSwizzleBytes);
  using Filters = Ring<kTiling.second_stages, kStageBytes, 1, kKept>;
  using AccTile = Accumulators<kBlocks, kTiling.columns>;
  // Two consumers could not tell whose turn it is at a ring that moves.
  static_assert(kTransposes<In> && kTiling.split == 1 && (kKept || !kTiling.pingpong));

 public:
  KILN_INLINE SecondGemm(const device::Params& first, u32 barriers)
      : epilogue_(first),
        filters_(shared_address(shared_memory()) + kTiling.feed_bytes, barriers) {}

  KILN_INLINE void init(int consumer_warps) const { filters_.init(consumer_warps); }

  // The second filter, once for each tile.
  KILN_INLINE void load(const TensorMap& map) {
    if (filters_.is_filled()) return;
#pragma unroll 1
    for (u32 step = 0; step < kRowTiles * kChunks; ++step, filters_.advance()) {
      filters_.acquire(kStageBytes);
#pragma unroll
      for (int block = 0; block < kTileBlocks; ++block) {
        load_box<false>(filters_.buffer() + block * kBlockBytes, map, filters_.full(),
                        step % kChunks * kBlockRows, 0,
                        (step / kChunks * kTileBlocks + block) * kBlockRows);
      }
    }
  }

  // Once, before a consumer's first tile.
  KILN_INLINE void prepare(int consumer, const device::Params& last) {
    // The second GEMM is too short to hide a trip to the L2 for its bias.
    using Element = typename Last::ChannelVector;
    constexpr int kPerSector = 32 / sizeof(Element);
    for (int k = threadIdx.x % kWarpgroup * kPerSector; k < Last::kShape.k;
         k += kWarpgroup * kPerSector) {
      if constexpr (Last::kEpilogue.bias)
        prefetch_to_l1(static_cast<const Element*>(last.bias) + k);
      if constexpr (Last::kEpilogue.scale)
        prefetch_to_l1(static_cast<const Element*>(last.scale) + k);
    }
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i) {
      terms_[i / 2][i % 2] =
          epilogue_.terms(smaller(channel(consumer, i / 2, i % 2), kChannels - 1));
    }
  }

  // `acc` are the first convolution's. destination(row_tile) says where the second's go.
  template <class Destination>
  KILN_INLINE void run(AccTile& acc, int consumer, TileStore<Last>& store,
                       Destination destination) {
    constexpr int kOffset = kTiling.middle_offset();
    char* middle = shared_memory() + kOffset +
                   (kTiling.pingpong ? consumer * kTileBlocks * kMiddleBlockBytes : 0);
    const int barrier = kFirstBarrier + (kTiling.pingpong ? consumer : 0);
    sync_named(barrier, kTileThreads);  // every warp is done with the tile before
    write_middle(acc, middle + first_block(consumer) * kMiddleBlockBytes, consumer);
    fence_proxy_async();
    sync_named(barrier, kTileThreads);

    const auto start = [&](AccTile& into, u32 stage, int chunk) {
      wgmma_issue<In, kLayout, kLayout, kSwizzleBytes / 32>(
          into, stage + first_block(consumer) * kBlockBytes,
          shared_address(middle) + chunk * kMiddleBlockBytes, chunk > 0);
    };
    if constexpr (kTiling.second_overlaps) {
      AccTile other;
      start_tile(acc, start);
      overlap<0>(acc, other, store, destination, start);
    } else {
#pragma unroll 1
      for (int row_tile = 0; row_tile < kRowTiles; ++row_tile) {
        const auto to = destination(row_tile);
        store.begin_tile(to);
        multiply_stages(
            filters_, kChunks, [&](u32 stage, int chunk) { start(acc, stage, chunk); }, [] {});
        pin(acc);
        store(acc, to);
      }
    }
  }

 private:
  // The filter is kept, so no stage needs releasing.
  template <class Start>
  KILN_INLINE void start_tile(AccTile& into, Start start) {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk, filters_.advance()) {
      filters_.wait();
      start(into, filters_.buffer(), chunk);
    }
  }

  // Two sets of accumulators take turns. The compiler may decline to unroll a loop, and would then
  // keep both in local memory.
  template <int kRowTile, class Destination, class Start>
  KILN_INLINE void overlap(AccTile& started, AccTile& next, TileStore<Last>& store,
                           Destination destination, Start start) {
    const auto to = destination(kRowTile);
    store.begin_tile(to);
    wgmma_wait<0>();
    pin(started);
    if constexpr (kRowTile + 1 < kRowTiles) start_tile(next, start);
    store(started, to);
    if constexpr (kRowTile + 1 < kRowTiles)
      overlap<kRowTile + 1>(next, started, store, destination, start);
  }

  static KILN_INLINE int first_block(int consumer) {
    return kTiling.pingpong ? 0 : consumer * kBlocks;
  }
  static KILN_INLINE int channel(int consumer, int block, int half) {
    return (first_block(consumer) + block) * kBlockRows +
           accumulator_row(threadIdx.x % kWarpgroup, half);
  }

  KILN_INLINE void write_middle(const AccTile& acc, char* to, int consumer) const {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      write_packed<In>(
          to + block * kMiddleBlockBytes, threadIdx.x % kWarpgroup, 0, kTiling.columns, [&](int i) {
            const float value = epilogue_.activate(terms_[block][i / 2 % 2](acc[block][i]));
            // The second filter is zero past the last channel, but zero times infinity is not.
            return kChannels % kBlockRows == 0 || channel(consumer, block, i / 2 % 2) < kChannels
                       ? value
                       : 0;
          });
    }
  }

  Epilogue<Layer> epilogue_;
  Filters filters_;
  typename Epilogue<Layer>::Terms terms_[kBlocks][2];
};

// What stands in its place beside a single convolution.
struct NoSecondGemm {
  KILN_INLINE NoSecondGemm(const device::Params&, u32) {}
};

}  // namespace kiln::device::hopper
