#pragma once

#include "device/core/extent.cuh"
#include "device/core/ptx.cuh"
#include "device/store/derivative.cuh"
#include "device/store/gradient_sums.h"

// Adds up each channel's GradientSums in a fixed order and in f64, and turns them into the norm's
// backward. A block takes whole groups through all the images. For a group with mean m and inverse
// deviation s, and with <> a mean over the group,
//
//   d raw = s * (weight * g - <weight * g> - (raw - m) * s^2 * <weight * g * (raw - m)>)
namespace kiln::device::gradient_sums {

// Over the threads whose indices differ only in the bits from kFirst up to kEnd, for all of them.
template <int kFirst, int kEnd>
KILN_INLINE Vector<double, 2> sum_across(Vector<double, 2> values) {
  __shared__ Vector<double, 2> room[kMostThreads];
#pragma unroll
  for (int distance = kFirst; distance < kEnd; distance *= 2) {
    Vector<double, 2> other;
    if (distance < 32) {
      other = {__shfl_xor_sync(~0U, values[0], distance),
               __shfl_xor_sync(~0U, values[1], distance)};
    } else {
      room[threadIdx.x] = values;
      __syncthreads();
      other = room[threadIdx.x ^ distance];
      __syncthreads();
    }
    values = {values[0] + other[0], values[1] + other[1]};
  }
  return values;
}

template <class Layer>
class Merge {
  using T = typename Layer::In;
  using Real = Accumulator<T>;
  using Pair = Vector<double, 2>;
  static constexpr Config kConfig = Layer::kConfig;
  static constexpr DerivativeConfig kDerivative = Layer::kDerivative;
  static constexpr bool kHasNorm = kDerivative.has_norm();
  static constexpr int kChannels = Layer::kShape.k;
  static constexpr int kGroup = kHasNorm ? kChannels / kDerivative.norm_groups : 1;
  static constexpr int kLanes = kConfig.lanes, kOwn = ceil_div(+kGroup, +kLanes);
  static constexpr int kWidth = kLanes * kConfig.groups, kPlane = kWidth * kConfig.height;
  static constexpr int kThreads = kConfig.threads();

  // Of one channel in one set. All zero where there is no such channel or set.
  struct Channel {
    double weight = 0, mean = 0, variance = 0;
    Pair sums{};
  };
  // Of one channel, over the thread's sets.
  struct Totals {
    Pair norm{};  // the gradients of its bias and weight
    double bias = 0;
  };

 public:
  KILN_INLINE Merge(const Params& params, const Shape& shape) : params_(params), shape_(shape) {}

  KILN_INLINE void add_set(i64 set) {
    Channel own[kOwn];
    for (int i = 0; i < kOwn; ++i) {
      if (has(set, i)) own[i] = read(set, channel(i));
      own[i].sums = sum_across<kWidth, kPlane>(own[i].sums);
    }
    if constexpr (kHasNorm) {
      add_norm(own, set);
    } else {
      totals_[0].bias += own[0].sums[0];
    }
  }

  KILN_INLINE void write_totals() const {
    for (int i = 0; i < kOwn; ++i) {
      const bool writes = threadIdx.x < kWidth && has_channel(i);
      if constexpr (kHasNorm) {
        const Pair norm = sum_across<kPlane, kThreads>(totals_[i].norm);
        if (writes) reals(params_.norm_bias_gradient)[channel(i)] = norm[0];
        if (writes) reals(params_.norm_weight_gradient)[channel(i)] = norm[1];
      }
      if constexpr (kDerivative.bias_gradient) {
        const double bias = sum_across<kPlane, kThreads>({totals_[i].bias})[0];
        if (writes) reals(params_.bias_gradient)[channel(i)] = bias;
      }
    }
  }

 private:
  static KILN_INLINE Real* reals(void* vector) { return static_cast<Real*>(vector); }
  KILN_INLINE int channel(int i) const { return first_ + threadIdx.x % kLanes + i * kLanes; }
  KILN_INLINE bool has_channel(int i) const {
    return channel(i) < smaller(first_ + kGroup, +kChannels);
  }
  KILN_INLINE bool has(i64 set, int i) const { return set < params_.sets && has_channel(i); }

  KILN_INLINE void add_norm(Channel (&own)[kOwn], i64 set) {
    const auto group_mean = [&](auto terms) {
      Pair sums{};
      for (int i = 0; i < kOwn; ++i) {
        const Pair each = has(set, i) ? terms(own[i]) : Pair{};
        sums = {sums[0] + each[0], sums[1] + each[1]};
      }
      sums = sum_across<1, kLanes>(sums);
      return Pair{sums[0] / kGroup, sums[1] / kGroup};
    };
    const double mean = group_mean([](const Channel& c) { return Pair{c.mean}; })[0];
    // From here on, a channel's mean and its second sum are about the group's mean.
    for (Channel& c : own) {
      c.mean -= mean;
      c.sums[1] += c.mean * c.sums[0];
    }
    const double variance =
        group_mean([](const Channel& c) { return Pair{c.variance + c.mean * c.mean}; })[0];
    const Pair weighted = group_mean(
        [](const Channel& c) { return Pair{c.weight * c.sums[0], c.weight * c.sums[1]}; });
    const double s = rsqrt(variance + params_.common.scalars.epsilon);
    const double factor = -s / params_.pixels, q = factor * s * s * weighted[1];
    for (int i = 0; i < kOwn; ++i) {
      if (!has(set, i)) continue;
      const double p = s * own[i].weight, r = factor * weighted[0] + q * own[i].mean;
      totals_[i].norm[0] += own[i].sums[0];
      totals_[i].norm[1] += s * own[i].sums[1];
      totals_[i].bias += p * own[i].sums[0] + r * params_.pixels;
      if (threadIdx.x % kPlane >= kWidth) continue;
      const i64 at = set * kChannels + channel(i);
      reals(params_.p)[at] = p;
      reals(params_.q)[at] = q;
      reals(params_.r)[at] = r;
    }
  }

  // With the thread's share of the slots.
  KILN_INLINE Channel read(i64 set, int channel) const {
    const device::Params& common = params_.common;
    Channel result{.weight = 1};
    if constexpr (kDerivative.affine)
      result.weight =
          widen(static_cast<const typename Layer::ChannelVector*>(common.norm_weight)[channel]);
    if constexpr (kHasNorm) {
      result.mean = reals(common.raw_mean)[set * kChannels + channel];
      result.variance = reals(params_.variance)[set * kChannels + channel];
    }
    const i64 slots = kConfig.reads_output ? params_.pixels : common.slots;
#pragma unroll 4
    for (i64 i = threadIdx.x % kPlane / kWidth; i < slots; i += kConfig.height) {
      const Pair sums = slot(set, i, channel, result.mean);
      result.sums = {result.sums[0] + sums[0], result.sums[1] + sums[1]};
    }
    return result;
  }

  KILN_INLINE Pair slot(i64 set, i64 index, int channel, double mean) const {
    const device::Params& common = params_.common;
    if constexpr (kConfig.reads_output) {
      const Extents& extents = shape_.extents;
      Point<i64> pixel = unflatten(index, extents.x[0], extents.x[1], extents.x[2]);
      pixel.outer += set;
      const i64 offset = pixel.offset(extents.x_strides) + channel * extents.x_strides.channel;
      const double g = widen(static_cast<const T*>(common.x)[offset]);
      return {g, kHasNorm ? g * (widen(static_cast<const T*>(common.raw)[offset]) - mean) : 0};
    } else {
      const GradientSums<Real> sums = static_cast<const GradientSums<Real>*>(
          common.moments)[(set * common.slots + index) * kChannels + channel];
      return {sums[0], sums[1]};
    }
  }

  const Params& params_;
  const Shape& shape_;
  int first_ = (blockIdx.x * kConfig.groups + threadIdx.x % kWidth / kLanes) * kGroup;
  Totals totals_[kOwn];
};

template <class Layer>
__global__ void __launch_bounds__(Layer::kConfig.threads())
    kernel(const __grid_constant__ Params params) {
  constexpr int kDepth = Layer::kConfig.depth, kPlane = Layer::kConfig.threads() / kDepth;
  const Shape shape = resolve<Layer>(params.common.extents);
  Merge<Layer> merge(params, shape);
  follow_previous_kernel();
#pragma unroll 1
  for (i64 first = 0; first < params.sets; first += kDepth)
    merge.add_set(first + threadIdx.x / kPlane);
  merge.write_totals();
}

}  // namespace kiln::device::gradient_sums
