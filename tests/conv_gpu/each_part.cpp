#include "conv_gpu/each_part.h"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <ranges>

#include "conv/plan/registry.h"

namespace kiln::testing {
namespace {

using Names = std::vector<std::string>;

void add_8_bit_names(const Case& test, Names& names) {
  const conv::Problem& problem = test.call.problem;
  const conv::Quantization& scales = problem.quantization;
  const DataType output = conv::output_of(problem).type;
  names.emplace_back(to_string(conv::source_of(problem).type));
  names.push_back(fmt::format("to_{}", to_string(output)));
  names.emplace_back(test.fill == tools::Fill::kIntegers ? "integers" : "gaussian");
  names.emplace_back(to_string(problem.pass));
  names.push_back(fmt::format("{}d", problem.x.shape.size() - 2));
  if (scales.source_scale) names.emplace_back("source_scale");
  if (scales.filter_scale != conv::FilterScale::kNone)
    names.push_back(fmt::format("{}_scale", to_string(scales.filter_scale)));
  if (scales.residual_scale) names.emplace_back("residual_scale");
  if (scales.output_scale) names.emplace_back("output_scale");
  if (scales.amax) names.emplace_back("amax");
  if (problem.epilogue.bias) names.emplace_back("bias");
  if (problem.epilogue.residual)
    names.emplace_back(size_of(output) == 1 ? "8_bit_residual" : "residual");
}

// The names that KILN_TEST_PARTS knows.
Names part_names(const Case& test) {
  const conv::Problem& problem = test.call.problem;
  Names names;
  if (is_8_bit(problem)) add_8_bit_names(test, names);
  if (problem.prologue) names.emplace_back("prologue");
  // Padding shows if the prologue is applied to it too.
  if (problem.prologue && problem.prologue->b && problem.window.padding == conv::Padding::kZeros &&
      std::ranges::max(problem.window.pad_low) > 0) {
    names.emplace_back("zero_padding");
  }
  if (problem.window.padding != conv::Padding::kZeros) names.emplace_back("padding");
  if (problem.window.upsample.product() > 1) names.emplace_back("upsample");
  if (problem.channel_norm) names.emplace_back("channel_norm");
  if (problem.statistics) names.emplace_back("statistics");
  if (problem.statistics && test.edit) names.emplace_back("far_mean");
  if (const auto& derivative = problem.derivative) {
    names.emplace_back(derivative->from_result ? "derivative_from_result" : "derivative");
    if (derivative->norm_groups > 0)
      names.emplace_back(derivative->per == conv::Per::kChannel ? "batch_sums" : "image_sums");
  }
  if (problem.norm_backward) names.emplace_back("norm_backward");
  if (problem.epilogue.residual_after_activation && problem.epilogue.residual &&
      problem.epilogue.activation != conv::Activation::kIdentity) {
    names.emplace_back("late_residual");
  }
  names.emplace_back(problem.second ? "pair" : "single");
  return names;
}

// Quicker than being refused.
bool may_take(const conv::Algorithm& algorithm, const conv::Problem& problem) {
  const conv::Fuses& fuses = algorithm.fuses;
  return (algorithm.takes_8_bit || !is_8_bit(problem)) && (fuses.prologue || !problem.prologue) &&
         (fuses.statistics || !problem.statistics) &&
         (fuses.channel_norm || !problem.channel_norm) &&
         (fuses.derivative || !problem.derivative) &&
         (fuses.norm_backward || !problem.norm_backward) &&
         (fuses.resampling || (problem.window.padding == conv::Padding::kZeros &&
                               problem.window.upsample.product() == 1));
}

bool must_be_reached(const conv::Algorithm& algorithm, const Demand& demand) {
  // `split` has the flag of all packed rewrites, but splits only f32.
  if (demand.quantized) return algorithm.takes_8_bit && &algorithm != &conv::kSplit.algorithm;
  return &algorithm != &conv::kBiasSum && &algorithm != &conv::kWidened.algorithm &&
         (algorithm.fuses.prologue || serves_only_parts(algorithm.name));
}

}  // namespace

bool has_wanted_parts(const Case& test) {
  const Names names = part_names(test);
  const std::string_view wanted = text_setting("KILN_TEST_PARTS");
  return std::ranges::all_of(std::views::split(wanted, '+'), [&](const auto& name) {
    return std::ranges::count(names, std::string_view(name.begin(), name.end())) > 0;
  });
}

std::vector<Case> cases_with_each_part(const DeviceInfo& device, const Demand& demand) {
  const std::uint64_t seeds = demand.quantized ? 6000 : 20'000;
  const std::uint64_t first = setting("KILN_TEST_FIRST", 0);
  std::multimap<std::size_t, Case, std::greater<>> pool;
  for (std::uint64_t seed = first; seed < first + seeds; ++seed) {
    Case test = demand.quantized ? random_quantized_case(seed) : random_case_with_parts(seed);
    const double work = tools::multiply_adds(test.call.problem);
    // A fallback would run in place of the algorithm on misaligned pointers.
    if (work > 0 && work <= demand.most_work && test.placement.misalignment.empty() &&
        has_wanted_parts(test)) {
      const std::size_t parts = demand.in_each_pass ? 0 : part_names(test).size();
      pool.emplace(parts, std::move(test));
    }
  }
  const std::string_view only = text_setting("KILN_TEST_ALGORITHM");
  std::vector<Case> cases;
  for (const conv::Algorithm* algorithm : conv::kAlgorithms) {
    if (!only.empty() && algorithm->name != only) continue;
    std::map<std::pair<std::string, conv::Pass>, int> counts;
    for (const auto& [parts, test] : pool) {
      const conv::Pass pass = demand.in_each_pass ? test.call.problem.pass : conv::Pass{};
      const Names names = part_names(test);
      const auto is_met = [&](const std::string& name) {
        return counts[{name, pass}] >= demand.each;
      };
      if (std::ranges::all_of(names, is_met) || !may_take(*algorithm, test.call.problem) ||
          !accepts(algorithm->name, test, device)) {
        continue;
      }
      for (const std::string& name : names) ++counts[{name, pass}];
      cases.push_back(test);
      cases.back().algorithm = algorithm->name;
    }
    const bool reached = std::ranges::count(cases, algorithm->name, &Case::algorithm) > 0;
    EXPECT_TRUE(reached || device.arch.major != 9 || !must_be_reached(*algorithm, demand) ||
                !text_setting("KILN_TEST_PARTS").empty())
        << "no random problem with a part reaches " << algorithm->name;
  }
  return cases;
}

}  // namespace kiln::testing
