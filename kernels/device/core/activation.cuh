#pragma once

#include "device/core/fusion.h"
#include "device/core/numeric.cuh"

namespace kiln::device {

// max(v, 0) that keeps a NaN.
template <class Real>
KILN_INLINE Real rectify(Real v) {
#if __CUDA_ARCH__ >= 800
  if constexpr (kSame<Real, float>) {
    asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(v));
    return v;
  }
#endif
  return v < 0 ? 0 : v;
}

// numerator / (1 + exp(-v)), for a result of type T. The special function units are within 1e-5 of
// it, which no 16-bit result can show, and take a fifth of the instructions.
template <class T>
KILN_INLINE RealOf<T> over_one_plus_exp(RealOf<T> numerator, RealOf<T> v) {
  if constexpr (sizeof(T) <= 2) {
    float power, reciprocal;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(v * -1.4426950408889634f));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(1 + power));
    return numerator * reciprocal;
  } else {
    return numerator / (1 + exp(-v));
  }
}

// Any activation but an expression, for a result that is then rounded to T.
template <Activation kKind, class T>
KILN_INLINE RealOf<T> activated(RealOf<T> v, RealOf<T> coefficient) {
  using enum Activation;
  using Real = RealOf<T>;
  static_assert(kKind != kExpression);
  if constexpr (kKind == kRelu) return rectify(v);
  if constexpr (kKind == kClippedRelu) return rectify(v) > coefficient ? coefficient : rectify(v);
  if constexpr (kKind == kLeakyRelu) return v > 0 ? v : coefficient * v;
  if constexpr (kKind == kElu) return v > 0 ? v : coefficient * expm1(v);
  if constexpr (kKind == kSigmoid) return over_one_plus_exp<T>(1, v);
  if constexpr (kKind == kTanh) return tanh(v);
  if constexpr (kKind == kGelu) return v / 2 * erfc(v * Real(-0.70710678118654752440));
  if constexpr (kKind == kSilu) return over_one_plus_exp<T>(v, v);
  return v;
}

}  // namespace kiln::device
