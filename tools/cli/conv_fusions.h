#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/command.h"
#include "kiln/conv/problem.h"

namespace kiln::cli {

// An option that names an operand's .npy file. The path is empty if it wasn't given.
struct OperandFile {
  OperandId id = 0;
  std::string option;
  std::string path;
};

// The options of `kiln conv` for a prologue, a channel norm and statistics.
struct ConvFusions {
  struct {
    std::string a, b, per, activation, expression;
    std::optional<double> coefficient;
  } prologue;
  struct {
    std::string norm, weight, bias, activation, normalized;
    bool in_place = false;
    std::optional<double> coefficient;
  } channel_norm;
  struct {
    std::string per, weight, bias, mean, variance, next_a, next_b;
    std::int64_t norm_groups = 0;
  } statistics;
  std::optional<double> epsilon;

  void declare(Command& command);
  [[nodiscard]] std::vector<OperandFile> inputs() const;
  [[nodiscard]] std::vector<OperandFile> outputs() const;

  // `files_per` is what the shapes of the prologue's files suggest.
  void add_to(conv::Problem& problem, conv::Per files_per) const;
  // Refuses a number that the validated problem has no use for.
  void add_to(conv::Scalars& scalars, const conv::Problem& problem) const;
  // For a run whose only purpose is its files: refuses a part whose results would all be dropped.
  void check_results_are_saved() const;
};

conv::Per per_named(std::string_view option, const std::string& name);
// Empty or "none" is the identity. An expression has an option of its own.
conv::Activation activation_named(const std::string& option, const std::string& name);
bool has_coefficient(conv::Activation activation, std::string_view expression = {});

}  // namespace kiln::cli
