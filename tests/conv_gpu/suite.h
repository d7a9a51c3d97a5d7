#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "verify/device_data.h"

// Runs cases through the algorithms that accept them. docs/building.md lists the KILN_TEST_
// variables that narrow a run.
namespace kiln::testing {

struct Case {
  std::string name;
  tools::Call call;
  tools::Fill fill = tools::Fill::kIntegers;
  std::uint64_t seed = 0;  // of the data, and of the choice among an algorithm's candidates
  conv::PlanOptions options;
  tools::Placement placement;
  // What the plan is made for, where that differs from what the reference computes: other sizes,
  // or the activation as an expression.
  std::optional<conv::Problem> planned;
  bool plant_nan = false;                      // or an infinity, in the source
  bool exact = false;                          // the reference must allow the main output no error
  std::function<void(tools::HostData&)> edit;  // changes the data once it is filled in
  std::string_view algorithm;                  // the only one to run, unless empty
  std::string_view trait;                      // what the candidate's name must contain
};

enum class Coverage {
  kEveryAlgorithm,
  kOneAlgorithm,  // at random: half the time the fastest, else half the time the next, and so on
  kHuge,          // one case at a time, on the first choice alone: for tensors of gigabytes
};

// Adds a test failure for each wrong result, and prints a tally. Skips the test if there is no GPU.
void run_suite(std::vector<Case> cases, Coverage coverage = Coverage::kEveryAlgorithm);

// The GPU that run_suite() will use, without starting the driver in this process.
std::optional<DeviceInfo> suite_device();
// Whether it is one of the rewrites that take no plain convolution of 16 bits or more.
bool serves_only_parts(std::string_view algorithm);
bool accepts(std::string_view algorithm, const Case& test, const DeviceInfo& device);

std::string_view text_setting(const char* variable);
std::int64_t setting(const char* variable, std::int64_t fallback);

}  // namespace kiln::testing
