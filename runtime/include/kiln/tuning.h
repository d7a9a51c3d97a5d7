#pragma once

#include <string>

#include "kiln/device.h"

namespace kiln {

// The winner of a timed search.
struct TuningRecord {
  std::string device;  // DeviceInfo::name, architecture and SM count; see tuning_device()
  std::string key;     // what was tuned, with the version of its kernels
  std::string choice;  // the winner, in the tuner's own words
  double microseconds = 0;
  bool operator==(const TuningRecord&) const = default;
};

// The device as records name it: "NVIDIA H100 80GB HBM3, sm_90, 132 SMs".
KILN_API std::string tuning_device(const DeviceInfo& device);

}  // namespace kiln
