#pragma once

#include "device/core/predicated.cuh"
#include "device/pipeline/elementwise.cuh"

// out = p * x + q * (raw - mean) + r. Params has p, q and r as a, scale and b.
namespace kiln::device::norm_backward_pass {

using Config = elementwise::Mapping;

template <class Layer>
__global__ void __launch_bounds__(Layer::kConfig.threads())
    kernel(const __grid_constant__ Params params) {
  using T = typename Layer::In;
  using Real = Accumulator<T>;
  constexpr int kVector = Layer::kConfig.vector, kOwn = Layer::kConfig.own_channels();
  using Elements = Vector<T, kVector>;
  struct Loaded {
    Elements g, raw;
  };
  const Shape shape = resolve<Layer>(params.extents);
  const elementwise::Share<Layer> share(params, shape);
  follow_previous_kernel();
  if (share.end == 0) return;

  const i64 first =
      (Layer::kNormBackward.per_image ? i64{share.image} * share.kChannels : 0) + share.channel;
  Real p[kOwn], q[kOwn], r[kOwn], mean[kOwn];
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    p[i] = static_cast<const Real*>(params.a)[first + i];
    q[i] = static_cast<const Real*>(params.scale)[first + i];
    r[i] = static_cast<const Real*>(params.b)[first + i];
    mean[i] = static_cast<const Real*>(params.raw_mean)[first + i];
  }
  const auto at = [&](void* tensor, int pixel) {
    return static_cast<T*>(tensor) +
           share.offset(share.point(shape, pixel), shape.extents.x_strides);
  };
  const auto load = [&](int pixel) {
    return Loaded{*reinterpret_cast<const Elements*>(at(params.x, pixel)),
                  *reinterpret_cast<const Elements*>(at(params.raw, pixel))};
  };
  share.for_each(load, [&](int pixel, const Loaded& loaded) {
    Vector<Real, kVector> values;
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      const int c = i % kOwn;
      values[i] = fma(p[c], widen(loaded.g[i]), fma(q[c], widen(loaded.raw[i]) - mean[c], r[c]));
    }
    store_narrowed(at(params.out, pixel), values);
  });
}

}  // namespace kiln::device::norm_backward_pass
