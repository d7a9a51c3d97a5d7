#pragma once

#include "device/core/predicated.cuh"
#include "device/pipeline/elementwise.cuh"
#include "device/store/derivative.cuh"

// Multiplies x by the derivative in place, and leaves the GradientSums of each slice of each image.
namespace kiln::device::derivative_pass {

using Config = elementwise::Mapping;

template <class Layer>
__global__ void __launch_bounds__(Layer::kConfig.threads())
    kernel(const __grid_constant__ Params params) {
  using T = typename Layer::In;
  using Sums = GradientSums<Accumulator<T>>;
  constexpr Config kMapping = Layer::kConfig;
  constexpr DerivativeConfig kDerivative = Layer::kDerivative;
  constexpr int kVector = kMapping.vector, kOwn = kMapping.own_channels();
  using Elements = Vector<T, kVector>;
  struct Loaded {
    Elements g, raw, result;
  };
  const Shape shape = resolve<Layer>(params.extents);
  const elementwise::Share<Layer> share(params, shape);
  follow_previous_kernel();

  const auto at = [&](void* tensor, int pixel) {
    return static_cast<T*>(tensor) +
           share.offset(share.point(shape, pixel), shape.extents.x_strides);
  };
  const auto load = [&](int pixel) {
    const auto read = [&](bool wanted, void* tensor) {
      return wanted ? *reinterpret_cast<const Elements*>(at(tensor, pixel)) : Elements{};
    };
    return Loaded{read(true, params.x), read(Layer::kDerivative.reads_raw(), params.raw),
                  read(Layer::kDerivative.from_result, params.activated)};
  };
  ChannelDerivative<Layer> channels[kOwn];
#pragma unroll
  for (int i = 0; i < kOwn; ++i)
    channels[i] = {params, share.image, smaller(share.channel, share.kChannels - kOwn) + i};
  share.for_each(load, [&](int pixel, const Loaded& loaded) {
    Vector<Accumulator<T>, kVector> values;
#pragma unroll
    for (int i = 0; i < kVector; ++i)
      values[i] =
          channels[i % kOwn](widen(loaded.g[i]), widen(loaded.raw[i]), widen(loaded.result[i]));
    if constexpr (Layer::kDerivative.multiplies()) store_narrowed(at(params.out, pixel), values);
  });

  if constexpr (kDerivative.sums()) {
    Sums own[kOwn];
#pragma unroll
    for (int i = 0; i < kOwn; ++i) own[i] = channels[i].sums();
    share.leave_in_slot(
        params, own, [](const Sums& a, const Sums& b) { return Sums{a[0] + b[0], a[1] + b[1]}; });
  }
}

}  // namespace kiln::device::derivative_pass
