#pragma once

#include <string>

namespace kiln {

// The winner of a timed search.
struct TuningRecord {
  std::string device;  // such as "NVIDIA H100 80GB HBM3, sm_90, 132 SMs"
  std::string key;     // what was tuned, with the version of its kernels
  std::string choice;  // the winner, in the tuner's own words
  double microseconds = 0;
  bool operator==(const TuningRecord&) const = default;
};

}  // namespace kiln
