#pragma once

#include "device/core/extent.cuh"
#include "device/core/ptx.cuh"
#include "device/store/block_reduce.cuh"
#include "device/store/moments.cuh"
#include "device/store/statistics.h"

// Merges each channel's Moments in a fixed order, and turns the result into the next layer's a and
// b. It has few values to add, so it can afford f64.
namespace kiln::device::statistics {

template <class Layer>
class Merge {
  using Out = typename Layer::In;
  using Real = RealOf<Out>;
  static constexpr Config kConfig = Layer::kConfig;
  static constexpr StatisticsConfig kStatistics = Layer::kStatistics;
  static constexpr int kChannels = Layer::kShape.k;
  static constexpr u32 kBlocks = ceil_div(+kChannels, +kConfig.channels);

 public:
  KILN_INLINE Merge(const Params& params, const Shape& shape) : params_(params), shape_(shape) {}

  KILN_INLINE void write_moments() const {
#pragma unroll 1
    for (int done = 0; done < kConfig.channels; done += kConfig.width) {
      const int channel = first_ + done + threadIdx.x;
      const double pivot = channel < end_ ? slot(0, channel).mean : 0;
      Vector<double, 3> sums{};  // of ones, of distances from the pivot, and of their squares
#pragma unroll 4
      for (i64 i = threadIdx.y; i < (channel < end_ ? slots() : 0); i += kConfig.height) {
        const Moments<Real> part = slot(i, channel);
        const double distance = part.mean - pivot;
        sums[0] += part.count;
        sums[1] += part.count * distance;
        sums[2] += part.deviations + part.count * distance * distance;
      }
      sums = reduce_over_y<kConfig.width, kConfig.height>(sums);
      if (threadIdx.y == 0 && channel < end_) {
        const double shift = sums[1] / sums[0];
        own(params_.mean)[channel] = pivot + shift;
        own(params_.variance)[channel] = larger(sums[2] / sums[0] - shift * shift, 0.0);
      }
      __syncthreads();
    }
  }

  // A warp takes a group, or a thread does if groups are small.
  KILN_INLINE void write_coefficients() const {
    constexpr int kGroup = kChannels / kStatistics.norm_groups, kLanes = kGroup > 4 ? 32 : 1;
    constexpr int kAtOnce = kConfig.width * kConfig.height / kLanes;
    const int thread = threadIdx.y * kConfig.width + threadIdx.x, lane = thread % kLanes;
    const Real *means = own(params_.mean), *variances = own(params_.variance);
#pragma unroll 1
    for (int group = first_ + thread / kLanes * kGroup; group < end_; group += kAtOnce * kGroup) {
      const auto mean_of = [&](auto term) {
        double sum = 0;
        for (int c = group + lane; c < group + kGroup; c += kLanes) sum += term(c);
        return sum_over_lanes<kLanes>(sum) / kGroup;
      };
      const double mean = mean_of([&](int c) { return means[c]; });
      const double variance =
          mean_of([&](int c) { return variances[c] + (means[c] - mean) * (means[c] - mean); });
      const double factor = 1 / sqrt(variance + params_.common.scalars.epsilon);
      for (int c = group + lane; c < group + kGroup; c += kLanes) {
        const Real a = factor * affine(params_.common.norm_weight, c, 1);
        own(params_.next_a)[c] = a;
        own(params_.next_b)[c] = affine(params_.common.norm_bias, c, 0) - mean * a;
      }
    }
  }

 private:
  KILN_INLINE i64 slots() const {
    if constexpr (!kConfig.reads_output) return params_.common.slots;
    const Extents& extents = shape_.extents;
    return (kStatistics.per_image ? 1 : extents.batch) * extents.x[0] * extents.x[1] * extents.x[2];
  }

  KILN_INLINE Moments<Real> slot(i64 index, int channel) const {
    const device::Params& common = params_.common;
    if constexpr (kConfig.reads_output) {
      const Extents& extents = shape_.extents;
      Point<i64> pixel = unflatten(index, extents.x[0], extents.x[1], extents.x[2]);
      pixel.outer += image_;
      const i64 offset = pixel.offset(extents.x_strides) + channel * extents.x_strides.channel;
      return {1, widen(static_cast<const Out*>(common.x)[offset])};
    } else {
      const i64 row = image_ * common.slots + index;
      return static_cast<const Moments<Real>*>(common.moments)[row * kChannels + channel];
    }
  }

  KILN_INLINE Real* own(void* vector) const {
    return static_cast<Real*>(vector) + image_ * kChannels;
  }

  static KILN_INLINE double affine(const void* vector, int channel, double otherwise) {
    if constexpr (!kStatistics.affine) return otherwise;
    return widen(static_cast<const typename Layer::ChannelVector*>(vector)[channel]);
  }

  const Params& params_;
  const Shape& shape_;
  i64 image_ = blockIdx.x / kBlocks;
  int first_ = blockIdx.x % kBlocks * kConfig.channels;
  int end_ = smaller(first_ + kConfig.channels, +kChannels);
};

template <class Layer>
__global__ void __launch_bounds__(Layer::kConfig.width* Layer::kConfig.height)
    kernel(const __grid_constant__ Params params) {
  const Shape shape = resolve<Layer>(params.common.extents);
  const Merge<Layer> merge(params, shape);
  follow_previous_kernel();
  merge.write_moments();
  if constexpr (Layer::kStatistics.norm_groups > 0) merge.write_coefficients();
}

}  // namespace kiln::device::statistics
