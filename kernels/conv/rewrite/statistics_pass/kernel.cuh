#pragma once

#include "device/pipeline/elementwise.cuh"
#include "device/store/moments.cuh"

// Leaves the Moments of each slice of each image of x.
namespace kiln::device::statistics_pass {

using Config = elementwise::Mapping;

template <class Layer>
__global__ void __launch_bounds__(Layer::kConfig.threads())
    kernel(const __grid_constant__ Params params) {
  using T = typename Layer::In;
  using Real = Accumulator<T>;
  constexpr Config kMapping = Layer::kConfig;
  constexpr int kVector = kMapping.vector, kOwn = kMapping.own_channels();
  using Elements = Vector<T, kVector>;
  const Shape shape = resolve<Layer>(params.extents);
  const elementwise::Share<Layer> share(params, shape);
  follow_previous_kernel();

  const auto load = [&](int pixel) {
    return *reinterpret_cast<const Elements*>(
        static_cast<const T*>(params.x) +
        share.offset(share.point(shape, pixel), shape.extents.x_strides));
  };
  PivotedSums<Real> sums[kOwn];
  int count = 0;
  share.for_each(load, [&](int, const Elements& elements) {
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      if (i < kOwn && count == 0) sums[i].pivot = widen(elements[i]);
      sums[i % kOwn].add(widen(elements[i]));
    }
    count += kVector / kOwn;
  });

  // A tree over the block's rows of threads.
  constexpr int kRowPitch = kMapping.along_channels ? kMapping.width : 1;
  __shared__ Vector<Real, 4> room[kOwn][kMapping.threads()];
  const auto parts = reinterpret_cast<Moments<Real>(*)[kMapping.threads()]>(room);
  Moments<Real> own[kOwn];
#pragma unroll
  for (int i = 0; i < kOwn; ++i) own[i] = sums[i].moments(count);
#pragma unroll 1
  for (int live = kMapping.height; live > 1; live = ceil_div(live, 2)) {
    const int half = ceil_div(live, 2);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      if (share.row >= half && share.row < live) parts[i][threadIdx.x] = own[i];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      if (share.row + half < live)
        own[i] = merged(own[i], parts[i][threadIdx.x + half * kRowPitch]);
    }
  }
  if (share.row != 0 || share.channel >= share.kChannels) return;
  const i64 slot = i64{share.image} * params.slices + share.slice;
#pragma unroll
  for (int i = 0; i < kOwn; ++i)
    static_cast<Moments<Real>*>(params.moments)[slot * share.kChannels + share.channel + i] =
        own[i];
}

}  // namespace kiln::device::statistics_pass
