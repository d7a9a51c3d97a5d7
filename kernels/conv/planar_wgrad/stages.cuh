#pragma once

#include "conv/planar_wgrad/config.h"
#include "device/params.h"
#include "device/planar/loader.cuh"
#include "device/planar/picker.cuh"

namespace kiln::device::planar_wgrad {

// The part of the filter that a CTA sums.
struct Share {
  int channel;
  int column;
  Point<int> tap;  // the first, as stored
};

// Fills the stages. Every thread takes part.
template <class Layer>
class Stages {
  using T = typename Layer::In;
  using Picker = planar::Picker<T>;
  static constexpr Config kConfig = Layer::kConfig;
  static constexpr int kThreads = kConfig.threads();
  static constexpr int kDepth = kConfig.depth();
  static constexpr int kStageBytes = kConfig.stage_bytes();
  using XLines = planar::Lines<kConfig.tile, Walks{Layer::kShape}>;
  using DyLines = planar::Lines<without_halo(kConfig.tile), Walks{dy_as_source(Layer::kShape)}>;

 public:
  static constexpr int kXOffset = kConfig.x_offset();
  static constexpr int kTableOffset = kConfig.table_offset();

  static KILN_INLINE int offset(int stage) { return planar::kZeroBytes + stage * kStageBytes; }

  // A tile's positions are padded to whole steps, and no copy writes dy's padding.
  static KILN_INLINE void prepare() {
    Picker::clear_zeros();
    constexpr int kPositions = kConfig.tile.positions(), kPadding = kDepth - kPositions;
    if constexpr (kPadding > 0 && !kConfig.dy_channels_last) {
#pragma unroll 1
      for (u32 i = threadIdx.x; i < kConfig.stages * kConfig.dy.planes; i += kThreads) {
        T* plane = reinterpret_cast<T*>(shared_memory() + offset(i / kConfig.dy.planes)) +
                   i % kConfig.dy.planes * kConfig.dy.plane_pitch;
#pragma unroll
        for (int j = 0; j < kPadding; ++j) plane[kPositions + j] = {};
      }
    }
  }

  static KILN_INLINE void load(int stage, const Params& params, const Shape& shape,
                               const Share& share, int tile) {
    const u32 thread = opaque(threadIdx.x);
    char* to = shared_memory() + offset(stage);
    const XLines lines(shape, tile);
    if constexpr (kConfig.dy_channels_last) {
      load_positions(to, params, shape, lines, share.column, thread);
    } else {
      const Shape dy = dy_as_source(shape);
      planar::PatchLoader<Layer, kConfig.dy, kThreads>::load(to, params.y, dy, DyLines(dy, tile),
                                                             {share.column, 0, 0}, thread);
    }
    const planar::PatchPlace place{share.channel, tap_reach(shape, 1, share.tap.at[1]),
                                   tap_reach(shape, 2, share.tap.at[2])};
    planar::PatchLoader<Layer, kConfig.x, kThreads>::load(to + kXOffset, params.x, shape, lines,
                                                          place, thread);

    // Where dy is zero for want of a position, x must be too, or its NaNs would count.
    constexpr Patch kPatch = kConfig.x;
#pragma unroll 1
    for (int entry = kThreads - 1 - thread; entry < kDepth; entry += kThreads) {
      const int index = Picker::slot_of_entry(entry);
      reinterpret_cast<int*>(to + kTableOffset)[entry] =
          lines.has(index, lines.position(index))
              ? offset(stage) + kXOffset + lines.corner(kPatch, index) * kConfig.element_bytes
              : Picker::kNowhere;
    }
  }

 private:
  // Four lanes share a position, so that each finds few and they still read whole sectors.
  static KILN_INLINE void load_positions(char* to, const Params& params, const Shape& shape,
                                         const XLines& lines, int first_column, u32 thread) {
    constexpr int kVector = 16 / sizeof(T), kColumns = kConfig.columns();
    constexpr int kPitch = kConfig.position_pitch();
    const int own = thread % 4 * kVector;
#pragma unroll 1
    for (int index = thread / 4; index < kDepth; index += kThreads / 4) {
      const Point<int> position = lines.position(index);
      const bool exists = lines.has(index, position);
      const T* from = static_cast<const T*>(params.y) + first_column + own +
                      (exists ? position.offset<u32>(shape.extents.y_strides) : 0);
#pragma unroll
      for (int column = 0; column < kColumns; column += 4 * kVector) {
        if (own + column >= kColumns) continue;
        copy_async<16>(reinterpret_cast<T*>(to) + index * kPitch + own + column, from + column,
                       exists && first_column + own + column < shape.k);
      }
    }
  }
};

}  // namespace kiln::device::planar_wgrad
