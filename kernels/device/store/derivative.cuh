#pragma once

#include "device/core/activation.cuh"
#include "device/core/params.h"

namespace kiln::device {

// What a norm's backward needs of one channel: the sums of g, and of g * (raw - mean).
template <class Real>
using GradientSums = Vector<Real, 2>;

// The normal distribution plus v times its density, for a result of type T. For 16 bits, both come
// from one exponential, by formula 26.2.17 of Abramowitz and Stegun, which is within 1e-7. The
// slopes at v and -v add up to 1.
template <class T>
KILN_INLINE Accumulator<T> gelu_slope(Accumulator<T> v) {
  using Real = Accumulator<T>;
  if constexpr (sizeof(T) <= 2) {
    constexpr float kLog2Peak = -1.3257480647361595f;
    float density, t;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(density) : "f"(v * v * -0.72134752f + kLog2Peak));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(t) : "f"(1 + 0.2316419f * fabsf(v)));
    const float high = 1.781477937f + t * (-1.821255978f + t * 1.330274429f);
    const float below = density * (t * (0.31938153f + t * (-0.356563782f + t * high)) - fabsf(v));
    return v < 0 ? below : 1 - below;
  } else {
    constexpr Real kPeak = 0.39894228040143267794;
    return erfc(v * Real(-0.70710678118654752440)) / 2 + v * kPeak * exp(v * v / -2);
  }
}

// g times the derivative at `v`, which is the activation's argument or else its result. Where the
// activation is flat, even an infinite g gives zero, as in PyTorch.
template <Activation kKind, bool kFromResult, class T>
KILN_INLINE Accumulator<T> times_derivative(Accumulator<T> g, Accumulator<T> v,
                                            Accumulator<T> coefficient) {
  using enum Activation;
  using Real = Accumulator<T>;
  if constexpr (kKind == kRelu) return v <= 0 ? 0 : g;
  if constexpr (kKind == kClippedRelu)
    return v <= 0 || v >= (kFromResult ? widen(narrow<T>(coefficient)) : coefficient) ? 0 : g;
  if constexpr (kKind == kLeakyRelu) return v > 0 ? g : coefficient * g;
  if constexpr (kKind == kElu)
    return v <= 0 ? g * (kFromResult ? v + coefficient : coefficient * exp(v)) : g;
  if constexpr (kKind == kSigmoid || kKind == kTanh) {
    const Real y = kFromResult ? v : activated<kKind, T>(v, 0);
    return g * ((kKind == kTanh ? 1 + y : y) * (1 - y));
  }
  if constexpr (kKind == kGelu) return g * gelu_slope<T>(v);
  if constexpr (kKind == kSilu) {
    const Real sigmoid = activated<kSigmoid, T>(v, 0);
    return g * (sigmoid * (1 + v * (1 - sigmoid)));
  }
  return g;
}

// The Layer's derivative in one channel of one image, and the sums of what it has given.
template <class Layer>
class ChannelDerivative {
  using T = typename Layer::Out;
  using Real = Accumulator<T>;
  static constexpr DerivativeConfig kConfig = Layer::kDerivative;
  static constexpr bool kMultiplies = kConfig.multiplies(), kHasNorm = kConfig.has_norm();

 public:
  ChannelDerivative() = default;
  KILN_INLINE ChannelDerivative(const Params& params, int image, int channel)
      : coefficient_(params.scalars.derivative_coefficient) {
    constexpr i64 kChannels = Layer::kShape.dest_channels();
    const i64 at = (kConfig.per_image ? image * kChannels : 0) + channel;
    if constexpr (kConfig.a_and_b) {
      a_ = static_cast<const Real*>(params.raw_a)[at];
      b_ = static_cast<const Real*>(params.raw_b)[at];
    }
    if constexpr (kHasNorm) mean_ = static_cast<const Real*>(params.raw_mean)[at];
  }

  // The result is a value of T.
  KILN_INLINE Real operator()(Real g, Real raw, Real result) {
    if constexpr (kMultiplies) {
      const Real v = kConfig.from_result ? result : kConfig.a_and_b ? fma(a_, raw, b_) : raw;
      g = times_derivative<kConfig.activation, kConfig.from_result, T>(g, v, coefficient_);
      if constexpr (kConfig.activation > Activation::kClippedRelu) g = rounded<T>(g);
    }
    sums_[0] += g;
    if constexpr (kHasNorm) sums_[1] += g * (raw - mean_);
    return g;
  }

  KILN_INLINE const GradientSums<Real>& sums() const { return sums_; }

 private:
  Real coefficient_ = 0, a_ = 1, b_ = 0, mean_ = 0;
  GradientSums<Real> sums_{};
};

}  // namespace kiln::device
