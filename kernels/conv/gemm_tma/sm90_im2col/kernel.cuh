#pragma once

#include "conv/gemm_tma/sm90_im2col/config.h"
#include "device/load/sm90_kept_filter.cuh"
#include "device/load/sm90_stage_transform.cuh"
#include "device/load/sm90_tma_filter.cuh"
#include "device/pipeline/sm90_tma_gemm.cuh"

// Implicit GEMM for the forward pass and the data gradient, with any filter and stride. Each step
// multiplies one tap of a chunk of channels, which TMA gathers for a run of consecutive pixels.
namespace kiln::device::im2col {

using namespace hopper;

template <class Layer>
class Operands {
  using Filter = FilterTile<Layer>;
  static constexpr Config kConfig = Layer::kConfig;
  static constexpr Tiling kTiling = kConfig.tiling;
  static constexpr Walks kWalks{Layer::kShape};
  static constexpr int kPixelBytes = kTiling.columns * kConfig.chunk_bytes;
  using Stages =
      Ring<kTiling.stages, kConfig.stage_bytes(), kTiling.pair(), false, kTiling.transformers>;

 public:
  static constexpr bool kMayBeEmpty = kWalks.phases() > 1;
  static constexpr int kProducers = 1;

  struct Destination {
    const Operands& operands;
    const Shape& shape;
    Tile tile;
    Phases phases;
    Range pixels = operands.pixels(tile);
    int channels = shape.dest_channels();
    i64 out_pitch = shape.dest_strides().spatial[0], z_pitch = shape.extents.z_strides.spatial[0];

    KILN_INLINE RowBlock block(int index) const {
      const int first = group(tile) * channels;
      return {first + (tile.row * Filter::kBlocks + index) * kBlockRows, first + channels, 0};
    }

    KILN_INLINE Location column(int index) const {
      const int pixel = pixels.begin + index;
      if constexpr (kConfig.flat_dest) {
        return {pixel * out_pitch, pixel * z_pitch, pixel < pixels.end};
      } else {
        return locate_in_phase<kWalks>(shape, phases, operands.position(pixel), pixel < pixels.end);
      }
    }
  };

  KILN_INLINE Operands(const hopper::Params& params, const Shape& shape, u32 buffers, u32 barriers)
      : params_(params), shape_(shape), ring_(buffers, barriers) {}

  KILN_INLINE void init(int consumer_warps) const { ring_.init(consumer_warps); }
  KILN_INLINE TileCounts counts() const {
    constexpr Config config = kConfig;
    return count_tiles(shape_, config);
  }
  KILN_INLINE Range steps(const Tile& tile) const {
    return {0, phases(tile.layer).taps() * Filter::kChunks};
  }
  KILN_INLINE Destination destination(const Tile& tile, const Shape& last) const {
    return {*this, last, tile, phases(tile.layer)};
  }

  KILN_INLINE void load(const Tile& tile, int) {
    constexpr Walks walks = kWalks;
    constexpr bool kShared = kTiling.multicast == Multicast::kColumns;
    const int share = kShared ? blockIdx.x % 2 * (kTiling.columns / 2) : 0;
    const int pixel = pixels(tile).begin + share;
    Point<int> corner = position(pixel);
#pragma unroll
    for (int axis = 0; axis < kAxes; ++axis) {
      corner.at[axis] = walks[axis].lower + corner.at[axis] * walks[axis].stride;
    }

    const Phases phase = phases(tile.layer);
#pragma unroll 1
    for (int step = tile.steps.begin; step < tile.steps.end; ++step, ring_.advance()) {
      const int channel = static_cast<u32>(step) % Filter::kChunks * Filter::kChunk;
      const Point<int> tap = unflatten<int>(static_cast<u32>(step) / Filter::kChunks, phase[0].taps,
                                            phase[1].taps, phase[2].taps);
      int offsets[kAxes];
      int filter_tap = 0;
#pragma unroll
      for (int axis = kAxes - 1; axis >= 0; --axis) {
        offsets[axis] = phase[axis].offset + tap.at[axis] * walks[axis].offset_step;
        filter_tap = filter_tap * shape_.axes[axis].filter + phase[axis].first +
                     tap.at[axis] * walks[axis].tap_step;
      }

      const int source = group(tile) * shape_.source_channels() + channel;
      const bool loads_filter = kept_.needs_load(tile.row * Layer::kShape.groups + group(tile));
      ring_.acquire((loads_filter ? Filter::kBytes : 0) + kPixelBytes);
      const u32 pixels = ring_.buffer() + Filter::kBytes + share * kConfig.chunk_bytes;
      if constexpr (kConfig.flat_source) {
        load_box<kShared>(pixels, params_.column_map, ring_.full(), source, pixel);
      } else {
        load_im2col<Layer::kShape.rank, kShared>(pixels, params_.column_map, ring_.full(), source,
                                                 corner, offsets);
      }
      if (!loads_filter) continue;
      Filter::load(ring_.buffer(), params_.row_map, ring_.full(), tile.row, filter_tap, channel,
                   group(tile));
    }
  }
  KILN_INLINE void drain(int) { ring_.drain(); }

  // A step is too short to hide a trip to the L2, so its coefficients are loaded in the one before.
  KILN_INLINE void transform(const Tile& tile, u32 thread) {
    static_assert(kConfig.by_image || !Layer::kPrologue.per_image);
    const int first = pixels(tile).begin;
    const int image =
        smaller<u32>(static_cast<u32>(first) / image_positions(shape_), shape_.extents.batch - 1);
    const auto transform_of = [&](u32 step) {
      return StageTransform<Layer>(params_.common, image, step % Filter::kChunks * Filter::kChunk,
                                   thread);
    };
    StageTransform<Layer> next = transform_of(tile.steps.begin);
#pragma unroll 1
    for (u32 step = tile.steps.begin; step < tile.steps.end; ++step, ring_.advance()) {
      const StageTransform<Layer> transform = next;
      next = transform_of(step + 1);
      ring_.wait_until_full();
      transform.template apply<kTiling.columns>(ring_.buffer() + Filter::kBytes, [&](int row) {
        return kConfig.flat_source || meets_source(tile, step, first + row);
      });
      ring_.hand_on();
    }
  }

  template <class AccTile, class Issued>
  KILN_INLINE void multiply(AccTile& acc, const Tile& tile, int first_block, Issued issued) {
    const auto start = [&](u32 stage, int step) {
      Filter::template multiply<OperandLayout::along_rows(kConfig.chunk_bytes)>(
          acc, stage + first_block * Filter::kBlockBytes, stage + Filter::kBytes,
          tile.steps.begin + step, step > 0);
    };
    multiply_stages(ring_, tile.steps.size(), start, issued);
  }
  KILN_INLINE void skip(const Tile& tile) { ring_.skip(tile.steps.size()); }

 private:
  static KILN_INLINE int group(const Tile& tile) {
    return static_cast<u32>(tile.layer) % Layer::kShape.groups;
  }
  KILN_INLINE Phases phases(u32 layer) const {
    constexpr Walks walks = kWalks;
    return {shape_, walks, static_cast<int>(layer / Layer::kShape.groups)};
  }
  KILN_INLINE Point<int> position(int pixel) const {
    return unflatten(pixel, positions_on(shape_, 0), positions_on(shape_, 1),
                     positions_on(shape_, 2));
  }

  // From the tile's first on, as far as a tile may reach. A pair's second tile may have none.
  KILN_INLINE Range pixels(const Tile& tile) const {
    const int all = positions_of(shape_);
    if constexpr (!kConfig.by_image) return {tile.column * kTiling.columns, all};
    const u32 each = image_positions(shape_), tiles = ceil_div<u32>(each, +kTiling.columns);
    const u32 start = tile.column / tiles * each;
    return Range(start + tile.column % tiles * kTiling.columns, smaller<u32>(start + each, all));
  }

  // Whether a step's tap of that position isn't padding.
  KILN_INLINE bool meets_source(const Tile& tile, u32 step, int pixel) const {
    constexpr Walks walks = kWalks;
    const Phases phase = phases(tile.layer);
    const Point<int> tap =
        unflatten<int>(step / Filter::kChunks, phase[0].taps, phase[1].taps, phase[2].taps);
    const Point<int> point = position(pixel);
    bool inside = true;
#pragma unroll
    for (int axis = 0; axis < Layer::kShape.rank; ++axis) {
      const u32 at = walks[axis].lower + point.at[axis] * walks[axis].stride + phase[axis].offset +
                     tap.at[axis] * walks[axis].offset_step;
      inside &= at < static_cast<u32>(shape_.source_size(axis));
    }
    return inside;
  }

  const hopper::Params& params_;
  const Shape& shape_;
  Stages ring_;
  KeptFilter<kTiling.stages, Layer::kShape.taps() * Filter::kChunks,
             kWalks.phases() == 1 && kTiling.split == 1>
      kept_;
};

template <class Layer>
__global__ void __launch_bounds__(Layer::kConfig.tiling.threads(), Layer::kConfig.tiling.resident)
    kernel(const __grid_constant__ ParamsOf<Layer, hopper::Params> params) {
  run<Layer, Operands<Layer>>(params);
}

}  // namespace kiln::device::im2col
