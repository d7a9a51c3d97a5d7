#include <gtest/gtest.h>

#include <cmath>
#include <functional>

#include "kernels/layers.h"
#include "reference/host_element.h"
#include "verify/expectation.h"
#include "verify/random_problem.h"

// The bounds on a problem's parts admit what a kernel may do, and refuse the likely mistakes.
namespace kiln::conv {
namespace {

using tools::Expectation;
using tools::Fill;
using tools::HostData;
using tools::HostTensor;
using tools::Outputs;

constexpr std::int64_t kChannels = 4, kPixels = 2000;

Problem pointwise_line(DataType type) {
  return testing::Layer{
      .type = type, .x = {1, kChannels, kPixels}, .w = {kChannels, kChannels, 1}, .window = {}};
}

// The output is x, plus `mean`.
HostData copying(Problem problem, double mean = 0, double epsilon = 1e-5) {
  problem.epilogue.bias = true;
  HostData data = HostData::generate({validated(problem), {.gamma = mean, .epsilon = epsilon}},
                                     Fill::kGaussian, 1);
  data.inputs.at(kW).fill(Fill::kIdentity, 0);
  data.inputs.at(kBias).fill(Fill::kOnes, 0);
  return data;
}

void expect_near(const HostTensor& tensor, const std::vector<double>& values) {
  for (std::int64_t i = 0; i < std::ssize(values); ++i)
    EXPECT_NEAR(tensor.at(unravel(i, tensor.layout().shape)), values[i], 1e-6) << "element " << i;
}

// Two channels of two pixels: (1, 3) and (7, 13).
Outputs of_small_output(const std::function<void(Problem&)>& change, double epsilon) {
  Problem problem =
      testing::Layer{.type = DataType::kF32, .x = {1, 2, 2}, .w = {2, 2, 1}, .window = {}};
  change(problem);
  HostData data = copying(problem, 0, epsilon);
  for (const auto& [id, first] : {std::pair{kChannelNormWeight, 2},
                                  {kNormWeight, 2},
                                  {kChannelNormBias, 10},
                                  {kNormBias, 10}}) {
    for (int k = 0; k < 2 && data.inputs.contains(id); ++k) data.inputs.at(id).set({k}, first + k);
  }
  for (int i = 0; i < 4; ++i) data.inputs.at(kX).set({0, i / 2, i % 2}, std::array{1, 3, 7, 13}[i]);
  return data.expected();
}

TEST(ReferenceNorms, GiveStatisticsWorkedByHand) {
  const Outputs outputs =
      of_small_output([](Problem& p) { p.statistics = {.norm_groups = 1, .affine = true}; }, 4);
  expect_near(outputs.at(kMean), {2, 10});
  expect_near(outputs.at(kVariance), {1, 9});
  // Together they have mean 6 and variance 21.
  expect_near(outputs.at(kNextA), {0.4, 0.6});
  expect_near(outputs.at(kNextB), {10 - 2.4, 11 - 3.6});
}

TEST(ReferenceNorms, GiveChannelNormsWorkedByHand) {
  const auto normalized = [](const ChannelNorm& norm, double epsilon) {
    Outputs outputs = of_small_output([&](Problem& p) { p.channel_norm = norm; }, epsilon);
    return std::move(outputs.at(norm.in_place ? kY : kNormalized));
  };
  expect_near(normalized({Norm::kRms}, 11), {1 / 6.0, 0.3, 7 / 6.0, 1.3});
  expect_near(normalized({Norm::kL2}, 10), {0.1, 3 / std::sqrt(178), 0.7, 13 / std::sqrt(178)});
  expect_near(normalized({Norm::kLayer, true, true}, 0), {8, 8, 14, 14});
  expect_near(
      normalized({.norm = Norm::kLayer, .activation = Activation::kRelu, .in_place = true}, 0),
      {0, 0, 1, 1});
}

// The statistics in f32, of the first `pixels` of each channel and by their distances from a pivot.
bool statistics_pass(double mean, bool has_pivot, std::int64_t pixels) {
  Problem problem = pointwise_line(DataType::kF32);
  problem.statistics.emplace();
  const HostData data = copying(problem, mean);
  Outputs outputs = data.expected();
  for (std::int64_t k = 0; k < kChannels; ++k) {
    const auto value = [&](std::int64_t i) { return float(outputs.at(kY).at({0, k, i})); };
    const float pivot = has_pivot ? value(0) : 0, count = static_cast<float>(pixels);
    float sum = 0, squares = 0;
    for (std::int64_t i = 0; i < pixels; ++i) {
      sum += value(i) - pivot;
      squares += (value(i) - pivot) * (value(i) - pivot);
    }
    outputs.at(kMean).set({k}, pivot + sum / count);
    outputs.at(kVariance).set({k}, (squares - sum * sum / count) / count);
  }
  return Expectation(data).check(outputs).ok();
}

TEST(Bounds, OfStatisticsRefusePlainSumsOfSquaresAndAMissingPixel) {
  EXPECT_TRUE(statistics_pass(0, true, kPixels));
  EXPECT_TRUE(statistics_pass(1000, true, kPixels));
  EXPECT_FALSE(statistics_pass(1000, false, kPixels));
  EXPECT_FALSE(statistics_pass(0, true, kPixels - 1));
}

TEST(Bounds, OfEachOutputRefuseAFewUnitsInTheLastPlace) {
  Problem problem = pointwise_line(DataType::kF16);
  problem.channel_norm = {.weight = true, .activation = Activation::kSilu};
  problem.statistics = {.norm_groups = 2, .affine = true};
  const HostData data = copying(problem, 3);
  const Expectation expectation(data);
  EXPECT_TRUE(expectation.check(data.expected()).ok());
  for (const auto& [id, name, tensor] : outputs_of(data.call)) {
    Outputs outputs = data.expected();
    const Dims first = unravel(0, tensor.shape);
    outputs.at(id).set(first, outputs.at(id).at(first) * (1 + 0x1p-9));
    const tools::Verdict verdict = expectation.check(outputs);
    EXPECT_TRUE(verdict.first_wrong.starts_with(std::string(id == kY ? "" : name) + "[0"))
        << name << ": " << verdict.describe();
  }
}

// `prologue` is given a * x + b in f32.
bool prologue_passes(const std::function<double(float)>& prologue) {
  Problem problem = pointwise_line(DataType::kF16);
  problem.prologue = {.a = true, .b = true, .activation = Activation::kSilu};
  const HostData data = HostData::generate({validated(problem)}, Fill::kGaussian, 1);
  HostTensor y(problem.y);
  for (std::int64_t i = 0; i < kPixels * kChannels; ++i) {
    const Dims at = unravel(i, problem.y.shape);
    double sum = 0;
    for (std::int64_t c = 0; c < kChannels; ++c) {
      const auto input = [&](OperandId id, const Dims& index) {
        return static_cast<float>(data.inputs.at(id).at(index));
      };
      sum += input(kW, {at[1], c, 0}) *
             prologue(input(kPrologueA, {c}) * input(kX, {0, c, at[2]}) + input(kPrologueB, {c}));
    }
    y.set(at, sum);
  }
  return Expectation(data).check(y).ok();
}

TEST(Bounds, OfAPrologueAdmitOnlyItsRoundingAndTheSpecialFunctionUnits) {
  const auto silu = [](double v) { return v / (1 + std::exp(-v)); };
  const auto half = [](double v) { return round_to(DataType::kF16, v); };
  EXPECT_TRUE(prologue_passes([&](float v) { return half(silu(v) * (1 + 9e-6)); }));
  EXPECT_FALSE(prologue_passes([&](float v) { return half(silu(v) * (1 + 1e-4)); }));
  EXPECT_FALSE(prologue_passes([&](float v) { return half(silu(half(v))); }));
  EXPECT_FALSE(prologue_passes(silu));
}

TEST(Bounds, AdmitAFoldedFilterOnlyWhereThatIsAllowed) {
  const Problem problem = testing::Layer{.type = DataType::kBF16,
                                         .x = {1, 1, 200},
                                         .w = {8, 1, 2},
                                         .window = {.stride = {2}, .upsample = {2}}};
  const HostData data = HostData::generate({validated(problem)}, Fill::kGaussian, 1);
  const auto passes = [&](double gain, Accuracy accuracy) {
    HostTensor y(problem.y);
    for (std::int64_t i = 0; i < problem.y.shape.product(); ++i) {
      const Dims at = unravel(i, problem.y.shape);
      const double taps =
          data.inputs.at(kW).at({at[1], 0, 0}) + data.inputs.at(kW).at({at[1], 0, 1});
      y.set(at, gain * round_to(DataType::kBF16, taps) * data.inputs.at(kX).at({0, 0, at[2]}));
    }
    return Expectation(data).check(y, accuracy).ok();
  };
  EXPECT_FALSE(passes(1, {}));
  EXPECT_TRUE(passes(1, {.folded_filter = true}));
  EXPECT_FALSE(passes(1.02, {.folded_filter = true}));
}

TEST(Bounds, OfANormInPlaceHoldForSampledPixels) {
  Problem problem = pointwise_line(DataType::kF16);
  problem.channel_norm = {.norm = Norm::kLayer, .in_place = true};
  const HostData data = copying(problem);
  const Expectation expectation(data, 0);
  Outputs outputs = data.expected();
  EXPECT_EQ(expectation.check(outputs).checked, Expectation::kSamples);
  EXPECT_TRUE(expectation.check(outputs).ok());
  outputs.at(kY).set({0, 2, 0}, outputs.at(kY).at({0, 2, 0}) + 0.004);
  EXPECT_EQ(expectation.check(outputs).wrong, 1);
}

TEST(Bounds, ShowASmallErrorInEachOutputOfTraining) {
  Problem problem = testing::Layer{
      .pass = Pass::kBackwardData, .type = DataType::kF32, .x = {2, 4, 9}, .w = {3, 4, 2}};
  problem.derivative = {Activation::kSilu, false, true, Per::kImageAndChannel, 2, true, true};
  problem.norm_backward = NormBackward{};
  const HostData data = HostData::generate({validated(problem)}, Fill::kGaussian, 1);
  const Expectation expectation(data);
  EXPECT_TRUE(expectation.check(data.expected()).ok());
  for (const auto& [id, name, tensor] : outputs_of(data.call)) {
    Outputs outputs = data.expected();
    const Dims first = Dims::filled(tensor.shape.size(), 0);
    outputs.at(id).set(first, outputs.at(id).at(first) + 1e-3);
    EXPECT_FALSE(expectation.check(outputs).ok()) << name;
  }
}

// The GPU suite relies on this: a bound that fell back on a tolerance would prove less.
TEST(Bounds, AreZeroForIntegersThroughAPrologueAndResampling) {
  int checked = 0;
  for (std::uint64_t seed = 0; checked < 200; ++seed) {
    tools::Dice dice(seed);
    const tools::Parts parts = random_parts(dice);
    const tools::Call call = random_call(dice, random_kind(dice), true, parts);
    if (tools::multiply_adds(call.problem) > 1e5) continue;
    ++checked;
    const HostData data = HostData::generate(call, Fill::kIntegers, seed);
    const tools::Verdict verdict =
        Expectation(data).check(data.expected(), {.folded_filter = true});
    ASSERT_TRUE(verdict.ok()) << describe(call.problem) << verdict.describe();
    const bool has_norm =
        parts.channel_norm || parts.statistics || parts.derivative || parts.norm_backward;
    ASSERT_TRUE(verdict.exact || has_norm) << describe(call.problem);
  }
}

}  // namespace
}  // namespace kiln::conv
