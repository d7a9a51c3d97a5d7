#pragma once

#include "device/core/activation.cuh"
#include "device/core/params.h"
#include "device/core/predicated.cuh"
#include "device/store/amax.cuh"
#include "device/store/location.cuh"

namespace kiln::device {

// out = act(alpha * scale[k] * sum + gamma * bias[k] + beta * z), for every kernel, in two steps:
// Terms, where the channel is known, and finish(), where z can be read. An activation that comes
// before the residual is part of the first step.
//
// An 8-bit problem's scales multiply alpha and beta, and then divide the result. The constructor
// reads them, so it must come after follow_previous_kernel().
template <class Layer>
class Epilogue {
 public:
  using Out = typename Layer::Out;
  using Real = RealOf<Out>;
  static constexpr EpilogueConfig kConfig = Layer::kEpilogue;

  // What depends on the channel alone.
  struct Terms {
    Real gain;
    Real offset;
    Real coefficient;

    KILN_INLINE Real operator()(Real sum) const {
      if constexpr (kConfig.raw) return sum;
      const Real value = kConfig.bias ? gain * sum + offset : gain * sum;
      return kConfig.residual_after_activation ? activation(value, coefficient) : value;
    }
  };

  // Where a vector's z lies. One that isn't valid reads as zeros.
  struct Z {
    bool valid;
    const Out* from;
  };

  KILN_INLINE explicit Epilogue(const Params& params) : params_(params) {
    if constexpr (kConfig.residual_scale) residual_scale_ = scale(params.residual_scale);
    if constexpr (kConfig.divides) {
      const auto host = static_cast<float>(params.scalars.output_scale);
      inverse_scale_ = 1 / (kConfig.output_scale ? host * scale(params.output_scale) : host);
      // A tensor of zeros has an amax of 0, and its zeros must survive the scale that comes of it.
      constexpr float kLargest = 0x1p127F;
      if (fabsf(inverse_scale_) > kLargest) inverse_scale_ = copysignf(kLargest, inverse_scale_);
    }
  }

  KILN_INLINE Terms terms(i64 channel) const {
    using Element = typename Layer::ChannelVector;
    Terms terms{static_cast<Real>(params_.scalars.alpha), 0, coefficient()};
    if constexpr (kConfig.source_scale) terms.gain *= scale(params_.source_scale);
    if constexpr (kConfig.filter_scale != FilterScale::kNone) {
      terms.gain *=
          scale(params_.filter_scale, kConfig.filter_scale == FilterScale::kChannel ? channel : 0);
    }
    if constexpr (kConfig.scale) {
      terms.gain *= widen(static_cast<const Element*>(params_.scale)[channel]);
    }
    if constexpr (kConfig.bias) {
      terms.offset = static_cast<Real>(params_.scalars.gamma) *
                     widen(static_cast<const Element*>(params_.bias)[channel]);
    }
    return terms;
  }

  KILN_INLINE bool reads_z() const {
    return !kConfig.raw && static_cast<Real>(params_.scalars.beta) != 0;
  }
  KILN_INLINE const Out* z() const { return static_cast<const Out*>(params_.z); }
  KILN_INLINE Out* out() const { return static_cast<Out*>(params_.out); }

  // The halves of finish(), for a store that orders its own loads and address arithmetic.
  KILN_INLINE Real add_z(Real value, Real z) const { return value + beta() * z; }

  template <int kVector, int kCount, class ZOf>
  KILN_INLINE void add_z(Vector<Real, kVector> (&values)[kCount], ZOf z_of) const {
    const Real beta = this->beta();
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Z z = z_of(i);
      const auto old = load_if<Out, kVector>(z.valid, z.from);
#pragma unroll
      for (int j = 0; j < kVector; ++j) values[i][j] += beta * widen(old[j]);
    }
  }

  KILN_INLINE Real activate(Real v) const {
    return kConfig.residual_after_activation ? v : activation(v, coefficient());
  }

  // These two take activated values. amax wants the largest magnitude of those that are stored.
  KILN_INLINE void raise_amax(u32 to) const { amax_.raise(params_.amax, to); }
  KILN_INLINE Real divide(Real v) const {
    if constexpr (kConfig.divides) return v * inverse_scale_;
    return v;
  }

  // The rest of the formula, for vectors that Terms has been applied to. z_of(i) gives a vector's
  // Z, and write(i, vector) rounds and stores it. z may be the
  // output itself, so only reading all of it before the first write lets its loads overlap.
  template <int kVector, int kCount, class ZOf, class Write>
  KILN_INLINE void finish(Vector<Real, kVector> (&values)[kCount], ZOf z_of, Write write) const {
    if (reads_z()) add_z(values, z_of);
    [[maybe_unused]] u32 largest = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
#pragma unroll
      for (int j = 0; j < kVector; ++j) {
        const Real value = activate(values[i][j]);
        if constexpr (kConfig.amax) largest = larger(largest, z_of(i).valid ? magnitude(value) : 0);
        values[i][j] = divide(value);
      }
      write(i, values[i]);
    }
    if constexpr (kConfig.amax) raise_amax(largest);
  }

  // The same for one vector of channels, which goes straight to a location that exists.
  template <int kVector>
  KILN_INLINE void finish(const Vector<Real, kVector>& vector, const Location& location) const {
    Vector<Real, kVector> values[] = {vector};
    finish(
        values, [&](int) { return Z{true, z() + location.z}; },
        [&](int, const Vector<Real, kVector>& results) {
          store_narrowed(out() + location.out, results);
        });
  }

  // The same if the location is valid, with no branch between one such call and the next.
  template <int kVector>
  KILN_INLINE void finish_if(const Vector<Real, kVector>& vector, const Location& location) const {
    Vector<Real, kVector> values[] = {vector};
    finish(
        values, [&](int) { return Z{location.valid, z() + location.z}; },
        [&](int, const Vector<Real, kVector>& results) {
          store_if(location.valid, out() + location.out, narrowed<Out>(results));
        });
  }

  KILN_INLINE void store(Real sum, i64 channel, const Location& location) const {
    finish(Vector<Real, 1>{terms(channel)(sum)}, location);
  }

 private:
  static KILN_INLINE float scale(const void* scales, i64 index = 0) {
    return static_cast<const float*>(scales)[index];
  }
  KILN_INLINE Real beta() const {
    const auto host = static_cast<Real>(params_.scalars.beta);
    if constexpr (kConfig.residual_scale) return host * residual_scale_;
    return host;
  }
  KILN_INLINE Real coefficient() const { return static_cast<Real>(params_.scalars.coefficient); }

  static KILN_INLINE Real activation(Real v, Real coefficient) {
    if constexpr (!kConfig.propagate_nan) v = v == v ? v : 0;
    if constexpr (kConfig.activation == Activation::kExpression) {
      return Layer::expression(v, coefficient);
    } else {
      return activated<kConfig.activation, Out>(v, coefficient);
    }
  }

  const Params& params_;
  float residual_scale_ = 1;
  float inverse_scale_ = 1;
  mutable Amax amax_;
};

}  // namespace kiln::device
