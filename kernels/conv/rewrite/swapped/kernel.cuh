#pragma once

#include "conv/rewrite/swapped/config.h"
#include "device/core/ptx.cuh"
#include "device/load/direct_sum.cuh"
#include "device/store/epilogue.cuh"

// Finishes a filter gradient that was computed with x and dy swapped. There every pixel
// of x met every tap, if only with a zero of dy's padding, so a sum that is NaN is made again.
namespace kiln::device::swapped {

template <class Int>
struct Element {
  Point<Int> tap;  // its outer index is dy's channel
  Int c;

  KILN_INLINE Element(const Shape& shape, u32 index)
      : tap(filter_tap<Int>(shape, index / shape.k)), c(tap.outer) {
    tap.outer = index % shape.k;
#pragma unroll
    for (int axis = 0; axis < kAxes; ++axis)
      tap.at[axis] = shape.axes[axis].filter - 1 - tap.at[axis];
  }
};

template <class Layer>
__global__ void __launch_bounds__(Layer::kConfig.threads)
    kernel(const __grid_constant__ swapped::Params params) {
  const Shape shape = resolve<Layer>(params.common.extents);
  const u32 index = blockIdx.x * blockDim.x + threadIdx.x;
  const auto [tap, c] = Element<int>(shape, index);
  const bool exists = c < shape.c;
  follow_previous_kernel();
  float sum = exists ? params.sums[index] : 0;

  // The whole warp works on each such sum, since a head has few of them and many pixels.
  for (u32 lanes = __ballot_sync(~0U, sum != sum); lanes != 0; lanes &= lanes - 1) {
    const int lane = __ffs(lanes) - 1;
    const Element<i64> spoiled(shape, index - lane_index() + lane);
    WgradSum<Layer, i64> part(params.common, shape, spoiled.tap, spoiled.c);
    for (i64 first = 0; first < shape.y_pixels() && !__any_sync(~0U, part.is_nan()); first += 32) {
      if (first + lane_index() < shape.y_pixels()) part.add(y_pixel(shape, first + lane_index()));
    }
    float total = part.value();
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2)
      total += __shfl_xor_sync(~0U, total, distance);
    if (lane_index() == lane) sum = total;
  }

  const i64 offset = tap.offset(shape.w_strides) + c * shape.w_strides.channel;
  if (exists) Epilogue<Layer>(params.common).store(sum, 0, {offset, offset});
}

}  // namespace kiln::device::swapped
