#pragma once

#include "device/core/activation.cuh"
#include "device/core/params.h"
#include "device/core/ptx.cuh"

// What happens to the source (x, or dy in the data gradient) on its way in, for every kernel. The
// results are rounded to the source's type. Padding is applied afterwards, and so stays zero.
namespace kiln::device {

// The prologue of one channel of one image, which must exist. A loader that takes many of its
// pixels keeps one of these in registers.
template <class Layer>
class Transform {
  using In = typename Layer::In;
  using Real = Accumulator<In>;
  static constexpr PrologueConfig kConfig = Layer::kPrologue;

 public:
  Transform() = default;
  KILN_INLINE Transform(const Params& params, int image, int channel)
      : coefficient_(static_cast<Real>(params.scalars.prologue_coefficient)) {
    constexpr i64 kChannels = i64{Layer::kShape.groups} * Layer::kShape.source_channels();
    const i64 index = (kConfig.per_image ? image * kChannels : 0) + channel;
    if constexpr (kConfig.a) a_ = static_cast<const Real*>(params.a)[index];
    if constexpr (kConfig.b) b_ = static_cast<const Real*>(params.b)[index];
  }

  KILN_INLINE Real operator()(Real x) const {
    if constexpr (kConfig.activation == Activation::kExpression) {
      return Layer::prologue_expression(x, a_, b_, coefficient_);
    } else {
      return activated<kConfig.activation, In>(kConfig.b ? a_ * x + b_ : a_ * x, coefficient_);
    }
  }

 private:
  Real a_ = 1;
  Real b_ = 0;
  Real coefficient_ = 0;
};

// For a loader that takes one value at a time. Channels count on through the groups. With no
// prologue, or with void for a Layer, the value is unchanged.
template <class Layer, class T>
KILN_INLINE T after_prologue(const Params& params, T value, int image, int channel) {
  if constexpr (kHasPrologue<Layer>)
    return narrow<T>(Transform<Layer>(params, image, channel)(widen(value)));
  return value;
}

}  // namespace kiln::device
