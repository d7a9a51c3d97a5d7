#pragma once

#include "device/core/numeric.cuh"

namespace kiln::device {

// Of each run of kLanes neighbouring threads, for all of them. If kLanes > 1, whole warps call it.
template <int kLanes, class Real>
KILN_INLINE Real sum_over_lanes(Real value) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2)
    value += __shfl_xor_sync(~0U, value, distance);
  return value;
}

// For a block of kWidth by kHeight threads: adds up `value` over threadIdx.y, in a fixed order.
// The total is valid where threadIdx.y is 0. Every thread must call it.
template <int kWidth, int kHeight, class Real, int kCount>
KILN_INLINE Vector<Real, kCount> reduce_over_y(Vector<Real, kCount> value) {
  if constexpr (kHeight > 1) {
    __shared__ Vector<Real, kCount> parts[kHeight][kWidth];
    // Two rounds: eight threads each take every eighth part, and one takes those eight.
    constexpr int kRounds[] = {smaller(kHeight, 8), 1};
    int live = kHeight;
#pragma unroll
    for (const int left : kRounds) {
      if (left == live) continue;
      if (threadIdx.y < live) parts[threadIdx.y][threadIdx.x] = value;
      __syncthreads();
      if (threadIdx.y < left) {
#pragma unroll 8
        for (int y = threadIdx.y + left; y < live; y += left) {
          const Vector<Real, kCount> part = parts[y][threadIdx.x];
#pragma unroll
          for (int i = 0; i < kCount; ++i) value[i] += part[i];
        }
      }
      live = left;
    }
  }
  return value;
}

}  // namespace kiln::device
