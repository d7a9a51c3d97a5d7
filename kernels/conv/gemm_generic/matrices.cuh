#pragma once

#include "conv/gemm_generic/config.h"
#include "device/core/extent.cuh"
#include "device/core/params.h"
#include "device/core/ptx.cuh"
#include "device/store/epilogue.cuh"

// Each pass as a product of two matrices that are never formed. An element's place is the sum of a
// term for its row or column and a term for its depth, so each is worked out only once.
namespace kiln::device::tiled {

template <class Offset>
struct alignas(16) Term {
  // Fails every bounds check, also when added to another.
  static constexpr int kOutside = -(1 << 30);

  Offset offset;
  int at[kAxes];

  static KILN_INLINE Term plain(Offset offset, bool valid) {
    return {offset, {valid ? 0 : kOutside, 0, 0}};
  }
  static KILN_INLINE Term spatial(const Point<int>& point, const Strides& strides, int channel,
                                  bool valid) {
    return {point.offset<Offset>(strides) + channel * static_cast<Offset>(strides.channel),
            {valid ? point.at[0] : kOutside, point.at[1], point.at[2]}};
  }
};

template <class Layer>
using TermOf = Term<Choose<Layer::kConfig.wide, i64, int>>;

// The forward pass or the data gradient of one group and phase.
template <class Layer>
class FpropMatrices {
  using In = typename Layer::In;
  using Term = TermOf<Layer>;
  using Offset = decltype(Term::offset);
  static constexpr Walks kWalks{Layer::kShape};

 public:
  static constexpr bool kSourceIsA = true;

  KILN_INLINE FpropMatrices(const Params& params, const Shape& shape, int group, int phase)
      : params_(params), shape_(shape), phases_(shape, walks(), phase), group_(group) {}

  KILN_INLINE const In* a() const {
    return static_cast<const In*>(shape_.transposed() ? params_.y : params_.x) +
           group_ * shape_.source_channels() * shape_.source_strides().channel;
  }
  KILN_INLINE const In* b() const {
    return static_cast<const In*>(params_.w) + group_ * shape_.k * shape_.w_strides.outer;
  }
  KILN_INLINE Range steps() const {
    return {0, ceil_div(phases_.taps() * shape_.source_channels(), +Layer::kConfig.depth)};
  }

  KILN_INLINE Term row(int pixel) const {
    Point<int> point = position(pixel);
#pragma unroll
    for (int axis = 0; axis < kAxes; ++axis) {
      point.at[axis] = walks()[axis].lower + point.at[axis] * walks()[axis].stride;
    }
    return Term::spatial(point, shape_.source_strides(), 0, pixel < positions_of(shape_));
  }
  KILN_INLINE Term column(int channel) const {
    return Term::plain(channel * static_cast<Offset>(shape_.w_dest_stride()),
                       channel < shape_.dest_channels());
  }
  KILN_INLINE Term a_depth(u32 index) const {
    const Point<int> tap = tap_at(index);
    Point<int> reach{};
#pragma unroll
    for (int axis = 0; axis < kAxes; ++axis) {
      reach.at[axis] = phases_[axis].offset + tap.at[axis] * walks()[axis].offset_step;
    }
    return Term::spatial(reach, shape_.source_strides(), index % shape_.source_channels(),
                         tap.outer == 0);
  }
  KILN_INLINE Term b_depth(u32 index) const {
    const Point<int> tap = tap_at(index);
    Point<int> stored{};
#pragma unroll
    for (int axis = 0; axis < kAxes; ++axis) {
      stored.at[axis] = phases_[axis].first + tap.at[axis] * walks()[axis].tap_step;
    }
    const int channel = index % shape_.source_channels();
    return Term::plain(stored.offset<Offset>(shape_.w_strides) +
                           channel * static_cast<Offset>(shape_.w_source_stride()),
                       tap.outer == 0);
  }

  KILN_INLINE Location dest_row(int pixel) const {
    const bool valid = pixel < positions_of(shape_);
    const Point<int> point =
        Layer::kConfig.flat_dest ? Point<int>{0, {pixel, 0, 0}} : position(pixel);
    return locate_in_phase<kWalks>(shape_, phases_, point, valid);
  }
  KILN_INLINE Location dest_column(int column) const {
    return {channel(column) * shape_.dest_strides().channel,
            channel(column) * shape_.extents.z_strides.channel, column < shape_.dest_channels()};
  }
  // Always one that has a bias and a scale.
  KILN_INLINE int channel(int column) const {
    return group_ * shape_.dest_channels() + smaller(column, shape_.dest_channels() - 1);
  }

 private:
  static KILN_INLINE Walks walks() {
    constexpr Walks kCopy = kWalks;
    return kCopy;
  }
  KILN_INLINE Point<int> position(int pixel) const {
    return unflatten(pixel, positions_on(shape_, 0), positions_on(shape_, 1),
                     positions_on(shape_, 2));
  }
  KILN_INLINE Point<int> tap_at(u32 index) const {
    return unflatten<int>(index / shape_.source_channels(), phases_[0].taps, phases_[1].taps,
                          phases_[2].taps);
  }

  const Params& params_;
  const Shape& shape_;
  Phases phases_;
  int group_;
};

// The filter gradient of one group, over one slice of the pixels.
template <class Layer>
class WgradMatrices {
  using In = typename Layer::In;
  using Term = TermOf<Layer>;
  using Offset = decltype(Term::offset);

 public:
  static constexpr bool kSourceIsA = false;

  KILN_INLINE WgradMatrices(const Params& params, const Shape& shape, int group, int slice)
      : params_(params), shape_(shape), group_(group), slice_(slice) {}

  KILN_INLINE const In* a() const {
    return static_cast<const In*>(params_.y) + group_ * shape_.k * shape_.extents.y_strides.channel;
  }
  KILN_INLINE const In* b() const {
    return static_cast<const In*>(params_.x) + group_ * shape_.c * shape_.extents.x_strides.channel;
  }
  KILN_INLINE Range steps() const {
    return Range{0, ceil_div<int>(shape_.y_pixels(), +Layer::kConfig.depth)}.part(slice_,
                                                                                  params_.slices);
  }

  KILN_INLINE Term row(int k) const {
    return Term::plain(k * static_cast<Offset>(shape_.extents.y_strides.channel), k < shape_.k);
  }
  KILN_INLINE Term column(u32 index) const {
    const Point<int> tap = filter_tap<int>(shape_, index / shape_.c);
    Point<int> reach{};
#pragma unroll
    for (int axis = 0; axis < kAxes; ++axis) reach.at[axis] = tap_reach(shape_, axis, tap.at[axis]);
    return Term::spatial(reach, shape_.extents.x_strides, index % shape_.c, tap.outer == 0);
  }
  KILN_INLINE Term a_depth(int pixel) const {
    const Point<int> point = y_pixel(shape_, pixel);
    return Term::plain(point.offset<Offset>(shape_.extents.y_strides), pixel < shape_.y_pixels());
  }
  KILN_INLINE Term b_depth(int pixel) const {
    Point<int> point = y_pixel(shape_, pixel);
#pragma unroll
    for (int axis = 0; axis < kAxes; ++axis) {
      point.at[axis] = point.at[axis] * shape_.axes[axis].stride - shape_.axes[axis].pad;
    }
    return Term::spatial(point, shape_.extents.x_strides, 0, pixel < shape_.y_pixels());
  }

  KILN_INLINE Location dest_row(int k) const {
    const i64 offset =
        (group_ * shape_.k + k) * shape_.w_strides.outer + slice_ * params_.slice_stride;
    return {offset, offset, k < shape_.k};
  }
  KILN_INLINE Location dest_column(u32 index) const {
    const Point<int> tap = filter_tap<int>(shape_, index / shape_.c);
    const i64 offset = tap.offset(shape_.w_strides) + index % shape_.c * shape_.w_strides.channel;
    return {offset, offset, tap.outer == 0};
  }
  KILN_INLINE int channel(int) const { return 0; }

 private:
  const Params& params_;
  const Shape& shape_;
  int group_;
  int slice_;
};

}  // namespace kiln::device::tiled
