#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/device_arguments.h"
#include "kiln/tuner.h"

namespace kiln::cli {

// What `kiln tune PACK KERNEL` takes beyond the pack.
struct KernelTuneArguments {
  std::string kernel;
  std::vector<std::string> values;
  StaticArguments statics;
  double budget = TuneOptions{}.budget_seconds;
  std::optional<double> tolerance;

  void declare(Command& command);
};

int tune_kernel(const std::string& path, const KernelTuneArguments& arguments, bool json);

}  // namespace kiln::cli
