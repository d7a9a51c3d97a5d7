#pragma once

#include <string>
#include <vector>

#include "cli/command.h"
#include "formats/table.h"
#include "kiln/conv/plan.h"
#include "kiln/error.h"

namespace kiln::cli {

// The options that say how to plan.
struct PlanArguments {
  std::string algorithm;
  bool deterministic = false;
  bool contain_nan = false;
  bool runtime_shapes = false;
  std::string workspace_limit;

  void declare(Command& command);
  [[nodiscard]] conv::PlanOptions options() const;
};

// The options that pick rows of a workload table.
struct Selection {
  std::string table;
  std::vector<std::string> suites;
  std::vector<std::string> passes;
  std::vector<std::string> names;

  void declare(Command& command);
  // A filter that matches no row is a usage error.
  [[nodiscard]] std::vector<tools::Workload> load() const;
};

// "suite/name pass".
std::string label(const tools::Workload& workload);

// These two throw a UsageError that names the option.
template <class Parse>
auto parse_option(const std::string& option, std::string_view text, Parse parse) {
  try {
    return parse(text);
  } catch (const Error& error) {
    throw UsageError(option + ": " + error.what());
  }
}
void require_at_least(std::string_view option, std::int64_t value, std::int64_t least);

}  // namespace kiln::cli
