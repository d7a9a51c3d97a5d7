#pragma once

#include "conv/rewrite/packed/config.h"
#include "device/core/extent.cuh"
#include "device/core/predicated.cuh"
#include "device/load/prologue.cuh"

// Copies a pass's two inputs to the workspace. Elements are loaded singly, so nothing need be
// aligned, and a thread stores 16 bytes of them.
namespace kiln::device::pack {

using namespace packed;

template <class Layer, bool kIsSource>
class Packer {
  using In = typename Layer::In;
  using Out = typename Layer::Out;
  static constexpr Packing kPacking = kIsSource ? Layer::kConfig.source : Layer::kConfig.other;
  static constexpr int kVector = 16 / sizeof(Out);
  static constexpr Grid kGrid = grid_of(kPacking, kVector);
  static constexpr int kColumns = kPacking.columns() / kPacking.groups;  // of a run
  static constexpr int kInnermost = kPacking.innermost(0, kPacking.row_axes);
  // Then only that axis changes within a vector.
  static constexpr bool kHasRuns =
      kPacking.size(kInnermost) % kVector == 0 || kPacking.size(kInnermost) == kPacking.columns();
  static_assert(kPacking.groups == 1 || kPacking.size(kInnermost) == kPacking.columns());
  static_assert(kPacking.width % kVector == 0 && kPacking.pitch % kVector == 0);

 public:
  static constexpr u32 kTiles = kGrid.tiles();

  static KILN_INLINE void run(u32 tile, void* copy, const void* tensor,
                              const device::Params& params) {
    constexpr Packing packing = kPacking;
    constexpr Grid grid = kGrid;
    const u32 row = grid.row(tile, threadIdx.x), across = grid.column(tile, threadIdx.x);
    if (row >= grid.rows || across >= grid.across) return;
    const u32 group = packing.groups > 1 ? across * kVector / packing.width : 0;
    const u32 column = across * kVector - group * packing.width;

    int at[kCopyAxes];
    unravel<kPacking.row_axes, kCopyAxes>(at, row);
    Vector<In, kVector> values{};
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      if (i > 0 && kHasRuns) {
        ++at[kInnermost];
      } else {
        unravel<0, kPacking.row_axes>(at, group * kColumns + column + i);
      }
      bool inside = kColumns == packing.width || column + i < kColumns;
      const i64 offset = locate(at, inside);
      if (inside)
        values[i] = after_prologue<Choose<kIsSource, Layer, void>>(
            params, static_cast<const In*>(tensor)[offset], at[kOuter], at[kChannel]);
    }

    Out* to = static_cast<Out*>(copy) + row * packing.pitch +
              group * (packing.pitch / packing.groups) + column;
    if constexpr (sizeof(In) == sizeof(Out)) {
      store_whole(to, values);
    } else {
      store_parts(to, values);
    }
  }

 private:
  template <int kBegin, int kEnd>
  static KILN_INLINE void unravel(int (&at)[kCopyAxes], u32 index) {
    if constexpr (kBegin < kEnd) {
      constexpr int kAxis = kPacking.order[kBegin];
      constexpr u32 kSize = larger(kPacking.size(kAxis), 1);
      at[kAxis] = index % kSize;
      unravel<kBegin + 1, kEnd>(at, index / kSize);
    }
  }

  static KILN_INLINE i64 locate(const int (&at)[kCopyAxes], bool& inside) {
    constexpr Packing packing = kPacking;
    Point<int> point{at[kOuter]};
#pragma unroll
    for (int axis = 0; axis < kAxes; ++axis) {
      const Cut cut = packing.cuts[axis];
      const int place = at[kWindow + axis] * cut.step + at[kTap + axis] * cut.dilation - cut.pad;
      inside &= static_cast<u32>(place) < packing.sizes[axis];
      point.at[axis] = packing.flip ? packing.sizes[axis] - 1 - place : place;
    }
    return point.offset(packing.strides) + at[kChannel] * packing.strides.channel;
  }

  // A value that isn't finite once it is scaled gets a NaN for a part, which marks its sums for
  // repair. The smallest products come first, so that the tensor cores truncate them least.
  static KILN_INLINE void store_parts(BFloat16* to, const Vector<float, kVector>& values) {
    Vector<u32, kVector / 2> parts[kParts];
#pragma unroll
    for (int i = 0; i < kVector / 2; ++i) {
      float low = values[2 * i] * kSplitScale, high = values[2 * i + 1] * kSplitScale;
#pragma unroll
      for (auto& part : parts) {
        part[i] = narrow_pair<BFloat16>(low, high);
        low -= widen_half_of<BFloat16>(part[i], 0);
        high -= widen_half_of<BFloat16>(part[i], 1);
      }
    }
    constexpr int kFactors[kProducts][2] = {{2, 0}, {0, 2}, {1, 1}, {1, 0}, {0, 1}, {0, 0}};
    constexpr bool kIsFprop = Layer::kShape.pass != Pass::kBackwardFilter;
    constexpr int kStride = kPacking.width;
    static_assert(kStride == part_pitch(kColumns));
#pragma unroll
    for (int i = 0; i < (kIsFprop ? kProducts : kParts); ++i)
      store_whole(to + i * kStride, parts[kIsFprop ? kFactors[i][kIsSource] : i]);
  }
};

template <class Layer>
__global__ void __launch_bounds__(kThreads) kernel(const __grid_constant__ pack::Params params) {
  constexpr Pass kPass = Layer::kShape.pass;
  const device::Params& common = params.common;
  u32 tile = blockIdx.x;
  follow_previous_kernel();
  if constexpr (Layer::kConfig.source.outer > 0) {
    using Source = Packer<Layer, true>;
    const void* source = kPass == Pass::kBackwardData ? common.y : common.x;
    if (tile < Source::kTiles) return Source::run(tile, params.source_copy, source, common);
    tile -= Source::kTiles;
  }
  if constexpr (Layer::kConfig.other.outer > 0) {
    const void* other = kPass == Pass::kBackwardFilter ? common.y : common.w;
    Packer<Layer, false>::run(tile, params.other_copy, other, common);
  }
}

}  // namespace kiln::device::pack
