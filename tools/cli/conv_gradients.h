#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/conv_fusions.h"

namespace kiln::cli {

// The options of `kiln conv` for a derivative and a norm's backward.
struct ConvGradients {
  struct {
    std::string activation, per, raw, activated, a, b, mean, variance, weight;
    std::string weight_gradient, norm_bias_gradient, bias_gradient, next_p, next_q, next_r;
    std::int64_t norm_groups = 0;
    std::optional<double> coefficient;
  } derivative;
  struct {
    std::string per, raw, mean, p, q, r, raw_gradient;
  } norm_backward;

  void declare(Command& command);
  [[nodiscard]] std::vector<OperandFile> inputs() const;
  [[nodiscard]] std::vector<OperandFile> outputs() const;

  // `files_per` is what the shapes of the derivative's files suggest.
  void add_to(conv::Problem& problem, conv::Per files_per) const;
  // Refuses a number or a file that the validated problem has no use for.
  void add_to(conv::Scalars& scalars, const conv::Problem& problem) const;
  // For a run whose only purpose is its files: refuses a norm whose results would all be dropped.
  void check_results_are_saved() const;
};

}  // namespace kiln::cli
