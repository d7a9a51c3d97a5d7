#pragma once

#include "conv/rewrite/norm_pass/config.h"
#include "device/core/extent.cuh"
#include "device/core/predicated.cuh"
#include "device/core/ptx.cuh"
#include "device/store/block_reduce.cuh"
#include "device/store/channel_norm.cuh"

// The channel norm of x, to `normalized`, which has the same strides and may be x itself.
namespace kiln::device::norm_pass {

template <class Layer>
class Pixels {
  using T = typename Layer::In;
  using Real = Accumulator<T>;
  using Formula = ChannelNorm<Layer>;
  static constexpr int kVector = Layer::kConfig.vector, kLanes = Layer::kConfig.lanes;
  static constexpr int kVectors = ceil_div(+Formula::kChannels, kVector* kLanes);
  static constexpr bool kHolds = kVectors <= kMostHeld;
  using Elements = Vector<T, kVector>;

 public:
  KILN_INLINE Pixels(const Params& params, i64 channel_stride)
      : params_(params), channel_stride_(channel_stride) {
    if constexpr (kHolds) {
      for_each_vector(true, [&](int i) {
#pragma unroll
        for (int e = 0; e < kVector; ++e) terms_[i][e] = Formula::terms(params, channel(i) + e);
      });
    }
  }

  // Whole warps call this.
  KILN_INLINE void normalize(i64 offset, bool exists) const {
    const auto load = [&](int i) {
      return *reinterpret_cast<const Elements*>(static_cast<const T*>(params_.x) + offset +
                                                channel(i) * channel_stride_);
    };
    Elements held[kHolds ? kVectors : 1] = {};
    if constexpr (kHolds) for_each_vector(exists, [&](int i) { held[i] = load(i); });
    const auto sum_of = [&](auto term) {
      Real sum = 0;
      for_each_vector(exists, [&](int i) {
        const Elements elements = kHolds ? held[i] : load(i);
#pragma unroll
        for (int e = 0; e < kVector; ++e) sum += term(widen(elements[e]));
      });
      return sum_over_lanes<kLanes>(sum);
    };
    Real mean = 0;
    if constexpr (Formula::kCentres) mean = sum_of([](Real v) { return v; }) / Formula::kChannels;
    const Real factor =
        Formula::factor(params_, sum_of([&](Real v) { return (v - mean) * (v - mean); }));
    for_each_vector(exists, [&](int i) {
      const Elements elements = kHolds ? held[i] : load(i);
      Vector<Real, kVector> results;
#pragma unroll
      for (int e = 0; e < kVector; ++e) {
        results[e] =
            Formula::finish(params_, widen(elements[e]) - mean, factor,
                            kHolds ? terms_[i][e] : Formula::terms(params_, channel(i) + e));
      }
      store_narrowed(static_cast<T*>(params_.normalized) + offset + channel(i) * channel_stride_,
                     results);
    });
  }

 private:
  static KILN_INLINE int channel(int i) { return (i * kLanes + threadIdx.x % kLanes) * kVector; }

  template <class Use>
  static KILN_INLINE void for_each_vector(bool exists, Use use) {
#pragma unroll(kMostHeld)
    for (int i = 0; i < kVectors; ++i) {
      if (exists && channel(i) < Formula::kChannels) use(i);
    }
  }

  const Params& params_;
  i64 channel_stride_;
  typename Formula::Terms terms_[kHolds ? kVectors : 1][kVector];
};

template <class Layer>
__global__ void __launch_bounds__(kThreads) kernel(const __grid_constant__ Params params) {
  using Int = Choose<Layer::kConfig.wide, i64, int>;
  constexpr int kAtOnce = kThreads / Layer::kConfig.lanes;
  const Shape shape = resolve<Layer>(params.extents);
  const Strides strides = shape.extents.y_strides;
  const auto count = static_cast<Int>(shape.y_pixels());
  follow_previous_kernel();
  const Pixels<Layer> pixels(params, strides.channel);
#pragma unroll 1
  for (Int first = Int(blockIdx.x) * kAtOnce; first < count; first += Int(gridDim.x) * kAtOnce) {
    const Int pixel = first + static_cast<int>(threadIdx.x / Layer::kConfig.lanes);
    pixels.normalize(
        Layer::kConfig.flat ? pixel * strides.spatial[0] : y_pixel(shape, pixel).offset(strides),
        pixel < count);
  }
}

}  // namespace kiln::device::norm_pass
