#pragma once

#include "device/core/numeric.cuh"

// The statistics of some values, in forms that a large mean doesn't spoil.
namespace kiln::device {

// What kernels leave in the workspace. With no values, all of it is zero.
template <class Real>
struct alignas(16) Moments {
  Real count = 0;
  Real mean = 0;
  Real deviations = 0;  // the sum of their squares
};

// Chan's formula.
template <class Real>
KILN_INLINE Moments<Real> merged(const Moments<Real>& a, const Moments<Real>& b) {
  const Real count = a.count + b.count, step = b.mean - a.mean;
  const Real share = b.count == 0 ? 0 : b.count / count;
  return {count, a.mean + step * share,
          a.deviations + b.deviations + step * (step * share * a.count)};
}

// Sums of distances from a pivot, at three instructions for each value. They are accurate if the
// pivot is one of the values, and the values number no more than a few thousand.
template <class Real>
struct PivotedSums {
  Real pivot = 0;
  Real sum = 0;
  Real squares = 0;

  KILN_INLINE void add(Real value) {
    const Real distance = value - pivot;
    sum += distance;
    squares += distance * distance;
  }

  KILN_INLINE Moments<Real> moments(Real count) const {
    if (count == 0) return {};
    const Real shift = sum / count, deviations = squares - sum * shift;
    return {count, pivot + shift, deviations < 0 ? 0 : deviations};
  }
};

}  // namespace kiln::device
