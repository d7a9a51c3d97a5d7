#pragma once

#include "conv/grouped/store.cuh"

// The forward pass and the data gradient of layers with few channels in a group, on mma.sync.
// Pixels lie on M and destination channels on N. A CTA keeps its slab of the filter in shared
// memory and streams patches past it. A warp holds a column of taps in registers and goes down its
// strips, so that each row of the patch is read once for all of them.
namespace kiln::device::narrow_fprop {

using namespace grouped;
using Config = FpropConfig;

// Which output of a position a stored tap adds to, and how far into the window it reads.
struct Tap {
  int phase;
  int reach;
};

template <class Layer, int kAxis>
KILN_INLINE Tap tap_of(int stored) {
  constexpr Axis kWindow = Layer::kShape.axes[kAxis];
  constexpr Walk kWalk = walk_of(Layer::kShape, kAxis);
  const int reach = (Layer::kShape.flip ? kWindow.filter - 1 - stored : stored) * kWindow.dilation;
  if (Layer::kShape.pass == Pass::kForward) return {0, reach};
  const int phase =
      static_cast<u32>(reach + kWalk.phases - kWindow.pad % kWalk.phases) % kWalk.phases;
  return {phase, (phase + kWindow.pad - reach) / kWalk.phases - kWalk.lower};
}

// Adds one column of taps to one column of outputs. `top` is the lane's address in the first row.
template <class Layer, int kRows, int kFragments>
KILN_INLINE void multiply_column(float (&acc)[kRows][kFragments][4], const char* top,
                                 const typename Filter<Layer>::Column& column) {
  using In = typename Layer::In;
  constexpr Patch patch = Layer::kConfig.patch(Layer::kShape);
  constexpr Walk walk = patch.along_h;
  constexpr int kTaps = Layer::kShape.axes[1].filter;
  constexpr int kSpan = patch.strip_rows(), kRowBytes = patch.strip_pitch();
#pragma unroll
  for (int row = 0; row < kSpan; ++row) {
    Vector<u32, 4> pixels;
    bool loaded = false;
#pragma unroll
    for (int t = 0; t < kTaps; ++t) {
      const Tap tap = tap_of<Layer, 1>(t);
      const int position = (row - tap.reach) / walk.stride;
      if (position < 0 || position >= patch.tile.rows || position * walk.stride + tap.reach != row)
        continue;
      if (!loaded)
        pixels = to_operand<In, Ties::kAway>(load_matrices<false>(top + row * kRowBytes));
      loaded = true;
#pragma unroll
      for (int j = 0; j < kFragments; ++j) {
        mma_sync<In>(acc[position * walk.phases + tap.phase][j], pixels, column.word(t, j, 0),
                     column.word(t, j, 1));
      }
    }
  }
}

template <class Layer>
__global__ void __launch_bounds__(Layer::kConfig.warps() * 32, Layer::kConfig.cta.resident)
    kernel(const __grid_constant__ Params params) {
  using In = typename Layer::In;
  constexpr FpropConfig config = Layer::kConfig;
  constexpr Patch patch = config.patch(Layer::kShape);
  constexpr u32 kSlabs = config.slabs(Layer::kShape), kChunks = config.chunks(Layer::kShape);
  constexpr int kSteps = config.steps(Layer::kShape);
  constexpr int kTaps = Layer::kShape.axes[0].filter;
  static_assert(config.element_bytes == sizeof(In) && config.cta.stages >= 2);
  static_assert(2 * config.fragments % config.cta.store_vector == 0);
  const Shape shape = resolve<Layer>(params.extents);
  constexpr int kChunk = patch.run_bytes / sizeof(In);
  const Frame source =
      source_frame(shape, {config.cta.packed * shape.source_channels(), kChunks * kChunk});
  const Cover cover(shape, config.cta.tile);

  // Neighbouring CTAs take the same pixels, so that they read a page of memory together.
  const int slab = blockIdx.x % kSlabs, tile_stride = gridDim.x / kSlabs;
  const u32 warp = warp_index();
  const int role_index = warp % config.roles(), pair = warp / config.roles();
  const Filter<Layer> filter(shared_memory(), role_index);
  char* staging = shared_memory() + Filter<Layer>::kBytes;
  Stages<config.cta.stages, patch.bytes()> stages(staging + Store<Layer>::kBytes);
  const Store<Layer> store(params, shape, staging, slab, warp);

  // Whether a step's plane is all padding, or falls between those of a strided data gradient.
  const auto is_idle = [&](int tile, u32 step) {
    return shape.rank == 3 &&
           !source.within(2, source_plane(shape, cover.corner(tile)[2], step / kChunks));
  };

  using Copy = PatchCopy<patch, config.source, config.warps(), In>;
  const auto corner_of = [&](int tile, u32 step) {
    Index corner = cover.corner(tile);
    corner[2] = source_plane(shape, corner[2], step / kChunks);
    corner[kChannel] = (Role<Layer>(slab, 0).bundle * kChunks + step % kChunks) * kChunk;
    return corner;
  };

  int next_tile = blockIdx.x / kSlabs;
  u32 next_step = 0;
  const auto load_next = [&] {
    char* buffer = stages.to_fill();
    if (next_tile >= cover.tiles()) return;
    if (!is_idle(next_tile, next_step)) {
      Copy::start(buffer, shape.transposed() ? params.y : params.x, source,
                  corner_of(next_tile, next_step));
    }
    if (++next_step == kSteps) {
      next_step = 0;
      next_tile += tile_stride;
    }
  };

  const Index own =
      config.cta.tile.strip(2 * pair + lane_index() / 8 % 2) + Index{lane_index() % 8};
  const int own_byte = role_index / config.parts * patch.run_bytes + lane_index() / 16 * 16;
  // Of two warps that share a tensor core, one multiplies while the other starts its copies.
  const int loading_tap = config.cta.staggered ? warp / 4 % 2 : 0;

  follow_previous_kernel();
#pragma unroll 1
  for (int stage = 0; stage < config.cta.stages - 1; ++stage) {
    load_next();
    if (stage == 0) Filter<Layer>::load(shared_memory(), params, shape, slab);
    commit_copies();
  }

#pragma unroll 1
  for (int tile = blockIdx.x / kSlabs; tile < cover.tiles(); tile += tile_stride) {
    typename Store<Layer>::AccTile acc = {};
#pragma unroll 1
    for (int step = 0; step < kSteps; ++step) {
      const char* buffer = stages.to_read([&](char* oldest) {
        Copy::template await<Layer, config.cta.stages>(oldest, params, source,
                                                       corner_of(tile, step));
      });
      if (step == kSteps - 1) store.prefetch(cover.corner(tile));
      const bool idle = is_idle(tile, step);
#pragma unroll 1
      for (int s = 0; s < kTaps; ++s) {
        if (s == loading_tap) load_next();
        if (idle) continue;
        const Tap tap = tap_of<Layer, 0>(s);
#pragma unroll
        for (int phase = 0; phase < patch.along_w.phases; ++phase) {
          if (phase != tap.phase) continue;
#pragma unroll(config.depth % 2 == 0 ? 2 : 1)
          for (int mma = 0; mma < config.depth; ++mma) {
            multiply_column<Layer>(
                acc[phase], buffer + patch.offset(own, tap.reach, own_byte + mma * kDepthBytes),
                filter.column(step, s, mma));
          }
        }
      }
      commit_copies();
    }
    store(acc, cover.corner(tile));
    if constexpr (kHasStatistics<Layer>) store.merge_moments(cover, tile, tile_stride);
  }
}

}  // namespace kiln::device::narrow_fprop
