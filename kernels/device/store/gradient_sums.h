#pragma once

#include "device/core/params.h"

namespace kiln::device::gradient_sums {

// A block's threads, from the fastest-moving index on. Each count is a power of two.
struct Config {
  int lanes = 1;  // across the channels of one of the norm's groups
  int groups = 32;
  int height = 1;             // across slots
  int depth = 1;              // across images
  bool reads_output = false;  // each of its elements is a slot
  KILN_FIELDS(lanes, groups, height, depth, reads_output);

  [[nodiscard]] KILN_CONSTEXPR int threads() const { return lanes * groups * height * depth; }
};

constexpr int kMostThreads = 512;

// The norm's mean and weight are in `common`.
struct Params {
  device::Params common;
  i64 sets = 0;    // of sums: one, or one for each image
  i64 pixels = 0;  // in each set
  void* variance = nullptr;
  void* norm_weight_gradient = nullptr;
  void* norm_bias_gradient = nullptr;
  void* bias_gradient = nullptr;
  void* p = nullptr;
  void* q = nullptr;
  void* r = nullptr;
};

}  // namespace kiln::device::gradient_sums
