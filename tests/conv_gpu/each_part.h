#pragma once

#include "conv_gpu/random_case.h"

// Picks random cases until each algorithm has met each part that it takes.
namespace kiln::testing {

struct Demand {
  std::int64_t each = 1;  // cases for each algorithm and part
  bool in_each_pass = false;
  double most_work = 0;    // multiply-adds
  bool quantized = false;  // 8-bit problems, whose types and scales count as parts
};

// Unless each pass is wanted, cases with many parts are taken first, so that few are needed.
std::vector<Case> cases_with_each_part(const DeviceInfo& device, const Demand& demand);

// Whether it has all that KILN_TEST_PARTS names.
bool has_wanted_parts(const Case& test);

}  // namespace kiln::testing
