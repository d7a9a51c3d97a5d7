#pragma once

#include "device/params.h"

namespace kiln::device::direct {

struct Config {
  int width = 256;               // outputs of each block
  int height = 1;                // threads that share one output of the filter gradient
  bool channels_fastest = true;  // which way neighbouring threads' outputs lie
  bool wide = false;             // indices need 64 bits
};

KILN_CONSTEXPR i64 count_outputs(const Shape& shape) {
  if (shape.pass == Pass::kBackwardFilter)
    return i64{shape.groups} * shape.k * shape.c * shape.taps();
  return shape.extents.batch * shape.groups * shape.dest_channels() * shape.dest_size(0) *
         shape.dest_size(1) * shape.dest_size(2);
}

}  // namespace kiln::device::direct
