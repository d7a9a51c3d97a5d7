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
  using Real = RealOf<T>;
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

  Moments<Real> own[kOwn];
#pragma unroll
  for (int i = 0; i < kOwn; ++i) own[i] = sums[i].moments(count);
  share.leave_in_slot(params, own, [](const auto& a, const auto& b) { return merged(a, b); });
}

}  // namespace kiln::device::statistics_pass
