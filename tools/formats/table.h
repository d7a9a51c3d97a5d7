#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "kiln/conv/problem.h"

namespace kiln::tools {

// One pass of one row of a workload table. docs/cli.md describes the format.
struct Workload {
  std::string suite;
  std::string name;
  std::string pass;       // with its epilogue, as in "fwd_bias_relu"
  conv::Problem problem;  // validated
};

std::vector<Workload> read_table(const std::filesystem::path& path);
// `name` is for messages.
std::vector<Workload> parse_table(std::string_view content, std::string_view name);

}  // namespace kiln::tools
