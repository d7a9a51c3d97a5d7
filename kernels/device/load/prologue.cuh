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

// Where in the source a value comes from. Channels count on through the groups. Padding is whatever
// a loader fills with zeros, and its image and channel needn't exist.
struct Origin {
  int image;
  int channel;
  bool is_padding;
};

// Prologue<void> is the identity, for the tensors that aren't the source.
template <class Layer>
class Prologue {
 public:
  static constexpr bool kIsIdentity = !kHasPrologue<Layer>;

  Prologue() = default;
  KILN_INLINE explicit Prologue(const Params& params) : params_(&params) {}

  // Of a value that the loader has already made zero if it is padding.
  template <class T>
  KILN_INLINE T operator()(T value, const Origin& origin) const {
    if constexpr (!kIsIdentity) {
      if (!origin.is_padding)
        return narrow<T>(Transform<Layer>(*params_, origin.image, origin.channel)(widen(value)));
    }
    return value;
  }

  // The same in place, as after the wait for an asynchronous copy. The elements are neighbouring
  // channels of a pixel, or else pixels of a channel, and `origin` is that of the first.
  template <bool kAlongChannels, class T, int kCount>
  KILN_INLINE void transform(Vector<T, kCount>& vector, const Origin& origin) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      vector[i] = (*this)(
          vector[i], {origin.image, origin.channel + (kAlongChannels ? i : 0), origin.is_padding});
    }
  }

  // copy_async() of such a vector. It passes through registers if there is a transform.
  template <int kCount, bool kAlongChannels, class T>
  KILN_INLINE void copy(T* to, const T* from, const Origin& origin) const {
    if constexpr (kIsIdentity) {
      copy_async<kCount * sizeof(T)>(to, from, !origin.is_padding);
    } else {
      Vector<T, kCount> vector{};
      if (!origin.is_padding) vector = *reinterpret_cast<const Vector<T, kCount>*>(from);
      transform<kAlongChannels>(vector, origin);
      *reinterpret_cast<Vector<T, kCount>*>(to) = vector;
    }
  }

 private:
  const Params* params_ = nullptr;
};

}  // namespace kiln::device
