#pragma once

#include "device/extent.cuh"

// What find() needs besides the candidates: random inputs, and a comparison of two outputs.
namespace kiln::device::tuning {

// Uniform in [-1, 1).
template <class T>
__global__ void fill(T* to, i64 count) {
  for (i64 i = blockIdx.x * i64{blockDim.x} + threadIdx.x; i < count;
       i += i64{gridDim.x} * blockDim.x) {
    u64 bits = (reinterpret_cast<u64>(to) + i) * 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 29) * 0xbf58476d1ce4e5b9;
    to[i] = narrow<T>(static_cast<int>(bits >> 32) * 0x1p-31F);
  }
}

// Raises largest[0] to the largest difference and largest[1] to the largest expected magnitude.
// Positive doubles order as their bits do, with NaN on top. Elements that aren't finite in
// `expected` are left out, and so are the gaps of a strided tensor, which are NaN in both.
template <class T>
__global__ void compare(const T* expected, const T* actual, i64 count, u64* largest) {
  u64 difference = 0, magnitude = 0;
  for (i64 i = blockIdx.x * i64{blockDim.x} + threadIdx.x; i < count;
       i += i64{gridDim.x} * blockDim.x) {
    const double want = widen(expected[i]);
    if (!isfinite(want)) continue;
    difference = larger<u64>(difference, __double_as_longlong(fabs(widen(actual[i]) - want)));
    magnitude = larger<u64>(magnitude, __double_as_longlong(fabs(want)));
  }
  for (int lanes = 16; lanes > 0; lanes /= 2) {
    difference = larger(difference, __shfl_xor_sync(~0U, difference, lanes));
    magnitude = larger(magnitude, __shfl_xor_sync(~0U, magnitude, lanes));
  }
  if (threadIdx.x % 32 == 0) {
    atomicMax(largest, difference);
    atomicMax(largest + 1, magnitude);
  }
}

}  // namespace kiln::device::tuning
