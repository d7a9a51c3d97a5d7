#pragma once

#include "device/core/shape.h"

namespace kiln::device::upsampled {

constexpr int kThreads = 128;

struct Config {
  Strides to;  // of the folded filter, whose axes are (groups x c, k, taps)
  KILN_FIELDS(to);
};

// The folded filter's size.
KILN_CONSTEXPR int folded_taps(const Axis& axis) { return axis.filter + axis.upsample - 1; }

}  // namespace kiln::device::upsampled
