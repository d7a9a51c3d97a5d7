#pragma once

#include "device/core/extent.cuh"
#include "device/core/ptx.cuh"
#include "device/store/block_reduce.cuh"
#include "device/store/epilogue.cuh"
#include "device/store/split_k.h"

// Adds up filter-shaped slices, in a fixed order, and finishes them. With one slice and a raw
// epilogue it is a copy that changes the layout.
namespace kiln::device::split_k {

template <class Layer>
__global__ void __launch_bounds__(Layer::kConfig.width* Layer::kConfig.height)
    kernel(const __grid_constant__ Params params) {
  using In = typename Layer::In;
  constexpr Config kConfig = Layer::kConfig;
  constexpr Shape kShape = Layer::kShape;
  constexpr int kVector = kConfig.vector;
  const u32 index = (blockIdx.x * kConfig.width + threadIdx.x) * kVector;
  const int channel = index % kShape.c;
  const Point<int> point = filter_tap<int>(kShape, index / kShape.c);
  const bool exists = point.outer < kShape.groups * kShape.k;
  const In* from = static_cast<const In*>(params.w) + point.offset(kConfig.from) +
                   channel * kConfig.from.channel;
  const auto place = [&] {
    constexpr Strides kTo = Layer::kShape.w_strides;
    return point.offset(kTo) + channel * kTo.channel;
  };
  follow_previous_kernel();

  if constexpr (sizeof(In) == 1) {
    static_assert(Layer::kEpilogue.raw && kVector == 1, "an 8-bit filter is only ever copied");
    using Out = typename Layer::Out;
    if (!exists) return;
    if constexpr (kSame<In, Out>) {
      static_cast<Out*>(params.out)[place()] = *from;
    } else {
      static_cast<Out*>(params.out)[place()] = narrow<Out>(widen(*from));
    }
  } else {
    Vector<Accumulator<In>, kVector> acc{};
#pragma unroll 8
    for (int slice = threadIdx.y; slice < (exists ? params.slices : 0); slice += kConfig.height) {
      const auto values =
          *reinterpret_cast<const Vector<In, kVector>*>(from + slice * params.slice_stride);
#pragma unroll
      for (int i = 0; i < kVector; ++i) acc[i] += widen(values[i]);
    }
    acc = reduce_over_y<kConfig.width, kConfig.height>(acc);
    if (!exists || threadIdx.y != 0) return;

    const Epilogue<Layer> epilogue(params);
#pragma unroll
    for (int i = 0; i < kVector; ++i) acc[i] = epilogue.terms(0)(acc[i]);
    const i64 offset = place();
    epilogue.finish(acc, {offset, offset});
  }
}

}  // namespace kiln::device::split_k
