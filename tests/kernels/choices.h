#pragma once

#include "kernels/layers.h"

// What selection says of a problem on a GPU that is only described.
namespace kiln::conv::testing {

inline std::string refusal(const Problem& problem, std::string_view device,
                           std::string_view algorithm, const PlanOptions& options = {}) {
  for (const AlgorithmInfo& info : list_algorithms(problem, DeviceInfo::named(device), options)) {
    if (info.name == algorithm) return info.refusal;
  }
  return "not listed";
}

inline std::string best(const Problem& problem, std::string_view device) {
  return rank(problem, DeviceInfo::named(device)).front().algorithm;
}

inline Layer line(std::int64_t taps) {
  return {.type = DataType::kF32,
          .x = {1, 1, 1 << 22},
          .w = {1, 1, taps},
          .window = {},
          .layout = Layout::kChannelsFirst};
}

}  // namespace kiln::conv::testing
