#pragma once

#include "conv/gemm_tma/sm90_pointwise/config.h"
#include "device/load/sm90_kept_filter.cuh"
#include "device/load/sm90_tma.cuh"
#include "device/pipeline/sm90_tma_gemm.cuh"

// The forward pass and the data gradient of a channels-first 1x1 layer. Rows are pixels, which
// wgmma reads transposed, and columns are the destination's channels. The store then writes runs
// of pixels just as it does a channels-last layer's runs of channels.
namespace kiln::device::pointwise {

using namespace hopper;

template <class Layer>
class Operands {
  using In = typename Layer::In;
  static constexpr Config kConfig = Layer::kConfig;
  static constexpr Tiling kTiling = kConfig.tiling;
  static constexpr int kBlocks = kTiling.tile_blocks();
  static constexpr int kChunk = kConfig.chunk;
  static constexpr int kChunks = ceil_div(Layer::kShape.source_channels(), +kChunk);
  static constexpr int kChannels = Layer::kShape.dest_channels();
  static constexpr int kPixels = plane_pixels(Layer::kShape);
  static constexpr int kBoxBytes = kConfig.box_bytes();
  static constexpr int kPixelBytes = kConfig.pixel_bytes(), kFilterBytes = kConfig.filter_bytes();
  static constexpr OperandLayout kPixelLayout = OperandLayout::down_rows(kChunk);
  static constexpr OperandLayout kFilterLayout =
      kConfig.filter_transposed ? kPixelLayout : OperandLayout::along_rows(kChunk * sizeof(In));
  using Stages = Ring<kTiling.stages, kConfig.stage_bytes(), kTiling.pair()>;
  static_assert(kTiling.pixel_rows && sizeof(In) == 2);

  struct Rows {
    int pixel;
    int image;  // past the last one for a block that doesn't exist
  };

 public:
  static constexpr bool kMayBeEmpty = false;
  static constexpr int kProducers = 1;

  struct Destination {
    Tile tile;
    i64 images;
    Strides out;
    Strides z;

    KILN_INLINE RowBlock block(int index) const {
      const auto [pixel, image] = rows(tile, index);
      return {pixel, image < images ? kPixels : 0, image * out.outer, image * z.outer};
    }
    KILN_INLINE Location column(int index) const {
      const int own = tile.column * kTiling.columns + index;
      return {own * out.channel, own * z.channel, own < kChannels};
    }
    KILN_INLINE int channel(int index) const {
      return smaller(tile.column * kTiling.columns + index, kChannels - 1);
    }
  };

  KILN_INLINE Operands(const hopper::Params& params, const Shape& shape, u32 buffers, u32 barriers)
      : params_(params), shape_(shape), ring_(buffers, barriers) {}

  KILN_INLINE void init(int consumer_warps) const { ring_.init(consumer_warps); }
  KILN_INLINE TileCounts counts() const {
    constexpr Tiling tiling = kTiling;
    return count_tiles(shape_, tiling);
  }
  KILN_INLINE Range steps(const Tile&) const { return {0, kChunks}; }
  KILN_INLINE Destination destination(const Tile& tile, const Shape& shape) const {
    return {tile, shape.extents.batch, shape.dest_strides(), shape.extents.z_strides};
  }

  KILN_INLINE void load(const Tile& tile, int) {
#pragma unroll 1
    for (int step = tile.steps.begin; step < tile.steps.end; ++step, ring_.advance()) {
      const bool loads_filter = kept_.needs_load(tile.column);
      ring_.acquire(kPixelBytes + (loads_filter ? kFilterBytes : 0));
      load_pixels(tile, step * kChunk);
      if (loads_filter) load_filter(tile, step * kChunk);
    }
  }
  KILN_INLINE void drain(int) { ring_.drain(); }

  template <class AccTile, class Issued>
  KILN_INLINE void multiply(AccTile& acc, const Tile& tile, int first_block, Issued issued) {
    const auto start = [&](u32 stage, int step) {
      wgmma_issue<In, kPixelLayout, kFilterLayout, kChunk / 16>(
          acc, stage + first_block * kBoxBytes, stage + kPixelBytes, step > 0);
    };
    multiply_stages(ring_, tile.steps.size(), start, issued);
  }
  KILN_INLINE void skip(const Tile& tile) { ring_.skip(tile.steps.size()); }

 private:
  static KILN_INLINE Rows rows(const Tile& tile, int index) {
    constexpr u32 kEach = ceil_div(+kPixels, kBlockRows);
    const u32 block = tile.row * kBlocks + index;
    return Rows(block % kEach * kBlockRows, block / kEach);
  }

  KILN_INLINE void load_pixels(const Tile& tile, int channel) const {
    constexpr bool kShared = kTiling.multicast == Multicast::kRows;
    constexpr int kOwn = kShared ? kBlocks / 2 : kBlocks;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const int block = kShared ? blockIdx.x % 2 * kOwn + i : i;
      const auto [pixel, image] = rows(tile, block);
      load_box<kShared>(ring_.buffer() + block * kBoxBytes, params_.row_map, ring_.full(), pixel,
                        channel, image);
    }
  }

  // Two CTAs that share the filter each load half of every box's rows.
  KILN_INLINE void load_filter(const Tile& tile, int channel) const {
    constexpr bool kShared = kTiling.multicast == Multicast::kColumns;
    const int half = kShared ? blockIdx.x % 2 : 0, first = tile.column * kTiling.columns;
    const u32 to = ring_.buffer() + kPixelBytes;
    if constexpr (kConfig.filter_transposed) {
#pragma unroll
      for (int box = 0; box < kFilterBytes / kBoxBytes; ++box) {
        load_box<kShared>(to + box * kBoxBytes + half * (kBoxBytes / 2), params_.column_map,
                          ring_.full(), first + box * kBlockRows, 0, channel + half * (kChunk / 2));
      }
    } else {
      load_box<kShared>(to + half * (kFilterBytes / 2), params_.column_map, ring_.full(), channel,
                        0, first + half * (kTiling.columns / 2));
    }
  }

  const hopper::Params& params_;
  const Shape& shape_;
  Stages ring_;
  KeptFilter<kTiling.stages, kChunks, kTiling.split == 1> kept_;
};

template <class Layer>
__global__ void __launch_bounds__(Layer::kConfig.tiling.threads(), Layer::kConfig.tiling.resident)
    kernel(const __grid_constant__ ParamsOf<Layer, hopper::Params> params) {
  run<Layer, Operands<Layer>>(params);
}

}  // namespace kiln::device::pointwise
