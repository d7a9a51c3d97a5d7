#pragma once

#include "device/core/extent.cuh"
#include "device/core/phases.h"

namespace kiln::device {

// Where a result goes, and where its z comes from, in elements.
struct Location {
  i64 out;
  i64 z;
  bool valid;

  KILN_INLINE Location operator+(const Location& other) const {
    return {out + other.out, z + other.z, valid && other.valid};
  }
};

// Of a position of one phase of an fprop, which may fall past the destination's edge. In a flat
// destination W may run on through all the images.
template <Walks kWalks>
KILN_INLINE Location locate_in_phase(const Shape& shape, const Phases& phases, Point<int> point,
                                     bool valid) {
  if constexpr (kWalks.phases() > 1) {
    constexpr Walks walks = kWalks;
#pragma unroll
    for (int axis = 0; axis < kAxes; ++axis) {
      if (walks[axis].phases == 1) continue;
      point.at[axis] = phases[axis].start + point.at[axis] * walks[axis].phases;
      valid &= point.at[axis] < static_cast<int>(shape.dest_size(axis));
    }
  }
  return {point.offset(shape.dest_strides()), point.offset(shape.extents.z_strides), valid};
}

}  // namespace kiln::device
