#pragma once

#include "conv/plan/find/config.h"
#include "device/store/epilogue.cuh"

// What find() needs besides the candidates: random inputs, and a check of an output.
namespace kiln::device::tuning {

KILN_INLINE i64 first_element() { return blockIdx.x * i64{blockDim.x} + threadIdx.x; }
KILN_INLINE i64 grid_threads() { return i64{gridDim.x} * blockDim.x; }

// Uniform within `amplitude` of `centre`.
template <class T>
__global__ void fill(T* to, i64 count, float centre, float amplitude) {
  for (i64 i = first_element(); i < count; i += grid_threads()) {
    u64 bits = (reinterpret_cast<u64>(to) + i) * 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 29) * 0xbf58476d1ce4e5b9;
    const float value = centre + static_cast<int>(bits >> 32) * 0x1p-31F * amplitude;
    // No output is e5m2, so nothing rounds to it. It is the high byte of an f16.
    if constexpr (kSame<T, E5M2>) {
      to[i].bits = narrow<Half>(value).bits >> 8;
    } else {
      to[i] = narrow<T>(value);
    }
  }
}

// Here and below, `sums` is the output before its activation. The gaps of a strided one are NaN.
template <class T>
__global__ void measure(const T* sums, i64 count, Tally* tally) {
  double squares = 0, finite = 0;
  for (i64 i = first_element(); i < count; i += grid_threads()) {
    const double sum = widen(sums[i]);
    if (!isfinite(sum)) continue;
    squares += sum * sum;
    finite += 1;
  }
  for (int lanes = 16; lanes > 0; lanes /= 2) {
    squares += __shfl_xor_sync(~0U, squares, lanes);
    finite += __shfl_xor_sync(~0U, finite, lanes);
  }
  if (threadIdx.x % 32 == 0) {
    atomicAdd(&tally->squares, squares);
    atomicAdd(&tally->finite, finite);
  }
}

// What rounding may add to the difference of two values near `value`, beyond the tolerance.
template <class Out, class Real>
KILN_INLINE Real step_at(Real value) {
  if constexpr (kSame<Out, Int8>) return 1;
  if constexpr (kSame<Out, E4M3>) return fabs(value) / 8 + 0x1p-9F;
  return 0;
}

// A sum may be off by `tolerance` times itself and the norm of its terms, and an output by what the
// activation makes of that. So tanh hides no error near zero, and one huge output excuses no other.
template <class Layer, class Out = typename Layer::Out>
__global__ void compare(const Out* sums, const Out* actual, i64 count, double coefficient,
                        double tolerance, Tally* tally) {
  using Real = Choose<kSame<Out, int>, double, RealOf<Out>>;
  constexpr Real kSmallestNormal = kSame<Out, Half> ? 0x1p-14 : 0x1p-126;
  const Params params{.scalars = {.coefficient = coefficient}};
  const Epilogue<Layer> epilogue(params);
  // The inputs are scaled for a norm of 1, but the first activation of a pair may raise it.
  const Real norm = sqrt(fmax(1.0, tally->squares / tally->finite));
  for (i64 i = first_element(); i < count; i += grid_threads()) {
    const Real sum = widen(sums[i]), doubt = tolerance * (norm + fabs(sum));
    const Real want = epilogue.activate(sum), got = widen(actual[i]);
    const Real below = fabs(epilogue.activate(sum - doubt) - want);
    const Real above = fabs(epilogue.activate(sum + doubt) - want);
    // Nothing can be said at the edge of an expression's domain, or of the output's range.
    const Real reach = widen(narrow<Out>(fabs(want) + below + above));
    if (!isfinite(sum) || !isfinite(reach)) continue;
    const Real rounding = tolerance * (fabs(want) + kSmallestNormal) + step_at<Out>(want);
    if (fabs(got - want) <= larger(below, above) + rounding) continue;
    if (atomicAdd(&tally->wrong, u64{1}) != 0) continue;
    tally->offset = i;
    tally->expected = want;
    tally->actual = got;
  }
}

}  // namespace kiln::device::tuning
