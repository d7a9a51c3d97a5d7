#include <fmt/format.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <map>

#include "conv/algorithm.h"
#include "conv_gpu/suite.h"
#include "formats/table.h"
#include "kiln/error.h"
#include "verify/cache_warmer.h"
#include "verify/compile.h"
#include "verify/random_problem.h"

namespace kiln::testing {
namespace {

using conv::Pass;
using conv::Problem;
using conv::Tensor;
using tools::Dice;
using tools::Fill;

// Packed, with its axes in the same order in memory.
Tensor reshaped(const Tensor& tensor, const Dims& shape) {
  const bool channels_last = tensor.strides[1] < tensor.strides[shape.size() - 1];
  return Tensor::packed(tensor.type, shape,
                        channels_last ? conv::Layout::kChannelsLast : conv::Layout::kChannelsFirst);
}

// The same layer on another batch and other image sizes, larger or smaller.
Problem resized(Problem problem, Dice& dice) {
  Dims x = problem.x.shape;
  x[0] += dice.between(1, 3);
  for (std::size_t axis = 2; axis < x.size(); ++axis) {
    const std::int64_t reach = (problem.w.shape[axis] - 1) * problem.window.dilation[axis - 2] + 1;
    x[axis] = std::max(reach, dice.between(x[axis] / 2, x[axis] * 2));
  }
  problem.x = reshaped(problem.x, x);
  problem.y = reshaped(problem.y, conv::output_shape(x, problem.w.shape, problem.window));
  if (auto& z = problem.epilogue.residual) z = reshaped(*z, conv::output_of(problem).shape);
  return conv::validated(problem);
}

void misalign(Case& test, Dice& dice) {
  std::vector<tools::Operand> operands = inputs_of(test.call);
  operands.push_back(output_of(test.call));
  const std::int64_t certain = dice.between(0, std::ssize(operands) - 1);
  for (std::int64_t i = 0; i < std::ssize(operands); ++i) {
    if (i != certain && dice.percent(70)) continue;
    test.placement.misalignment[operands[i].id] =
        size_of(operands[i].tensor.type) * dice.among({1, 2, 3, 4, 8});
  }
  test.placement.workspace_misalignment = dice.among({0, 0, 1, 16});
}

Case random_case(std::uint64_t seed) {
  Dice dice(seed);
  const bool exact = dice.percent(65);
  Case test{.name = fmt::format("seed{}", seed),
            .call = tools::random_call(dice, tools::random_kind(dice), exact),
            .fill = exact ? Fill::kIntegers : Fill::kGaussian,
            .seed = seed};
  const Problem& problem = test.call.problem;
  if (dice.percent(8)) test.options.workspace_limit = 0;
  test.options.deterministic = dice.percent(10);
  test.options.contain_nan = test.plant_nan = !exact && dice.percent(15);
  test.options.runtime_shapes = dice.percent(15);
  if (test.options.runtime_shapes && !problem.second && problem.pass != Pass::kBackwardBias) {
    test.planned = resized(problem, dice);
  } else if (exact && problem.epilogue.activation == conv::Activation::kLeakyRelu &&
             dice.percent(50)) {
    test.planned = problem;
    test.planned->epilogue.activation = conv::Activation::kExpression;
    test.planned->epilogue.expression = "v > 0 ? v : coefficient * v";
  }
  if (dice.percent(8)) misalign(test, dice);
  return test;
}

std::vector<Case> table_cases(std::string_view suite) {
  std::vector<Case> cases;
  for (const tools::Workload& row : tools::read_table("tools/bench/workloads/awkward.csv")) {
    if (row.suite != suite) continue;
    cases.push_back(
        {.name = row.name + "-" + row.pass, .call = {row.problem}, .seed = cases.size()});
  }
  return cases;
}

bool accepts(std::string_view algorithm, const Case& test, const DeviceInfo& device) {
  try {
    return !conv::rank(test.planned.value_or(test.call.problem), device,
                       tools::forcing(test.options, std::string(algorithm)))
                .empty();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kUnsupported) throw;
    return false;
  }
}

TEST(ConvSuite, RandomProblems) {
  std::vector<Case> cases;
  const std::int64_t first = setting("KILN_TEST_FIRST", 0);
  const std::int64_t count = setting("KILN_TEST_PROBLEMS", 2000);
  for (std::int64_t seed = first; seed < first + count; ++seed) cases.push_back(random_case(seed));
  run_suite(cases, Coverage::kOneAlgorithm);
}

// Few and small enough for compute-sanitizer.
TEST(ConvSuite, SmallProblems) {
  std::vector<Case> cases;
  for (std::uint64_t seed = 1'000'000; cases.size() < 48; ++seed) {
    const Case test = random_case(seed);
    if (tools::multiply_adds(test.call.problem) < 2e7) cases.push_back(test);
  }
  run_suite(cases);
}

// Few and small enough for the emulator. Pairs count as a pass of their own.
TEST(ConvSuite, EachAlgorithmInEachPass) {
  DeviceInfo device;
  try {
    const bool in_process = setting("KILN_TEST_IN_PROCESS", 0) != 0;
    device = in_process ? DeviceInfo::query(0) : tools::probe_device();
  } catch (const std::exception& error) {
    GTEST_SKIP() << error.what();
  }
  const std::int64_t each = setting("KILN_TEST_EACH", 3);
  std::map<std::string_view, std::map<std::pair<Pass, bool>, int>> counts;
  std::vector<Case> cases;
  for (std::uint64_t seed = 2'000'000; seed < 2'003'000; ++seed) {
    Case test = random_case(seed);
    const Problem& problem = test.call.problem;
    if (tools::multiply_adds(problem) > 2e7 || problem.y.shape.product() == 0) continue;
    for (const conv::Algorithm* algorithm : conv::kAlgorithms) {
      int& count = counts[algorithm->name][{problem.pass, problem.second.has_value()}];
      if (count == each || !accepts(algorithm->name, test, device)) continue;
      ++count;
      test.algorithm = algorithm->name;
      cases.push_back(test);
    }
  }
  for (const conv::Algorithm* algorithm : conv::kAlgorithms) {
    EXPECT_TRUE(device.arch.major != 9 ||
                std::ranges::count(cases, algorithm->name, &Case::algorithm) > 0)
        << "no small random problem reaches " << algorithm->name;
  }
  run_suite(cases);
}

// A sum kept in fp16 would stall at 2,048.
TEST(ConvSuite, SumsOf8192Ones) {
  std::vector<Case> cases;
  for (const tools::Workload& row :
       tools::parse_table("name,       n, c,    k,    input, filter, groups, layout, passes\n"
                          "pointwise,  2, 8192, 64,   8x8,   1,   1,  channels_last,  fwd\n"
                          "window,     2, 2048, 64,   9x9,   2,   1,  channels_last,  fwd\n"
                          "planar,     2, 2048, 64,   9x9,   2,   1,  channels_first, fwd\n"
                          "pointwise,  2, 64,   8192, 8x8,   1,   1,  channels_last,  dgrad\n"
                          "window,     2, 64,   2048, 9x9,   2,   1,  channels_last,  dgrad\n"
                          "dense,      8, 64,   64,   34x34, 3,   1,  channels_last,  wgrad+bgrad\n"
                          "planar,     8, 64,   64,   34x34, 3,   1,  channels_first, wgrad+bgrad\n"
                          "grouped,    8, 64,   64,   34x34, 3,   8,  channels_last,  wgrad\n"
                          "depthwise,  8, 64,   64,   34x34, 3,   64, channels_last,  wgrad\n",
                          "ones")) {
    const Case test{row.name + "-" + row.pass, {row.problem}, Fill::kOnes, cases.size()};
    const Tensor output = conv::output_of(row.problem);
    Dims middle;
    for (const std::int64_t size : output.shape) middle.push_back(size / 2);
    const tools::HostData data = tools::HostData::generate(test.call, test.fill, 0);
    const conv::ReferenceValue sum = data.reference().at({&middle, 1})[0];
    ASSERT_EQ(sum.value, 8192) << test.name;
    ASSERT_EQ(sum.error, 0) << test.name;
    cases.push_back(test);
  }
  run_suite(cases);
}

// Rows that start anywhere, runs of pixels in a thread, and a stride's two phases stored together.
TEST(ConvSuite, PlanarAtEachAlignment) {
  std::vector<Case> cases;
  for (const tools::Workload& row : tools::parse_table(
           "name,     n, c,  k,  input, filter, stride, pad, dtype, layout,         passes\n"
           "odd,      3, 40, 24, 301,   5,      1,      2,   f16,   channels_first, fwd+dgrad\n"
           "far,      2, 16, 40, 150,   3,      2,      11,  bf16,  channels_first, fwd+dgrad\n"
           "short,    9, 36, 20, 5x7,   1,      1,      0,   tf32,  channels_first, fwd+dgrad\n"
           "padded,   7, 20, 20, 21,    3,      1,      1,   tf32,  channels_first, fwd\n"
           "image,    3, 24, 24, 9x13,  3,      1,      1,   f16,   channels_first, fwd+dgrad\n"
           "volume,   2, 16, 16, 5x7x19, 3,     2,      2,   bf16,  channels_first, fwd+dgrad\n"
           "runs,     3, 24, 40, 12x20, 1,      1,      0,   f16,   channels_first, fwd+dgrad\n"
           "words,    3, 24, 40, 6x10,  1,      1,      0,   tf32,  channels_first, fwd\n"
           "shifted,  2, 32, 24, 9x14,  3,      1,      1,   bf16,  channels_first, fwd\n"
           "halves,   2, 24, 32, 9x24,  3,      2,      1,   f16,   channels_first, dgrad\n"
           "unpadded, 2, 24, 16, 8x14,  4,      2,      0,   tf32,  channels_first, dgrad\n"
           "skip,     2, 40, 24, 6x16,  1,      2,      0,   tf32,  channels_first, dgrad\n",
           "planar")) {
    for (int round = 0; round < 3; ++round) {
      cases.push_back({.name = row.name + "-" + row.pass,
                       .call = {row.problem},
                       .seed = cases.size(),
                       .algorithm = "planar"});
    }
  }
  run_suite(cases);
}

// Taps along W share their reads, in pairs of positions. An odd width leaves half a pair over.
TEST(ConvSuite, PlanarFilterGradientSlides) {
  std::vector<Case> cases;
  for (const tools::Workload& row : tools::parse_table(
           "name,    n, c,  k,  input,  filter, pad, flip, dtype, layout,         passes\n"
           "even,    6, 64, 64, 10x14,  3,      1,   0,    f16,   channels_first, wgrad\n"
           "odd,     9, 48, 72, 7x7,    3,      1,   1,    bf16,  channels_first, wgrad\n"
           "valid,   4, 32, 64, 9x21,   3,      0,   0,    f16,   channels_first, wgrad\n"
           "five,    3, 32, 32, 8x24,   3x5,    1x2, 1,    f16,   channels_first, wgrad\n"
           "line,    3, 64, 64, 333,    5,      1,   0,    f16,   channels_first, wgrad\n",
           "sliding")) {
    for (int round = 0; round < 4; ++round) {
      cases.push_back({.name = row.name,
                       .call = {row.problem},
                       .seed = cases.size(),
                       .plant_nan = round % 2 == 1,
                       .algorithm = "planar_wgrad"});
    }
  }
  run_suite(cases);
}

// As from unfolding a signal: each channel is the one before it, a pixel later.
TEST(ConvSuite, InputsWhoseChannelsOverlap) {
  std::vector<Case> cases;
  for (const tools::Workload& row : tools::parse_table(
           "name,      n, c,  k,  input, filter, pad, groups, layout,         passes\n"
           "line,      2, 32, 32, 64,    3,      1,   1,      channels_first, "
           "fwd_residual+dgrad+wgrad\n"
           "pointwise, 2, 32, 32, 8x16,  1,      0,   1,      channels_first, fwd_residual+wgrad\n"
           "depthwise, 2, 16, 16, 8x16,  5,      2,   16,     channels_first, fwd_residual+wgrad\n",
           "overlap")) {
    Problem problem = row.problem;
    if (problem.pass != Pass::kBackwardData) problem.x.strides[1] = 1;
    if (problem.pass != Pass::kForward) problem.y.strides[1] = 1;
    if (auto& z = problem.epilogue.residual) z->strides[1] = 1;
    cases.push_back({.name = row.name + "-" + row.pass, .call = {problem}, .seed = cases.size()});
  }
  run_suite(cases);
}

// Each row exactly, on integers, and then with a NaN to contain.
void run_narrow(std::string_view table) {
  std::vector<Case> cases;
  for (const tools::Workload& row : tools::parse_table(table, "narrow")) {
    for (int round = 0; round < 2; ++round) {
      cases.push_back({.name = row.name + "-" + row.pass,
                       .call = {row.problem},
                       .fill = round == 0 ? Fill::kIntegers : Fill::kGaussian,
                       .seed = cases.size(),
                       .options = {.contain_nan = true},
                       .plant_nan = round == 1,
                       .algorithm = "narrow"});
    }
  }
  run_suite(cases);
}

// Rows in vectors of each length, halos that start anywhere in one, and bundles left part empty.
TEST(ConvSuite, NarrowTurnsChannelsFirstRows) {
  run_narrow(
      "name,   n, c,  k,  input,  filter, stride, pad, groups, dtype, layout,         passes\n"
      "eights, 3, 48, 48, 9x24,   3,      1,      1,   6,      f16,   channels_first, "
      "fwd_residual+dgrad+wgrad\n"
      "pairs,  3, 20, 20, 6x14,   5,      1,      2,   5,      bf16,  channels_first, "
      "fwd+dgrad+wgrad\n"
      "odd,    5, 64, 48, 7x7,    3,      1,      1,   2,      f16,   channels_first, "
      "fwd+dgrad+wgrad\n"
      "down,   2, 72, 72, 10x24,  3,      2,      1,   3,      bf16,  channels_first, "
      "fwd+dgrad+wgrad\n"
      "skip,   2, 30, 18, 6x36,   1,      3,      0,   3,      f16,   channels_first, "
      "fwd+dgrad+wgrad\n"
      "line,   2, 32, 64, 700,    7,      1,      3,   4,      f16,   channels_first, "
      "fwd+dgrad+wgrad\n"
      "volume, 2, 16, 16, 4x5x12, 3,      1,      1,   2,      tf32,  channels_first, "
      "fwd+dgrad+wgrad\n");
}

// A lane's channels depend on the size of a slot, which x and dy needn't share.
TEST(ConvSuite, NarrowFilterGradientInTf32) {
  run_narrow(
      "name,  n, c,  k,  input, filter, stride, pad, groups, dtype, layout,         passes\n"
      "fours, 3, 16, 16, 9x21,  3,      1,      1,   4,      tf32,  channels_last,  wgrad\n"
      "many,  3, 96, 96, 6x14,  3,      1,      1,   12,     tf32,  channels_first, wgrad\n"
      "more,  5, 16, 64, 7x7,   3,      1,      1,   1,      tf32,  channels_last,  wgrad\n"
      "fewer, 2, 96, 24, 10x23, 3,      2,      1,   2,      tf32,  channels_last,  wgrad\n"
      "line,  2, 30, 60, 701,   7,      1,      3,   3,      tf32,  channels_first, wgrad\n");
}

// Four groups share each product, and the tiles of a larger image hang over this one's edges.
TEST(ConvSuite, NarrowKeepsANanToItsGroupAndWindow) {
  const std::vector<tools::Workload> rows = tools::parse_table(
      "name,    n, c,  k,  input, filter, pad, groups, layout,        passes\n"
      "planned, 8, 16, 16, 32x32, 3,      1,   4,      channels_last, fwd+dgrad+wgrad\n"
      "small,   2, 16, 16, 1x1,   3,      1,   4,      channels_last, fwd+dgrad+wgrad\n",
      "nan");
  std::vector<Case> cases;
  cases.reserve(3);
  for (std::size_t pass = 0; pass < 3; ++pass) {
    cases.push_back({.name = rows[pass].pass,
                     .call = {rows[3 + pass].problem},
                     .fill = Fill::kGaussian,
                     .seed = pass,
                     .options = {.contain_nan = true, .runtime_shapes = true},
                     .planned = rows[pass].problem,
                     .plant_nan = true,
                     .algorithm = "narrow"});
  }
  run_suite(cases);
}

// No run divides these outputs, and most of x is near an edge, where the runs stick out.
TEST(ConvSuite, DepthwiseKeepsANanToTheTapsThatMeetIt) {
  std::vector<Case> cases;
  for (const tools::Workload& row :
       tools::parse_table("name,  n, c,  k,  input, filter, groups, layout,         passes\n"
                          "last,  8, 16, 16, 17x19, 7,      16,     channels_last,  wgrad\n"
                          "first, 8, 16, 16, 15x17, 5,      16,     channels_first, wgrad\n",
                          "edges")) {
    for (int round = 0; round < 3; ++round) {
      cases.push_back({.name = row.name,
                       .call = {row.problem},
                       .seed = cases.size(),
                       .plant_nan = true,
                       .algorithm = "depthwise"});
    }
  }
  run_suite(cases);
}

TEST(ConvSuite, AwkwardProblems) { run_suite(table_cases("awkward")); }

TEST(ConvSuite, HugeProblems) { run_suite(table_cases("huge"), Coverage::kHuge); }

}  // namespace
}  // namespace kiln::testing
