#pragma once

#include "device/core/predicated.cuh"
#include "device/core/resampling.cuh"
#include "device/load/prologue.cuh"
#include "device/pipeline/elementwise.cuh"

// Copies x through its prologue, upsampling and padding, or to a wider type.
namespace kiln::device::source_pass {

using Config = elementwise::Mapping;

template <class Layer>
__global__ void __launch_bounds__(Layer::kConfig.threads())
    kernel(const __grid_constant__ Params params) {
  using T = typename Layer::In;
  using Out = typename Layer::Out;
  constexpr int kVector = Layer::kConfig.vector, kOwn = Layer::kConfig.own_channels();
  // The compiler would take a vector of bytes apart, and put it together again.
  using Elements = Choose<sizeof(Out) == 1, Bits<kVector>, Vector<T, kVector>>;
  const Shape shape = resolve<Layer>(params.extents);
  const elementwise::Share<Layer> share(params, shape);
  follow_previous_kernel();
  if (share.end == 0) return;

  const auto load = [&](int pixel) {
    Point<int> point = share.point(shape, pixel);
#pragma unroll
    for (int axis = 0; axis < (Layer::kConfig.flat ? 0 : kAxes); ++axis)
      point.at[axis] = pixel_at(shape, axis, point.at[axis] - shape.axes[axis].pad);
    return *reinterpret_cast<const Elements*>(static_cast<const T*>(params.x) +
                                              share.offset(point, shape.extents.x_strides));
  };
  const auto target = [&](int pixel) {
    return static_cast<Out*>(params.out) +
           share.offset(share.point(shape, pixel), shape.extents.y_strides);
  };
  if constexpr (kHasPrologue<Layer>) {
    Transform<Layer> transforms[kOwn];
#pragma unroll
    for (int i = 0; i < kOwn; ++i) transforms[i] = {params, share.image, share.channel + i};
    share.for_each(load, [&](int pixel, const Elements& elements) {
      Vector<Accumulator<T>, kVector> values;
#pragma unroll
      for (int i = 0; i < kVector; ++i) values[i] = transforms[i % kOwn](widen(elements[i]));
      store_narrowed(target(pixel), values);
    });
  } else if constexpr (!kSame<T, Out>) {
    share.for_each(load, [&](int pixel, const Elements& elements) {
      Vector<float, kVector> values;
#pragma unroll
      for (int i = 0; i < kVector; ++i) values[i] = widen(elements[i]);
      store_narrowed(target(pixel), values);
    });
  } else {
    share.for_each(
        load, [&](int pixel, const Elements& elements) { store_whole(target(pixel), elements); });
  }
}

}  // namespace kiln::device::source_pass
