#pragma once

#include "device/core/params.h"

namespace kiln::device::norm_pass {

constexpr int kThreads = 256;
// A thread with more vectors than this reads them again for each sum.
constexpr int kMostHeld = 4;

struct Config {
  int vector = 1;
  int lanes = 1;      // that share a pixel
  bool flat = false;  // all pixels lie at one stride
  bool wide = false;  // they are counted in 64 bits
  KILN_FIELDS(vector, lanes, flat, wide);
};

}  // namespace kiln::device::norm_pass
