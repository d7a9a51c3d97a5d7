#pragma once

#include <vector>

#include "pytorch/slot.h"

// Makes plans and judges them. Nothing here touches the GPU or compiles.
namespace kiln::pytorch {

class Chooser {
 public:
  // `pytorch` is its version, which a verdict holds for.
  Chooser(KernelManager& manager, std::string pytorch)
      : manager_(manager), pytorch_(std::move(pytorch)) {}

  // The winner on record, or else the cost model's choice. In deterministic mode it is a function
  // of the problem and the GPU alone.
  [[nodiscard]] Choice choose(const PlanSpec& spec) const;
  // What its Choice::doubt would be.
  [[nodiscard]] static std::string doubt(const PlanSpec& spec);
  // And its Choice::estimated_us.
  [[nodiscard]] static double estimate_us(const PlanSpec& spec);
  // The candidates worth timing.
  [[nodiscard]] std::vector<conv::Plan> shortlist(const PlanSpec& spec) const;

  // These record a result on disk, and return `choice` as it stands after it.
  [[nodiscard]] Choice after_tuning(const PlanSpec& spec, Choice choice, const conv::Plan& winner,
                                    double microseconds) const;
  [[nodiscard]] Choice after_timing(const PlanSpec& spec, Choice choice, double kiln_us,
                                    double pytorch_us) const;

 private:
  [[nodiscard]] conv::Plan plan(const PlanSpec& spec, const std::string& algorithm) const;
  [[nodiscard]] std::string verdict_key(const PlanSpec& spec, const conv::Plan& plan) const;

  KernelManager& manager_;
  std::string pytorch_;
};

}  // namespace kiln::pytorch
