#include "reference/reference.h"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <numeric>

#include "kiln/error.h"
#include "reference/host_element.h"
#include "verify/random_problem.h"

namespace kiln::conv {
namespace {

using tools::Fill;
using tools::HostData;
using tools::HostTensor;
using Values = std::vector<double>;

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

Tensor doubles(const Dims& shape) { return {DataType::kF64, shape}; }

Values compute(const Problem& problem, const std::map<OperandId, Values>& operands,
               const Scalars& scalars = {}, const Scalars& second = {}) {
  ReferenceInputs inputs{.scalars = scalars, .second = second};
  for (const auto& [id, values] : operands) inputs.operands[id] = values.data();
  Values result;
  for (const ReferenceValue& value : Reference(problem, inputs).all())
    result.push_back(value.value);
  return result;
}

Problem line(Pass pass, std::int64_t x, std::int64_t w, const Window& window = {}) {
  return {pass, doubles({1, 1, x}), doubles({1, 1, w}),
          doubles(output_shape({1, 1, x}, {1, 1, w}, window)), window};
}

TEST(Reference, GivesSumsWorkedByHand) {
  const Values x = {1, 2, 3, 4, 5};
  const Values w = {1, 10};
  const auto forward = [&](const Window& window) {
    return compute(line(Pass::kForward, 5, 2, window), {{kX, x}, {kW, w}});
  };
  EXPECT_EQ(forward({}), (Values{21, 32, 43, 54}));
  EXPECT_EQ(forward({.flip = true}), (Values{12, 23, 34, 45}));
  EXPECT_EQ(forward({.dilation = {3}}), (Values{41, 52}));
  EXPECT_EQ(forward({.stride = {2}, .pad_low = {1}, .pad_high = {2}}), (Values{10, 32, 54, 0}));

  const Window strided{.stride = {3}};
  EXPECT_EQ(compute(line(Pass::kBackwardData, 6, 2, strided), {{kDy, {1, 2}}, {kW, w}}),
            (Values{1, 10, 0, 2, 20, 0}));
  EXPECT_EQ(compute(line(Pass::kBackwardFilter, 5, 2, strided), {{kX, x}, {kDy, w}}),
            (Values{41, 52}));
  EXPECT_EQ(
      compute({.pass = Pass::kBackwardBias, .y = doubles({2, 2, 1})}, {{kDy, {1, 2, 30, 40}}}),
      (Values{31, 42}));
}

TEST(Reference, LeavesOpenOnlyTheSumsWhereANanMeetsPadding) {
  const Values ones(5, 1), spoiled = {kNan, 1, 1};
  const auto kinds = [&](Pass pass, OperandId source, OperandId other, const Window& window) {
    const ReferenceInputs inputs{.operands = {{source, ones.data()}, {other, spoiled.data()}}};
    std::string text;
    for (const ReferenceValue& each : Reference(line(pass, 5, 3, window), inputs).all())
      text += std::isnan(each.value) ? 'N' : each.with_padding ? '?' : '.';
    return text;
  };
  const Window strided{.stride = {2}, .pad_low = {1}};
  EXPECT_EQ(kinds(Pass::kForward, kX, kW, strided), "?NN");
  EXPECT_EQ(kinds(Pass::kBackwardFilter, kX, kDy, strided), "?NN");
  EXPECT_EQ(kinds(Pass::kBackwardData, kDy, kW, {.stride = {2}}), "N.N.?");
}

TEST(Reference, UpsamplesAndThenPads) {
  const auto padded = [](Padding padding, std::int64_t upsample = 1) {
    const Window window{
        .pad_low = {2}, .pad_high = {1}, .padding = padding, .upsample = {upsample}};
    return compute(line(Pass::kForward, 3, 1, window), {{kX, {1, 2, 3}}, {kW, {1}}});
  };
  EXPECT_EQ(padded(Padding::kReflect), (Values{3, 2, 1, 2, 3, 2}));
  EXPECT_EQ(padded(Padding::kReplicate), (Values{1, 1, 1, 2, 3, 3}));
  EXPECT_EQ(padded(Padding::kCircular), (Values{2, 3, 1, 2, 3, 1}));
  EXPECT_EQ(padded(Padding::kZeros, 2), (Values{0, 0, 1, 1, 2, 2, 3, 3, 0}));
  EXPECT_EQ(padded(Padding::kReflect, 2), (Values{2, 1, 1, 1, 2, 2, 3, 3, 3}));
}

TEST(Reference, AppliesThePrologueToTheSourceAndNotToItsPadding) {
  const auto run = [](Pass pass, Per per, std::map<OperandId, Values> operands) {
    Problem problem{pass, doubles({2, 1, 1}), doubles({1, 1, 1}), doubles({2, 1, 2}),
                    Window{.pad_low = {1}, .pad_high = {0}}};
    problem.prologue = {.a = true, .b = true, .per = per, .activation = Activation::kRelu};
    operands.insert({{kPrologueA, {2, -1}}, {kPrologueB, {10, 3}}});
    return compute(problem, operands);
  };
  const Values x = {1, 5}, dy = {100, 1, 100, 2};
  EXPECT_EQ(run(Pass::kForward, Per::kChannel, {{kX, x}, {kW, {1}}}), (Values{0, 12, 0, 20}));
  EXPECT_EQ(run(Pass::kForward, Per::kImageAndChannel, {{kX, x}, {kW, {1}}}),
            (Values{0, 12, 0, 0}));
  EXPECT_EQ(run(Pass::kBackwardData, Per::kImageAndChannel, {{kDy, dy}, {kW, {1}}}),
            (Values{12, 1}));
  EXPECT_EQ(run(Pass::kBackwardFilter, Per::kChannel, {{kX, x}, {kDy, dy}}), (Values{12 + 40}));
}

TEST(Reference, AppliesTheEpilogueInItsOrder) {
  Problem problem{Pass::kForward, doubles({1, 1, 1}), doubles({2, 1, 1}), doubles({1, 2, 1})};
  problem.epilogue = {
      .bias = true, .scale = true, .residual = problem.y, .activation = Activation::kRelu};
  const std::map<OperandId, Values> operands = {
      {kX, {3}}, {kW, {5, -5}}, {kScale, {7, 1}}, {kBias, {1000, 1}}, {kZ, {10, 1}}};
  EXPECT_EQ(compute(problem, operands), (Values{105 + 10 + 1000, 0}));
  EXPECT_EQ(compute(problem, operands, {.alpha = 2, .beta = 3, .gamma = 4}),
            (Values{210 + 30 + 4000, 0}));
  problem.epilogue.residual_after_activation = true;
  EXPECT_EQ(compute(problem, operands, {.beta = -200}), (Values{105 + 1000 - 2000, -200}));
}

TEST(Reference, ReadsTheOldOutputOnlyWithBeta) {
  const std::map<OperandId, Values> operands = {{kX, {2, 3}}, {kW, {5}}, {kY, {1, kNan}}};
  EXPECT_EQ(compute(line(Pass::kForward, 2, 1), operands), (Values{10, 15}));
  const Values sums = compute(line(Pass::kForward, 2, 1), operands, {.beta = 2});
  EXPECT_EQ(sums[0], 12);
  EXPECT_TRUE(std::isnan(sums[1]));
}

TEST(Reference, KnowsEachActivation) {
  const std::map<Activation, Values> expected = {
      {Activation::kRelu, {0, 7, 0}},
      {Activation::kClippedRelu, {0, 6, 0}},
      {Activation::kLeakyRelu, {-0.01, 7, 0}},
      {Activation::kElu, {-0.6321205588, 7, 0}},
      {Activation::kSigmoid, {0.2689414214, 0.9990889488, 0.5}},
      {Activation::kTanh, {-0.7615941560, 0.9999983369, 0}},
      {Activation::kGelu, {-0.1586552539, 7, 0}},
      {Activation::kSilu, {-0.2689414214, 6.9936226416, 0}}};
  for (const auto& [activation, values] : expected) {
    SCOPED_TRACE(to_string(activation));
    Problem problem = line(Pass::kForward, 3, 1);
    problem.epilogue.activation = activation;
    EXPECT_TRUE(std::isnan(compute(problem, {{kX, {-1, 7, kNan}}, {kW, {1}}})[2]));
    problem.epilogue.propagate_nan = false;
    const Values got = compute(problem, {{kX, {-1, 7, kNan}}, {kW, {1}}});
    for (std::size_t i = 0; i < got.size(); ++i) EXPECT_NEAR(got[i], values[i], 1e-9);
  }
}

TEST(Reference, RefusesExpressionsAndMissingOperands) {
  Problem problem = line(Pass::kForward, 1, 1);
  EXPECT_THROW(compute(problem, {{kX, {1}}}), Error);
  problem.epilogue = {.activation = Activation::kExpression, .expression = "v"};
  EXPECT_THROW(compute(problem, {{kX, {1}}, {kW, {1}}}), Error);
}

// The definition, as plainly as it can be written.
double plain_forward(const HostData& data, const Dims& at) {
  const Problem& problem = data.call.problem;
  const Window& window = problem.window;
  const auto mode = static_cast<std::size_t>(window.padding);
  Dims taps = problem.w.shape;
  taps[0] = 1;
  double sum = 0;
  for (std::int64_t position = 0; position < taps.product(); ++position) {
    Dims w = unravel(position, taps);
    w[0] = at[1];
    Dims x{at[0], at[1] / (problem.w.shape[0] / window.groups) * taps[1] + w[1]};
    bool inside = true;
    for (std::size_t i = 2; i < taps.size(); ++i) {
      const std::int64_t tap = window.flip ? taps[i] - 1 - w[i] : w[i];
      const std::int64_t size = problem.x.shape[i] * window.upsample[i - 2];
      std::int64_t p =
          at[i] * window.stride[i - 2] + tap * window.dilation[i - 2] - window.pad_low[i - 2];
      if (p < 0) p = std::array{p, -p, std::int64_t{0}, p + size}[mode];
      if (p >= size) p = std::array{p, 2 * size - 2 - p, size - 1, p - size}[mode];
      inside = inside && p >= 0 && p < size;
      x.push_back(p / window.upsample[i - 2]);
    }
    if (inside) sum += data.inputs.at(kX).at(x) * data.inputs.at(kW).at(w);
  }
  return sum;
}

// A random convolution with no epilogue, whose tensors any pass may write.
Problem bare_problem(std::uint64_t seed) {
  tools::Dice dice(seed);
  for (;;) {
    const tools::Parts parts{.padding = dice.percent(40), .upsample = dice.percent(30)};
    Problem problem = tools::random_call(dice, tools::ProblemKind::kAnything, true, parts).problem;
    if (problem.pass == Pass::kBackwardBias || tools::multiply_adds(problem) > 3e5) continue;
    problem.epilogue = {};
    problem.w.type = problem.x.type;
    try {
      for (const Pass pass : {Pass::kBackwardData, Pass::kBackwardFilter, Pass::kForward}) {
        problem.pass = pass;
        problem = validated(problem);
      }
      return problem;
    } catch (const Error&) {
      continue;  // a broadcast tensor can't be an output
    }
  }
}

TEST(Reference, AgreesWithTheDefinitionOnRandomProblems) {
  for (std::uint64_t seed = 0; seed < 200; ++seed) {
    const HostData data = HostData::generate({bare_problem(seed)}, Fill::kIntegers, seed);
    const std::vector<ReferenceValue> values = data.reference().all();
    for (std::size_t i = 0; i < values.size(); i += 1 + values.size() / 40) {
      const Dims index = unravel(static_cast<std::int64_t>(i), data.call.problem.y.shape);
      ASSERT_EQ(values[i].value, plain_forward(data, index)) << describe(data.call.problem);
      ASSERT_EQ(values[i].error, 0);
      ASSERT_EQ(data.reference().at({&index, 1})[0].value, values[i].value);
    }
  }
}

// <conv(x, w), dy> = <x, dgrad(dy, w)> = <w, wgrad(x, dy)>, exactly on integers.
TEST(Reference, PassesAreAdjoint) {
  int informative = 0;
  for (std::uint64_t seed = 1000; seed < 1400; ++seed) {
    Problem problem = bare_problem(seed);
    std::map<OperandId, HostTensor> tensors;
    ReferenceInputs inputs;
    for (const auto& [id, layout] : {std::pair{kX, problem.x}, {kW, problem.w}, {kY, problem.y}}) {
      HostTensor& tensor = tensors.emplace(id, layout).first->second;
      tensor.fill(Fill::kIntegers, seed * 256 + id);
      inputs.operands[id] = tensor.data();
    }
    const auto inner_product = [&](Pass pass) {
      problem.pass = pass;
      const HostTensor& other = tensors.at(output_id(pass));
      double sum = 0;
      std::int64_t position = 0;
      for (const ReferenceValue& value : Reference(problem, inputs).all()) {
        sum += value.value * other.at(unravel(position++, other.layout().shape));
      }
      return sum;
    };
    const double forward = inner_product(Pass::kForward);
    ASSERT_EQ(inner_product(Pass::kBackwardData), forward) << describe(problem);
    ASSERT_EQ(inner_product(Pass::kBackwardFilter), forward) << describe(problem);
    informative += forward != 0 ? 1 : 0;
  }
  EXPECT_GT(informative, 300);
}

TEST(Reference, APairRoundsTheTensorInBetween) {
  const Tensor one{DataType::kBF16, {1, 1, 1}};
  Problem problem{Pass::kForward, one, one, one, {}, {.bias = true}};
  problem.second = {one, one, {}, {.bias = true}};
  HostData data =
      HostData::generate({validated(problem), {.alpha = 256}, {.gamma = -256}}, Fill::kOnes, 0);
  // 257 needs nine bits, and bf16 has eight.
  EXPECT_EQ(data.reference().all()[0].value, 0);
  data.call.scalars.alpha = 255.0;
  data.call.second.gamma = -250;
  EXPECT_EQ(data.reference().all()[0].value, 6);
}

TEST(HostElement, SixteenBitValuesRoundTripAndTieToEven) {
  for (const DataType type : {DataType::kF16, DataType::kBF16}) {
    for (std::uint16_t bits = 0; std::isfinite(load_element(type, &bits, 0)); ++bits) {
      const std::uint16_t next = bits + 1;
      const double low = load_element(type, &bits, 0);
      const double high = load_element(type, &next, 0);
      ASSERT_EQ(round_to(type, -low), -low);
      if (std::isinf(high)) continue;
      const double tie = (low + high) / 2;
      ASSERT_EQ(round_to(type, tie), bits % 2 == 0 ? low : high);
      ASSERT_EQ(round_to(type, std::nextafter(tie, low)), low);
      ASSERT_EQ(round_to(type, std::nextafter(tie, high)), high);
    }
    EXPECT_TRUE(std::isnan(round_to(type, kNan)));
    EXPECT_TRUE(std::isinf(round_to(type, 1e300)));
    EXPECT_EQ(round_to(type, 1e-300), 0);
  }
  EXPECT_EQ(static_cast<double>(Half{0x3c00}), 1);
  EXPECT_EQ(static_cast<double>(Half{0x0001}), 0x1p-24);
  EXPECT_EQ(round_to(DataType::kF16, 65519), 65504);
  EXPECT_TRUE(std::isinf(round_to(DataType::kF16, 65520)));
}

}  // namespace
}  // namespace kiln::conv
