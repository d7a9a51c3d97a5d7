#pragma once

#include "device/core/shape.h"

namespace kiln::device {

// How much of the upsampled and padded x the windows reach.
KILN_CONSTEXPR i64 reached(const Shape& shape, int axis) {
  const Axis& a = shape.axes[axis];
  return (shape.extents.y[axis] - 1) * a.stride + i64{a.filter - 1} * a.dilation + 1;
}

}  // namespace kiln::device
