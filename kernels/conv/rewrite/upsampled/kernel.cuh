#pragma once

#include "conv/rewrite/upsampled/config.h"
#include "device/core/extent.cuh"
#include "device/core/params.h"
#include "device/core/ptx.cuh"

// Folds a filter: each tap becomes the sum of those that meet the same pixel of x, and the taps are
// reversed. A thread takes one pair of channels.
namespace kiln::device::upsampled {

// Of the filter of one pair of channels.
template <class Layer, class T>
KILN_INLINE T folded_tap(const T* filter, const Point<int>& tap) {
  constexpr Shape kShape = Layer::kShape;
  constexpr int kW = kShape.axes[0].upsample, kH = kShape.axes[1].upsample;
  constexpr int kD = kShape.axes[2].upsample, kRepeats = kW * kH * kD;
  const Shape shape = kShape;
  Accumulator<T> sum = 0;
#pragma unroll(kRepeats <= 8 ? kRepeats : 1)
  for (int r = 0; r < kRepeats; ++r) {
    Point<int> own = unflatten(r, kW, kH, kD);
    bool exists = true;
#pragma unroll
    for (int axis = 0; axis < kAxes; ++axis) {
      const int last = shape.axes[axis].filter - 1, reach = last - tap.at[axis] + own.at[axis];
      exists &= reach >= 0 && reach <= last;
      own.at[axis] = shape.flip ? last - reach : reach;
    }
    if (exists) sum += widen(filter[own.offset(shape.w_strides)]);
  }
  return narrow<T>(sum);
}

template <class Layer>
__global__ void __launch_bounds__(kThreads) kernel(const __grid_constant__ Params params) {
  using T = typename Layer::In;
  constexpr Shape kShape = Layer::kShape;
  constexpr int kW = folded_taps(kShape.axes[0]), kH = folded_taps(kShape.axes[1]);
  constexpr int kD = folded_taps(kShape.axes[2]), kTaps = kW * kH * kD;
  constexpr int kC = kShape.c, kK = kShape.k, kChannels = kShape.groups * kC;
  constexpr int kAtOnce = kTaps <= 64 ? kTaps : 1;  // whose loads then all come before a store
  constexpr Strides kFrom = kShape.w_strides, kTo = Layer::kConfig.to;
  const int index = blockIdx.x * kThreads + threadIdx.x;
  const int c = kTo.outer == 1 ? index % kChannels : index / kK;
  const int k = kTo.outer == 1 ? index / kChannels : index % kK;
  follow_previous_kernel();
  if (index >= kChannels * kK) return;

  const Strides strides = kTo;
  const T* from =
      static_cast<const T*>(params.w) + (c / kC * kK + k) * kFrom.outer + c % kC * kFrom.channel;
  T* to = static_cast<T*>(params.out) + c * strides.outer + k * strides.channel;
#pragma unroll 1
  for (int first = 0; first < kTaps; first += kAtOnce) {
    T taps[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      taps[i] = folded_tap<Layer>(from, unflatten(first + i, kW, kH, kD));
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      to[unflatten(first + i, kW, kH, kD).offset(strides)] = taps[i];
  }
}

}  // namespace kiln::device::upsampled
