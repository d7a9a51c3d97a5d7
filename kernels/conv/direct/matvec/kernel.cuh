#pragma once

#include "conv/direct/matvec/config.h"
#include "device/core/ptx.cuh"
#include "device/store/block_reduce.cuh"
#include "device/store/epilogue.cuh"

// A pointwise fprop as one product of the filter and a vector for each pixel, which is blockIdx.y.
// A thread has so few terms that it waits for memory only once.
namespace kiln::device::matvec {

template <class Layer>
__global__ void __launch_bounds__(
    Layer::kConfig.lanes* Layer::kConfig.outputs* Layer::kConfig.height)
    kernel(const __grid_constant__ Params params) {
  using In = typename Layer::In;
  constexpr Config kConfig = Layer::kConfig;
  constexpr Shape kShape = Layer::kShape;
  constexpr int kTerms = kShape.source_channels(), kOutputs = kShape.dest_channels();
  constexpr int kSharers = kConfig.lanes * kConfig.height;
  constexpr Strides kSource = kShape.source_strides(), kDest = kShape.dest_strides();
  constexpr Strides kZ = kShape.extents.z_strides;
  constexpr i64 kOutputStride = kShape.w_dest_stride(), kTermStride = kShape.w_source_stride();

  const Shape shape = resolve<Layer>(params.extents);
  const Point<int> pixel = y_pixel<int>(shape, blockIdx.y);
  const int output = blockIdx.x * kConfig.outputs + threadIdx.x / kConfig.lanes;
  const int first = threadIdx.y * kConfig.lanes + threadIdx.x % kConfig.lanes;
  const auto* w =
      static_cast<const FilterOf<In>*>(params.w) + smaller(output, kOutputs - 1) * kOutputStride;
  const In* source = static_cast<const In*>(shape.transposed() ? params.y : params.x) +
                     pixel.offset(shape.source_strides());
  follow_previous_kernel();

  Vector<Accumulator<In>, 1> sum{};
#pragma unroll 16
  for (int i = 0; i < ceil_div(kTerms, kSharers); ++i) {
    const int term = first + i * kSharers;
    const int existing = smaller(term, kTerms - 1);  // a branch would keep the loads apart
    const auto product =
        factor(w[existing * kTermStride]) * factor(source[existing * kSource.channel]);
    sum[0] += term < kTerms ? product : 0;
  }
  sum[0] = sum_over_lanes<kConfig.lanes>(sum[0]);
  sum = reduce_over_y<kConfig.lanes * kConfig.outputs, kConfig.height>(sum);
  if (first != 0 || output >= kOutputs) return;
  Epilogue<Layer>(params).store(sum[0], output,
                                {pixel.offset(shape.dest_strides()) + output * kDest.channel,
                                 pixel.offset(shape.extents.z_strides) + output * kZ.channel});
}

}  // namespace kiln::device::matvec
