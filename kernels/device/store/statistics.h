#pragma once

#include "device/core/params.h"

namespace kiln::device::statistics {

struct Config {
  int channels = 32;          // of each block: whole groups of the norm
  int width = 32;             // threads across channels
  int height = 32;            // and across slots
  bool reads_output = false;  // each of its elements is a slot
  KILN_FIELDS(channels, width, height, reads_output);
};

// The norm's weight and bias are in `common`.
struct Params {
  device::Params common;
  void* mean = nullptr;
  void* variance = nullptr;
  void* next_a = nullptr;
  void* next_b = nullptr;
};

}  // namespace kiln::device::statistics
