#pragma once

#include "conv/rewrite/packed/config.h"
#include "device/load/direct_sum.cuh"
#include "device/store/epilogue.cuh"

// The reverse of pack.cuh. An output is the sum of every element that packing would have copied
// from it, which is an overlap-add where windows overlap. It then goes through the epilogue.
namespace kiln::device::unpack {

using namespace packed;

template <class Layer>
class Unpacker {
  using Real = Accumulator<typename Layer::In>;
  using Sums = Vector<Real, kOwn>;
  static constexpr Config kConfig = Layer::kConfig;
  static constexpr Packing kPacking = kConfig.sums;
  static constexpr int kChannels = kPacking.channels;

 public:
  KILN_INLINE Unpacker(const unpack::Params& params, const Point<int>& point, int channel)
      : params_(params), point_(point), channel_(channel) {}

  KILN_INLINE Sums gather() const {
    constexpr int kW = kPacking.cuts[0].overlap(), kH = kPacking.cuts[1].overlap(),
                  kD = kPacking.cuts[2].overlap();
    constexpr i64 kOuterStride = kPacking.stride(kOuter), kStride = kPacking.stride(kChannel);
    constexpr bool kLoadsVectors = kStride == 1 &&
                                   (kChannels % kOwn == 0 || kChannels == kPacking.columns()) &&
                                   kPacking.pitch % kOwn == 0;
    const Real* first =
        static_cast<const Real*>(params_.sums) + point_.outer * kOuterStride + channel_ * kStride;
    Sums sums{};
#pragma unroll 8
    for (int i = 0; i < kW * kH * kD; ++i) {
      const Point<int> which = unflatten(i, kW, kH, kD);
      bool exists = true;
      const Real* from = first + locate<0>(which.at[0], exists) + locate<1>(which.at[1], exists) +
                         locate<2>(which.at[2], exists);
      Sums terms{};
      if constexpr (kLoadsVectors) {
        if (exists) terms = *reinterpret_cast<const Sums*>(from);
      } else {
#pragma unroll
        for (int j = 0; j < kOwn; ++j) terms[j] = exists && has(j) ? from[j * kStride] : 0;
      }
#pragma unroll
      for (int j = 0; j < kOwn; ++j) sums[j] += terms[j];
    }
    return sums;
  }

  KILN_INLINE void finish(Sums sums) const {
    constexpr Shape shape = Layer::kShape;
    if constexpr (kConfig.is_split) {
#pragma unroll
      for (int j = 0; j < kOwn; ++j) sums[j] *= 1 / (kSplitScale * kSplitScale);
    }
    if constexpr (kConfig.repairs) repair(sums);

    const Epilogue<Layer> epilogue(params_.common);
    const auto location_of = [&](int channel) {
      const Strides out = shape.dest_strides(), z = shape.extents.z_strides;
      return Location{point_.offset(out) + channel * out.channel,
                      point_.offset(z) + channel * z.channel, true};
    };
    using Value = typename Epilogue<Layer>::Real;
    Vector<Value, kOwn> values{};
#pragma unroll
    for (int j = 0; j < kOwn; ++j) {
      if (has(j)) values[j] = epilogue.terms(channel_ + j)(sums[j]);
    }
    if constexpr (kConfig.stores_vectors) {
      epilogue.finish(values, location_of(channel_));
    } else {
#pragma unroll
      for (int j = 0; j < kOwn; ++j) {
        if (has(j)) epilogue.finish(Vector<Value, 1>{values[j]}, location_of(channel_ + j));
      }
    }
  }

 private:
  KILN_INLINE bool has(int own) const {
    return own < kChannels && (kChannels % kOwn == 0 || channel_ + own < kChannels);
  }

  // Where along one axis the sums have the output's term `which`.
  template <int kAxis>
  KILN_INLINE i64 locate(int which, bool& exists) const {
    constexpr Cut kCut = kPacking.cuts[kAxis];
    constexpr int kLast = kPacking.sizes[kAxis] - 1;
    constexpr i64 kWindowStride = kPacking.stride(kWindow + kAxis);
    constexpr i64 kTapStride = kPacking.stride(kTap + kAxis);
    const u32 place = (kPacking.flip ? kLast - point_.at[kAxis] : point_.at[kAxis]) + kCut.pad;
    const u32 tap = kCut.dilation == 1 ? place % kCut.step + which * kCut.step : which;
    const u32 start = place - tap * kCut.dilation, window = start / kCut.step;
    exists &= tap < kCut.taps && start <= place && start % kCut.step == 0 && window < kCut.windows;
    return window * kWindowStride + tap * kTapStride;
  }

  // An infinity may have become a NaN, and scaled sums may have overflowed.
  KILN_INLINE void repair(Sums& sums) const {
    u32 spoiled = 0;
#pragma unroll
    for (int j = 0; j < kOwn; ++j) spoiled |= has(j) && !isfinite(sums[j]) ? 1 << j : 0;
    for (; spoiled != 0; spoiled &= spoiled - 1) {
      const int own = __ffs(spoiled) - 1;
      const Real sum = direct_sum(channel_ + own);
#pragma unroll
      for (int j = 0; j < kOwn; ++j) sums[j] = j == own ? sum : sums[j];
    }
  }

  KILN_INLINE Real direct_sum(int channel) const {
    const Shape shape = resolve<Layer>(params_.common.extents);
    if constexpr (Layer::kShape.pass == Pass::kBackwardFilter) {
      WgradSum<Layer> sum(params_.common, shape, point_, channel);
#pragma unroll 1
      for (int pixel = 0; pixel < shape.y_pixels() && !sum.is_nan(); ++pixel)
        sum.add(y_pixel(shape, pixel));
      return sum.value();
    } else {
      return fprop_sum<Layer, true>(params_.common, shape, channel, point_);
    }
  }

  const unpack::Params& params_;
  const Point<int> point_;
  const int channel_;
};

template <class Layer>
__global__ void __launch_bounds__(kThreads) kernel(const __grid_constant__ unpack::Params params) {
  constexpr Packing kPacking = Layer::kConfig.sums;
  constexpr Grid kGrid = grid_of(kPacking);
  const u32 row = kGrid.row(blockIdx.x, threadIdx.x),
            column = kGrid.column(blockIdx.x, threadIdx.x);
  follow_previous_kernel();
  if (row >= kGrid.rows || column >= kGrid.across) return;
  const Unpacker<Layer> unpacker(
      params, unflatten<int>(row, kPacking.sizes[0], kPacking.sizes[1], kPacking.sizes[2]),
      column * kOwn);
  unpacker.finish(unpacker.gather());
}

}  // namespace kiln::device::unpack
