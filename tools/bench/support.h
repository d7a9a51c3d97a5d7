#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "formats/table.h"

// What the convolution benchmarks share.
namespace kiln::bench {

inline double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values.at((values.size() - 1) / 2) + values.at(values.size() / 2)) / 2;
}

// `arguments` are a table and the suites to take from it, or none for all.
inline std::vector<tools::Workload> forward_rows(std::span<const std::string> arguments) {
  if (arguments.empty()) throw std::invalid_argument("expected the arguments TABLE [SUITE...]");
  std::vector<tools::Workload> rows = tools::read_table(arguments[0]);
  const auto suites = arguments.subspan(1);
  std::erase_if(rows, [&](const tools::Workload& row) {
    return row.problem.pass != conv::Pass::kForward ||
           (!suites.empty() && std::ranges::count(suites, row.suite) == 0);
  });
  if (rows.empty()) throw std::invalid_argument("those suites have no forward pass");
  return rows;
}

inline int guarded(int argc, char** argv, void (*run)(std::span<const std::string>)) {
  try {
    run(std::vector<std::string>(argv + 1, argv + argc));
    return 0;
  } catch (const std::exception& error) {
    fmt::print(stderr, "{}: {}\n", argv[0], error.what());
    return 1;
  }
}

}  // namespace kiln::bench
