#pragma once

#include "conv/gemm_tma/sm90_halo/config.h"
#include "device/load/sm90_stage_transform.cuh"
#include "device/load/sm90_tma_filter.cuh"
#include "device/pipeline/sm90_tma_gemm.cuh"

// The forward pass and the data gradient at stride 1. A patch of the source is loaded once, with
// its halo, and each tap of the filter's plane reads it through a descriptor moved by whole pixels.
// That spares the L2 all but one of im2col's reads of each pixel.
namespace kiln::device::halo {

using namespace hopper;

template <class Layer>
class Operands {
  using Filter = FilterTile<Layer>;
  static constexpr Config kConfig = Layer::kConfig;
  static constexpr Tiling kTiling = kConfig.tiling;
  static constexpr Walks kWalks{Layer::kShape};
  static constexpr Phases kPhase{Layer::kShape, kWalks, 0};
  static constexpr int kPlaneTaps = kPhase[0].taps * kPhase[1].taps;
  static constexpr int kPixelBytes = kConfig.chunk_bytes;
  static constexpr int kPatchBytes = kConfig.patch_bytes();
  static constexpr int kColumnPitch = kConfig.column_pitch();
  static constexpr OperandLayout kPatchLayout{
      false, kPixelBytes, (kConfig.width == 8 ? kConfig.patch_width : 8) * kPixelBytes, 16};
  static constexpr bool kSkipsPadding = kPhase[2].taps > 1 && !kConfig.keeps_filter;
  using Patches = Ring<kConfig.patches, kPatchBytes, 1, false, kTiling.transformers>;
  using Filters = Ring<kTiling.stages, Filter::kBytes, kTiling.pair(), kConfig.keeps_filter>;
  static_assert(kWalks.phases() == 1 && kTiling.columns == kConfig.columns());
  static_assert(16 * (1 + kTiling.second_stages) + Patches::kBarrierBytes +
                    Filters::kBarrierBytes <=
                kBarrierBytes);
  static_assert(kTiling.multicast != Multicast::kColumns);

 public:
  static constexpr bool kMayBeEmpty = kSkipsPadding && kTiling.split > 1;
  static constexpr int kProducers = 2;

  struct Destination {
    const Shape& shape;
    int row_tile;
    Point<int> corner;
    Strides out = shape.dest_strides(), z = shape.extents.z_strides;
    i64 out_corner = corner.offset(out), z_corner = corner.offset(z);
    int width = smaller<int>(+kConfig.width, shape.dest_size(0) - corner.at[0]);
    int height = smaller<int>(+kConfig.height, shape.dest_size(1) - corner.at[1]);
    int channels = shape.dest_channels();
    bool exists = kTiling.multicast == Multicast::kNone || corner.outer < shape.extents.batch;

    KILN_INLINE RowBlock block(int index) const {
      return {(row_tile * Filter::kBlocks + index) * kBlockRows, channels, 0};
    }

    KILN_INLINE Location column(u32 index) const {
      const int w = index % kColumnPitch, h = index / kColumnPitch;
      return {out_corner + (w * out.spatial[0] + h * out.spatial[1]),
              z_corner + (w * z.spatial[0] + h * z.spatial[1]),
              bool((w < width) & (h < height) & exists)};
    }
  };

  KILN_INLINE Operands(const hopper::Params& params, const Shape& shape, u32 buffers, u32 barriers)
      : params_(params),
        shape_(shape),
        patches_(buffers, barriers),
        filters_(buffers + kConfig.patches * kPatchBytes, barriers + Patches::kBarrierBytes) {}

  KILN_INLINE void init(int consumer_warps) const {
    patches_.init(consumer_warps);
    filters_.init(consumer_warps);
  }
  KILN_INLINE TileCounts counts() const {
    constexpr Config config = kConfig;
    return count_tiles(shape_, config);
  }
  // A step is a patch: a chunk of channels at one depth.
  KILN_INLINE Range steps(const Tile& tile) const {
    if constexpr (!kSkipsPadding) return {0, shape_.axes[2].filter * Filter::kChunks};
    // Two CTAs that share the filter take the same steps.
    const DepthTaps own = depth_taps(tile.column),
                    other = depth_taps(tile.column ^ (kTiling.pair() - 1));
    return {smaller(own.begin, other.begin) * Filter::kChunks,
            larger(own.end, other.end) * Filter::kChunks};
  }
  KILN_INLINE Destination destination(const Tile& tile, const Shape& last) const {
    return {last, tile.row, corner(tile.column)};
  }

  // Patches and filters have a warp each, so that neither waits for room for the other.
  KILN_INLINE void load(const Tile& tile, int producer) {
#pragma unroll 1
    for (int step = tile.steps.begin; step < tile.steps.end; ++step) {
      const int channel = static_cast<u32>(step) % Filter::kChunks * Filter::kChunk;
      const int depth = static_cast<u32>(step) / Filter::kChunks;
      if (producer == 0) {
        load_source(tile, channel, depth);
      } else if (!filters_.is_filled()) {
        load_filters(tile, channel, depth);
      }
    }
  }
  KILN_INLINE void drain(int producer) {
    if (producer == 1) filters_.drain();
  }

  KILN_INLINE void transform(const Tile& tile, u32 thread) {
#pragma unroll 1
    for (u32 step = tile.steps.begin; step < tile.steps.end; ++step, patches_.advance()) {
      const Point<int> patch = patch_corner(tile, step / Filter::kChunks);
      const auto is_inside = [&](int axis, u32 at) {
        return axis >= Layer::kShape.rank ||
               patch.at[axis] + at < static_cast<u32>(shape_.source_size(axis));
      };
      const StageTransform<Layer> transform(params_.common,
                                            smaller<int>(patch.outer, shape_.extents.batch - 1),
                                            step % Filter::kChunks * Filter::kChunk, thread);
      patches_.wait_until_full();
      if (is_inside(2, 0)) {
        transform.template apply<kConfig.patch_width * kConfig.patch_height>(
            patches_.buffer(), [&](u32 row) {
              if constexpr (kConfig.patch_height == 1)
                return bool(is_inside(0, row) & is_inside(1, 0));
              return bool(is_inside(0, row % kConfig.patch_width) &
                          is_inside(1, row / kConfig.patch_width));
            });
      }
      patches_.hand_on();
    }
  }

  template <class AccTile, class Issued>
  KILN_INLINE void multiply(AccTile& acc, const Tile& tile, int first_block, Issued issued) {
    constexpr Walks walks = kWalks;
    constexpr Phases phase = kPhase;
    Barrier last_filter{}, last_patch{};
#pragma unroll 1
    for (int step = 0; step < tile.steps.size(); ++step, patches_.advance()) {
      patches_.wait();
#pragma unroll 1
      for (int tap = 0; tap < kPlaneTaps; ++tap, filters_.advance()) {
        const int w = phase[0].offset + tap % phase[0].taps * walks[0].offset_step;
        const int h = phase[1].offset + tap / phase[0].taps * walks[1].offset_step;
        const bool first = step == 0 && tap == 0;
        filters_.wait();
        Filter::template multiply<kPatchLayout>(
            acc, filters_.buffer() + first_block * Filter::kBlockBytes,
            patches_.buffer() + (h * kConfig.patch_width + w) * kPixelBytes,
            tile.steps.begin + step, !first);
        wgmma_wait<1>();
        if (!first) Filters::release(last_filter);
        if (!first && tap == 0) Patches::release(last_patch);
        last_filter = filters_.empty();
      }
      last_patch = patches_.empty();
    }
    issued();
    wgmma_wait<0>();
    Filters::release(last_filter);
    Patches::release(last_patch);
  }

  KILN_INLINE void skip(const Tile& tile) {
    patches_.skip(tile.steps.size());
    filters_.skip(tile.steps.size() * kPlaneTaps);
  }

 private:
  KILN_INLINE Point<int> corner(int column) const {
    constexpr Config config = kConfig;
    Point<int> point = unflatten(column, tiles_on(shape_, config, 0), tiles_on(shape_, config, 1),
                                 tiles_on(shape_, config, 2));
    point.at[0] *= config.width;
    point.at[1] *= config.height;
    return point;
  }

  KILN_INLINE DepthTaps depth_taps(int column) const {
    constexpr Walk walk = kWalks[2];
    constexpr Phase phase = kPhase[2];
    return {shape_, walk, phase, corner(column).at[2]};
  }

  KILN_INLINE Point<int> patch_corner(const Tile& tile, int depth) const {
    constexpr Walks walks = kWalks;
    constexpr Phases phase = kPhase;
    Point<int> point = corner(tile.column);
    point.at[0] += walks[0].lower;
    point.at[1] += walks[1].lower;
    point.at[2] += walks[2].lower + phase[2].offset + depth * walks[2].offset_step;
    return point;
  }

  KILN_INLINE void load_source(const Tile& tile, int channel, int depth) {
    const Point<int> point = patch_corner(tile, depth);
    patches_.acquire(kConfig.patch_width * kConfig.patch_height * kPixelBytes);
    load_patch<Layer::kShape.rank, false>(patches_.buffer(), params_.column_map, patches_.full(),
                                          channel, point);
    patches_.advance();
  }

  // At stride 1 the taps are walked in storage order, or exactly against it.
  KILN_INLINE void load_filters(const Tile& tile, int channel, int depth) {
#pragma unroll 1
    for (int i = 0; i < kPlaneTaps; ++i, filters_.advance()) {
      const int tap = depth * kPlaneTaps + i;
      filters_.acquire(Filter::kBytes);
      Filter::load(filters_.buffer(), params_.row_map, filters_.full(), tile.row,
                   shape_.flip ? shape_.taps() - 1 - tap : tap, channel);
    }
  }

  const hopper::Params& params_;
  const Shape& shape_;
  Patches patches_;
  Filters filters_;
};

template <class Layer>
__global__ void __launch_bounds__(Layer::kConfig.tiling.threads(), Layer::kConfig.tiling.resident)
    kernel(const __grid_constant__ ParamsOf<Layer, hopper::Params> params) {
  run<Layer, Operands<Layer>>(params);
}

}  // namespace kiln::device::halo
