#pragma once

#include "device/core/resampling.cuh"
#include "device/pipeline/elementwise.cuh"
#include "device/store/epilogue.cuh"

// Adds up the gradients at all the places of each pixel of dx, and applies the epilogue. The Layer
// is the data gradient of a 1x1 filter, whose dy they are.
namespace kiln::device::gathered {

using Config = elementwise::Mapping;

template <class Layer>
__global__ void __launch_bounds__(Layer::kConfig.threads())
    kernel(const __grid_constant__ Params params) {
  constexpr int kVector = Layer::kConfig.vector;
  using Sums = Vector<typename Layer::In, kVector>;
  const Shape shape = resolve<Layer>(params.extents);
  const Extents& extents = shape.extents;
  const elementwise::Share<Layer> share(params, shape);
  follow_previous_kernel();
  const Epilogue<Layer> epilogue(params);

#pragma unroll 1
  for (int pixel = share.first; pixel < share.end; pixel += share.kStep) {
    const Point<int> point = share.point(shape, pixel);
    Sums sums{};
    for_each_place(shape, point, [&](Point<int> place) {
#pragma unroll
      for (int axis = 0; axis < kAxes; ++axis) place.at[axis] += shape.axes[axis].pad;
      const auto* from = static_cast<const typename Layer::In*>(params.y);
      const Sums part =
          *reinterpret_cast<const Sums*>(from + share.offset(place, extents.y_strides));
#pragma unroll
      for (int i = 0; i < kVector; ++i) sums[i] += part[i];
    });
    Vector<typename Epilogue<Layer>::Real, kVector> values;
#pragma unroll
    for (int i = 0; i < kVector; ++i) values[i] = epilogue.terms(share.channel + i)(sums[i]);
    epilogue.finish(values, {share.offset(point, extents.x_strides),
                             share.offset(point, extents.z_strides), true});
  }
}

}  // namespace kiln::device::gathered
