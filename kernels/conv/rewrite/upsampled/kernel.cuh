#pragma once

#include "conv/rewrite/upsampled/config.h"
#include "device/core/extent.cuh"
#include "device/core/params.h"
#include "device/core/ptx.cuh"

// Folds a filter: each tap becomes the sum of those that meet the same pixel of x, and the taps are
// reversed. A thread takes one pair of channels.
namespace kiln::device::upsampled {

template <class Layer>
__global__ void __launch_bounds__(kThreads) kernel(const __grid_constant__ Params params) {
  using T = typename Layer::In;
  constexpr Shape kShape = Layer::kShape;
  constexpr Strides kTo = Layer::kConfig.to;
  constexpr Axis kW = kShape.axes[0], kH = kShape.axes[1], kD = kShape.axes[2];
  constexpr int kTaps = folded_taps(kW) * folded_taps(kH) * folded_taps(kD);
  constexpr int kChannels = kShape.groups * kShape.c;
  const int index = blockIdx.x * kThreads + threadIdx.x;
  const int c = kTo.outer == 1 ? index % kChannels : index / kShape.k;
  const int k = kTo.outer == 1 ? index / kChannels : index % kShape.k;
  follow_previous_kernel();
  if (index >= kChannels * kShape.k) return;

  const Shape shape = kShape;
  const T* __restrict__ from = static_cast<const T*>(params.w) +
                               (c / shape.c * shape.k + k) * shape.w_strides.outer +
                               c % shape.c * shape.w_strides.channel;
  T* __restrict__ to = static_cast<T*>(params.out) + c * kTo.outer + k * kTo.channel;
#pragma unroll(kTaps <= 64 ? kTaps : 1)
  for (int t = 0; t < kTaps; ++t) {
    const Point<int> tap = unflatten(t, folded_taps(kW), folded_taps(kH), folded_taps(kD));
    constexpr int kRepeats = kW.upsample * kH.upsample * kD.upsample;
    Accumulator<T> sum = 0;
#pragma unroll(kRepeats <= 8 ? kRepeats : 1)
    for (int r = 0; r < kRepeats; ++r) {
      Point<int> own = unflatten(r, kW.upsample, kH.upsample, kD.upsample);
      bool exists = true;
#pragma unroll
      for (int axis = 0; axis < kAxes; ++axis) {
        const int last = shape.axes[axis].filter - 1, reach = last - tap.at[axis] + own.at[axis];
        exists &= reach >= 0 && reach <= last;
        own.at[axis] = shape.flip ? last - reach : reach;
      }
      if (exists) sum += widen(from[own.offset(shape.w_strides)]);
    }
    constexpr Strides to_strides = kTo;
    to[tap.offset(to_strides)] = narrow<T>(sum);
  }
}

}  // namespace kiln::device::upsampled
