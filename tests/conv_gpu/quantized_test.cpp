#include <fmt/format.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <ranges>

#include "conv/plan/registry.h"
#include "conv_gpu/each_part.h"
#include "formats/table.h"
#include "kiln/conv/algorithms.h"

// Problems with 8-bit inputs.
namespace kiln::testing {
namespace {

using conv::FilterScale;
using conv::Problem;
using tools::Fill;
using tools::HostData;
using enum DataType;

constexpr conv::Quantization kAllScales{.source_scale = true,
                                        .filter_scale = FilterScale::kChannel,
                                        .output_scale = true,
                                        .amax = true};

// No tile's height divides these pixels, nor its width these channels.
constexpr std::string_view kSmall = "2, 64, 80, 7x9, 3, 1, 1, fwd_bias";

std::vector<Problem> layers(std::string_view rows) {
  std::vector<Problem> problems;
  for (const tools::Workload& row : tools::parse_table(
           fmt::format("n, c, k, input, filter, stride, pad, passes\n{}", rows), "quantized"))
    problems.push_back(row.problem);
  return problems;
}

Problem layer(std::string_view row) { return layers(row).at(0); }

class ConvQuantized : public ::testing::Test {
 protected:
  void SetUp() override {
    const std::optional<DeviceInfo> found = suite_device();
    if (!found) GTEST_SKIP() << "no GPU";
    device = *found;
  }

  void add(Case test) {
    test.seed = cases.size();
    test.name = fmt::format("case{}", test.seed);
    cases.push_back(std::move(test));
  }

  // The rewrites end in the same kernels.
  [[nodiscard]] std::vector<std::string_view> kernels_for(const Case& test) const {
    std::vector<std::string_view> names;
    for (const conv::Algorithm* algorithm : conv::kKernelAlgorithms) {
      if (accepts(algorithm->name, test, device)) names.push_back(algorithm->name);
    }
    return names;
  }

  void add_for_each_kernel(Case test) {
    for (const std::string_view name : kernels_for(test)) {
      test.algorithm = name;
      add(test);
    }
  }

  // The fastest candidate of each kernel that can share a sum among blocks.
  void add_for_each_split(const Case& test) {
    for (const std::string_view name : kernels_for(test)) {
      const std::vector<conv::Candidate> ranked =
          conv::rank(test.call.problem, device, {.algorithm = std::string(name)});
      const auto split = std::ranges::find_if(ranked, [](const conv::Candidate& candidate) {
        return candidate.name.find("split") != std::string::npos;
      });
      if (split == ranked.end()) continue;
      Case forced = test;
      forced.options.algorithm = split->name;
      add(forced);
    }
  }

  // Enough candidates that each word of their names, such as a tile's size, "pingpong" or
  // "split3", is in KILN_TEST_EACH of them.
  void add_each_configuration(Case test) {
    for (const std::string_view name : kernels_for(test)) {
      test.algorithm = name;
      std::map<std::string, std::int64_t> counts;
      const auto is_met = [&](const std::string& word) {
        return counts[word] >= setting("KILN_TEST_EACH", 1);
      };
      for (const conv::Candidate& candidate :
           conv::rank(test.call.problem, device, {.algorithm = std::string(name)})) {
        std::vector<std::string> words;
        for (const auto& word : std::views::split(candidate.name, '/'))
          words.emplace_back(word.begin(), word.end());
        if (std::ranges::all_of(words, is_met)) continue;
        for (const std::string& word : words) ++counts[word];
        test.options.algorithm = candidate.name;
        add(test);
      }
    }
  }

  DeviceInfo device;
  std::vector<Case> cases;
};

// It compiles nothing, and so reaches many more problems than can be run.
TEST(ConvQuantizedPlan, EachProblemHasAPlanAndFallbacks) {
  KernelManager manager({.cache_dir = "off", .tune = false});
  const std::int64_t first = setting("KILN_TEST_FIRST", 0);
  for (std::int64_t seed = first; seed < first + setting("KILN_TEST_PROBLEMS", 60); ++seed) {
    Case test = random_quantized_case(seed);
    test.options.device = DeviceInfo::named(std::array{"h100", "sm_80", "h100", "sm_89"}[seed % 4]);
    SCOPED_TRACE(test.name + ": " + describe(test.call.problem));
    EXPECT_NO_THROW({
      const conv::Plan plan(manager, test.call.problem, test.options);
      EXPECT_LE(plan.workspace_size(), test.options.workspace_limit);
      EXPECT_TRUE(!plan.kernels(true).empty() || test.call.problem.x.shape[0] == 0);
    });
  }
}

TEST_F(ConvQuantized, RandomProblems) {
  const std::int64_t first = setting("KILN_TEST_FIRST", 0);
  const std::int64_t count = setting("KILN_TEST_PROBLEMS", 500);
  for (std::int64_t seed = first; seed < first + count; ++seed)
    cases.push_back(random_quantized_case(seed));
  std::erase_if(cases, std::not_fn(has_wanted_parts));
  run_suite(cases, Coverage::kOneAlgorithm);
}

TEST_F(ConvQuantized, RandomProblemsForEachAlgorithm) {
  run_suite(cases_with_each_part(device, {.each = setting("KILN_TEST_EACH", 2),
                                          .in_each_pass = true,
                                          .most_work = 1e10,
                                          .quantized = true}));
}

// Few and small enough for the emulator.
TEST_F(ConvQuantized, EachAlgorithmWithEachPart) {
  run_suite(cases_with_each_part(
      device, {.each = setting("KILN_TEST_EACH", 1), .most_work = 1e7, .quantized = true}));
}

// Halves of whole numbers are ties in i8, and from 8 up some are in e4m3. The second scale takes
// about half of the results out of range.
TEST_F(ConvQuantized, RoundsTiesToEvenAndSaturates) {
  for (const DataType type : {kE4M3, kI8}) {
    const Problem problem = quantized(layer(kSmall), type, type, {.output_scale = true});
    for (const double scale : {2.0, type == kI8 ? 0.25 : 0.0625}) {
      add_for_each_kernel({.call = {problem}, .exact = true, .edit = [scale](HostData& data) {
                             data.inputs.at(conv::kOutputScale).set({0}, scale);
                           }});
    }
  }
  run_suite(cases);
}

TEST_F(ConvQuantized, ZerosSurviveAnOutputScaleOfZero) {
  Problem problem = quantized(layer(kSmall), kE4M3, kE4M3, {.output_scale = true});
  problem.epilogue = {};
  add_for_each_kernel({.call = {problem}, .fill = Fill::kZeros, .edit = [](HostData& data) {
                         data.inputs.at(conv::kOutputScale).set({0}, 0);
                       }});
  run_suite(cases);
}

// It stays NaN in e4m3 and is 0 in i8, and amax shows it either way.
TEST_F(ConvQuantized, ANanReachesOnlyWhatItMeetsAndAmax) {
  const auto add_with = [&](const Problem& problem, OperandId id, const Dims& index) {
    add_for_each_kernel({.call = {problem}, .exact = true, .edit = [=](HostData& data) {
                           data.inputs.at(id).set(index, NAN);
                         }});
  };
  add_with(quantized(layer(kSmall), kE4M3, kE4M3, kAllScales), conv::kX, {1, 63, 6, 8});
  add_with(quantized(layer(kSmall), kI8, kI8, kAllScales), conv::kBias, {79});
  run_suite(cases);
}

// Of the inputs only e5m2 has one, and an 8-bit output saturates it.
TEST_F(ConvQuantized, AnInfinityReachesOnlyWhatItMeetsAndAmax) {
  add_for_each_kernel(
      {.call = {quantized(layer(kSmall), kE5M2, kE4M3, kAllScales)}, .edit = [](HostData& data) {
         data.inputs.at(conv::kW).fill(Fill::kOnes, 0);
         data.inputs.at(conv::kX).data()[0] = std::byte{0x7c};
       }});
  run_suite(cases);
}

// The bias cancels each whole sum but for 4. A pixel past a tile's edge, a channel that doesn't
// exist or a part of a split sum would be far larger.
TEST_F(ConvQuantized, AmaxIsOfTheStoredResultsAlone) {
  const auto cancel = [](HostData& data) {
    const Dims& w = data.call.problem.w.shape;
    const std::int64_t terms = w.product() / w[0];
    for (std::int64_t k = 0; k < w[0]; ++k)
      data.inputs.at(conv::kBias).set({k}, static_cast<double>(4 - terms));
    ASSERT_EQ(data.expected().at(conv::kAmax).at({0}), 4);
  };
  for (const auto& [source, output] : {std::pair{kE4M3, kF16}, {kI8, kI8}}) {
    Case test{.call = {quantized(layer("1, 224, 80, 5x7, 3, 1, 0, fwd_bias"), source, output,
                                 {.amax = true})},
              .fill = Fill::kOnes,
              .exact = true,
              .edit = cancel};
    add_for_each_kernel(test);
    add_for_each_split(test);
  }
  run_suite(cases);
}

// Each sum is odd and above 2^24, where f32 has only even numbers.
TEST_F(ConvQuantized, SumsOfI8AreExactPastF32) {
  Case test{.call = {quantized(layer("1, 256, 16, 3x5, 3, 1, 0, fwd"), kI8, kI32)},
            .exact = true,
            .edit = [](HostData& data) {
              for (auto& [id, tensor] : data.inputs)
                std::fill_n(tensor.data(), tensor.bytes(),
                            id == conv::kX ? std::byte{0x81} : std::byte{0x7f});
              for (std::int64_t k = 0; k < 16; ++k)
                data.inputs.at(conv::kW).set({k, k, 1, 1}, -128);
            }};
  add_for_each_kernel(test);
  add_for_each_split(test);
  run_suite(cases);
}

// An 8-bit tensor may start at any address, and a scale at any multiple of 4.
TEST_F(ConvQuantized, AnyOperandMayBeMisaligned) {
  const Problem problem =
      quantized(layer("2, 32, 48, 5x7, 3, 1, 1, fwd_bias_residual"), kI8, kI8, kAllScales);
  for (const conv::OperandInfo& operand : conv::operands_of(problem)) {
    add({.call = {problem},
         .placement = {.misalignment = {{operand.id, size_of(operand.tensor.type)}}},
         .exact = true});
  }
  run_suite(cases, Coverage::kOneAlgorithm);
}

// The sums rise past 2^24 by odd terms, and then fall to where f32 holds them.
TEST_F(ConvQuantized, ALongFilterOfI8SumsExactly) {
  add_for_each_kernel({.call = {quantized(layer("1, 1, 1, 3100, 3001, 1, 0, fwd"), kI8, kF32)},
                       .exact = true,
                       .edit = [](HostData& data) {
                         tools::HostTensor& x = data.inputs.at(conv::kX);
                         std::fill_n(x.data(), x.bytes(), std::byte{127});
                         for (std::int64_t tap = 0; tap < 3001; ++tap)
                           data.inputs.at(conv::kW).set({0, 0, tap}, tap < 1500 ? 127 : -125);
                       }});
  run_suite(cases);
}

// Each kernel that can follow these rewrites, and the depthwise one, with each size of output.
TEST_F(ConvQuantized, ThinLayers) {
  constexpr std::string_view kTable =
      "n, c, k, input, filter, stride, pad, groups, layout, passes\n"
      "1, 3, 48, 19x24, 7, 2, 3, 1, channels_last, fwd_bias_residual\n"
      "2, 32, 32, 9x12, 3, 1, 1, 8, channels_first, dgrad_bias_residual\n"
      "1, 16, 16, 10x16, 5, 1, 2, 16, channels_last, fwd_bias_residual\n";
  constexpr std::string_view kWays[] = {"depthwise",      "folded:halo",    "folded:mma",
                                        "widened:planar", "widened:narrow", "widened:banded"};
  for (const tools::Workload& row : tools::parse_table(std::string(kTable), "thin")) {
    Problem bare = row.problem;
    bare.epilogue = {};
    for (const Problem& problem :
         {quantized(row.problem, kI8, kI8, kAllScales),
          quantized(row.problem, kE5M2, kF16, kAllScales), quantized(bare, kI8, kI32)}) {
      const std::vector<conv::Candidate> ranked = conv::rank(problem, device);
      for (const std::string_view way : kWays) {
        const auto best = std::ranges::find_if(
            ranked, [&](const conv::Candidate& each) { return each.name.starts_with(way); });
        if (best == ranked.end()) continue;
        add({.call = {problem}, .options = {.algorithm = best->name}, .exact = true});
        cases.back().algorithm = way.substr(0, way.find(':'));
      }
    }
  }
  run_suite(cases);
}

TEST_F(ConvQuantized, EachPairOfTypesAtFullSize) {
  const std::vector<Problem> problems = layers(
      "3, 128, 192, 29x31, 3, 1, 1, fwd_bias_residual\n"
      "3, 144, 96, 30x28, 4, 2, 1, dgrad_bias\n");
  for (const DataType source : {kE4M3, kE5M2, kI8}) {
    for (const DataType output : {kF32, kF16, kBF16, kE4M3, kI8}) {
      for (const Problem& problem : problems)
        add_for_each_kernel(
            {.call = {quantized(problem, source, output, kAllScales)}, .exact = true});
    }
  }
  for (Problem problem : problems) {
    problem.epilogue = {};
    add_for_each_kernel({.call = {quantized(problem, kI8, kI32)}, .exact = true});
  }
  run_suite(cases);
}

TEST_F(ConvQuantized, EachConfigurationAtFullSize) {
  const auto add_layer = [&](std::string_view row, DataType source, DataType output) {
    add_each_configuration(
        {.call = {quantized(layer(row), source, output, kAllScales)}, .exact = true});
  };
  add_layer("2, 256, 256, 37x43, 3, 1, 1, fwd_bias_residual", kE4M3, kE4M3);
  add_layer("5, 192, 320, 15x13, 3, 1, 1, fwd_bias_relu", kI8, kI8);
  add_layer("1, 96, 128, 5x21x18, 3, 1, 1, dgrad_bias", kE5M2, kBF16);
  add_layer("3, 128, 80, 1001, 4, 2, 1, dgrad", kI8, kF32);
  run_suite(cases);
}

// The bound of an fp8 sum must hold at the depths of real layers, also where no term cancels.
TEST_F(ConvQuantized, LongSumsAtFullSize) {
  const auto drop_signs = [](HostData& data) {
    for (const OperandId id : {conv::kX, conv::kW}) {
      tools::HostTensor& tensor = data.inputs.at(id);
      for (std::byte& byte : std::span(tensor.data(), tensor.bytes())) byte &= std::byte{0x7f};
    }
  };
  for (const Problem& problem : layers("1, 512, 128, 12x12, 3, 1, 1, fwd\n"
                                       "1, 1280, 64, 3x6x6, 3, 1, 0, fwd\n"
                                       "1, 768, 64, 9x9, 7, 1, 0, fwd\n")) {
    for (const DataType source : {kE4M3, kI8}) {
      Case test{.call = {quantized(problem, source, kF32)}, .fill = Fill::kGaussian};
      add_for_each_kernel(test);
      test.edit = drop_signs;
      test.options.runtime_shapes = true;  // so that no split shortens the sum
      add_for_each_kernel(test);
    }
  }
  run_suite(cases);
}

}  // namespace
}  // namespace kiln::testing
