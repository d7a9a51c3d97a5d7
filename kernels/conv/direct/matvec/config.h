#pragma once

#include "device/core/fields.h"

namespace kiln::device::matvec {

// A row of a block has `lanes` neighbouring threads on each of its `outputs`. Those, and the
// block's `height` rows, share an output's reduction.
struct Config {
  int lanes = 1;
  int outputs = 1;
  int height = 1;
  KILN_FIELDS(lanes, outputs, height);
};

}  // namespace kiln::device::matvec
