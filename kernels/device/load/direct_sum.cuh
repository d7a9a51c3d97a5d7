#pragma once

#include "device/core/resampling.cuh"
#include "device/load/prologue.cuh"

// One output's sum by the definition, on ordinary cores and straight from global memory. The direct
// kernel is made of these, and fast kernels use them where their own zeros have spread a NaN.
namespace kiln::device {

// Where a tap of an fprop reads, and whether that is inside the source.
template <class Layer, class Int>
KILN_INLINE bool find_source(const Shape& shape, const Point<Int>& dest, const Point<Int>& tap,
                             Point<Int>& from) {
  bool inside = true;
  from = {dest.outer};
#pragma unroll
  for (int axis = 0; axis < Layer::kShape.rank; ++axis) {
    const Axis a = shape.axes[axis];
    const Int shift = tap_reach(shape, axis, tap.at[axis]) - a.pad;
    if (shape.transposed()) {
      inside &= (dest.at[axis] - shift) % a.stride == 0;
      from.at[axis] = (dest.at[axis] - shift) / a.stride;
    } else {
      from.at[axis] = pixel_at(shape, axis, dest.at[axis] * a.stride + shift);
    }
    inside &= from.at[axis] >= 0 && from.at[axis] < static_cast<Int>(shape.source_size(axis));
  }
  return inside;
}

// Of the forward pass or the data gradient. As a repair it takes few registers, and stops at a NaN.
template <class Layer, bool kRepair = false, class Int>
KILN_INLINE auto fprop_sum(const Params& params, const Shape& shape, Int channel,
                           const Point<Int>& dest) {
  using In = typename Layer::In;
  const Int group = channel / shape.dest_channels();
  const Strides strides = shape.source_strides();
  const In* source = static_cast<const In*>(shape.transposed() ? params.y : params.x) +
                     group * shape.source_channels() * strides.channel;
  const auto* filter = static_cast<const FilterOf<In>*>(params.w) +
                       group * shape.k * shape.w_strides.outer +
                       channel % shape.dest_channels() * shape.w_dest_stride();

  constexpr i64 kTaps = Layer::kShape.taps();
  constexpr bool kUnrollsTaps = !kRepair && Layer::kShape.source_channels() == 1 && kTaps <= 49;
  Accumulator<In> sum = 0;
#pragma unroll(kUnrollsTaps ? kTaps : 1)
  for (Int t = 0; t < kTaps; ++t) {
    const Point<Int> tap = filter_tap(shape, t);
    Point<Int> from;
    if (!find_source<Layer>(shape, dest, tap, from)) continue;
    const In* values = source + from.offset(strides);
    const auto* weights = filter + tap.offset(shape.w_strides);
#pragma unroll(kRepair ? 1 : 4)
    for (int c = 0; c < shape.source_channels(); ++c) {
      sum += factor(after_prologue<Layer>(params, values[c * strides.channel], dest.outer,
                                          group * shape.source_channels() + c)) *
             factor(weights[c * shape.w_source_stride()]);
    }
    if (kRepair && sum != sum) break;
  }
  return sum;
}

// Of the filter gradient, over the pixels of dy that are added.
template <class Layer, class Int = int>
class WgradSum {
  using In = typename Layer::In;

 public:
  // `tap` is as stored, and its outer index is dy's channel. `c` counts within the group.
  KILN_INLINE WgradSum(const Params& params, const Shape& shape, const Point<Int>& tap, Int c)
      : params_(params),
        shape_(shape),
        tap_(tap),
        channel_(tap.outer / shape.k * shape.c + c),
        x_(static_cast<const In*>(params.x) + channel_ * shape.extents.x_strides.channel),
        dy_(static_cast<const In*>(params.y) + tap.outer * shape.extents.y_strides.channel) {}

  KILN_INLINE void add(const Point<Int>& pixel) {
    Point<Int> from;
    if (find_source<Layer>(shape_, pixel, tap_, from)) {
      sum_ += widen(after_prologue<Layer>(params_, x_[from.offset(shape_.extents.x_strides)],
                                          from.outer, channel_)) *
              widen(dy_[pixel.offset(shape_.extents.y_strides)]);
    }
  }

  KILN_INLINE Accumulator<In> value() const { return sum_; }
  // No further term can change it then.
  KILN_INLINE bool is_nan() const { return sum_ != sum_; }

 private:
  const Params& params_;
  const Shape& shape_;
  Point<Int> tap_;
  Int channel_;
  const In* x_;
  const In* dy_;
  Accumulator<In> sum_ = 0;
};

}  // namespace kiln::device
