#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <csignal>
#include <cstring>
#include <set>

#include "formats/table.h"
#include "kiln/error.h"
#include "reference/host_element.h"
#include "verify/expectation.h"
#include "verify/random_problem.h"
#include "verify/supervisor.h"

namespace kiln::tools {
namespace {

HostData data_for(const std::string& row, Fill fill) {
  const std::string table = "n,c,k,input,filter,dtype,passes\n" + row;
  return HostData::generate({parse_table(table, "test").at(0).problem}, fill, 1);
}

HostTensor right_output(const HostData& data) {
  HostTensor output(output_of(data.call).tensor);
  data.reference().write(output.data());
  return output;
}

// A 1-D pointwise convolution as a kernel might compute it, a term at a time.
template <class Step>
Verdict verdict_on(const std::string& dtype, Step step) {
  const HostData data = data_for("1,2048,16,24,1," + dtype + ",fwd", Fill::kGaussian);
  HostTensor y(data.call.problem.y);
  for (std::int64_t position = 0; position < y.layout().shape.product(); ++position) {
    const Dims at = conv::unravel(position, y.layout().shape);
    float sum = 0;
    for (std::int64_t c = 0; c < 2048; ++c) {
      sum = step(sum, static_cast<float>(data.inputs.at(conv::kX).at({0, c, at[2]})),
                 static_cast<float>(data.inputs.at(conv::kW).at({at[1], c, 0})));
    }
    y.set(at, sum);
  }
  return Expectation(data).check(y);
}

float in_fp32(float sum, float x, float w) { return sum + x * w; }
float in_fp16(float sum, float x, float w) {
  return static_cast<float>(conv::round_to(DataType::kF16, sum + x * w));
}
float in_tf32(float sum, float x, float w) {
  const auto cut = [](float v) {
    return std::bit_cast<float>(std::bit_cast<unsigned>(v) & ~0x1fffU);
  };
  return sum + cut(x) * cut(w);
}

TEST(Tolerance, AdmitsOnlyTheSumOrWhatANanBecomesWhereOneMeetsPadding) {
  for (const bool propagates : {true, false}) {
    const std::string table = "n,c,k,input,filter,pad,dtype,passes\n1,1,1,5,3,1,f32,fwd";
    conv::Problem problem = parse_table(table, "test").at(0).problem;
    problem.epilogue.propagate_nan = propagates;
    HostData data = HostData::generate({problem}, Fill::kOnes, 1);
    data.inputs.at(conv::kW).set({0, 0, 0}, NAN);
    const auto admits = [&](double first) {
      HostTensor y = right_output(data);
      y.set({0, 0, 0}, first);
      return Expectation(data).check(y).ok();
    };
    EXPECT_TRUE(admits(2));
    EXPECT_EQ(admits(NAN), propagates);
    EXPECT_EQ(admits(0), !propagates);
    EXPECT_FALSE(admits(3));
    EXPECT_FALSE(admits(HUGE_VAL));
  }
}

TEST(Tolerance, AdmitsTheArithmeticThatIsAllowed) {
  for (const char* dtype : {"f16", "bf16", "f32"})
    EXPECT_TRUE(verdict_on(dtype, in_fp32).ok()) << dtype;
  EXPECT_TRUE(verdict_on("tf32", in_tf32).ok());
}

TEST(Tolerance, RefusesNarrowerArithmetic) {
  EXPECT_FALSE(verdict_on("f16", in_fp16).ok());
  EXPECT_FALSE(verdict_on("f32", in_tf32).ok());
  EXPECT_FALSE(verdict_on("f64", in_fp32).ok());
}

TEST(Expectation, IsExactOnSmallIntegersAndNamesTheFirstBadIndex) {
  const HostData data = data_for("2,8,4,6x5,3,f32,fwd_bias_relu", Fill::kIntegers);
  const Expectation expectation(data);
  HostTensor y = right_output(data);
  EXPECT_EQ(expectation.check(y).describe(), "96 outputs equal the reference");
  for (const Dims& index : {Dims{1, 0, 0, 0}, Dims{0, 3, 1, 2}}) {
    y.set(index, std::nextafter(static_cast<float>(y.at(index)), 1e9F));
  }
  const Verdict verdict = expectation.check(y);
  EXPECT_EQ(verdict.wrong, 2);
  EXPECT_TRUE(verdict.first_wrong.starts_with("[0, 3, 1, 2] is")) << verdict.first_wrong;
}

TEST(Expectation, FindsAnUnwrittenOutputThatWasNotSampled) {
  const HostData data = data_for("2,2,16,40x30,1,f16,fwd", Fill::kGaussian);
  const Expectation expectation(data, 0);
  HostTensor y = right_output(data);
  EXPECT_TRUE(expectation.check(y).ok());
  EXPECT_EQ(expectation.check(y).checked, Expectation::kSamples);
  const Dims index{1, 7, 19, 12};
  ASSERT_EQ(std::ranges::count(sample_indices(y.layout().shape, Expectation::kSamples), index), 0);
  y.set(index, std::nan(""));
  EXPECT_TRUE(expectation.check(y).first_wrong.starts_with("[1, 7, 19, 12] is nan"));
}

TEST(Expectation, FindsAWriteBetweenTheElements) {
  HostData data = data_for("1,1,2,3,1,f32,fwd", Fill::kOnes);
  data.call.problem.y.strides = {8, 4, 1};
  HostTensor y = right_output(data);
  EXPECT_TRUE(Expectation(data).check(y).ok());
  y.set({0, 0, 3}, 1);
  EXPECT_EQ(Expectation(data).check(y).describe(),
            "wrote between the output's elements, at byte 12");
}

TEST(Expectation, AnFftMayBeInexactButNotByMuch) {
  const HostData data = data_for("1,1,1,3000,2048,f32,fwd", Fill::kGaussian);
  const auto passes = [&](double error) {
    HostTensor y = right_output(data);
    for (std::int64_t i = 0; i < y.layout().shape[2]; ++i)
      y.set({0, 0, i}, y.at({0, 0, i}) + error);
    return Expectation(data).check(y, {.normwise = true}).ok();
  };
  // The outputs reach about 150.
  EXPECT_TRUE(passes(5e-5));
  EXPECT_FALSE(passes(1e-3));
}

TEST(Expectation, AnFftsErrorMustSuitEachWindow) {
  HostData data = data_for("1,1,1,3000,513,f32,fwd", Fill::kGaussian);
  for (std::int64_t i = 0; i < 513; ++i) data.inputs.at(conv::kX).set({0, 0, i}, 0);
  HostTensor y = right_output(data);
  y.set({0, 0, 1}, y.at({0, 0, 1}) + 1e-9);
  EXPECT_TRUE(Expectation(data).check(y, {.normwise = true}).ok());
  y.set({0, 0, 0}, 1e-9);
  EXPECT_FALSE(Expectation(data).check(y, {.normwise = true}).ok());
}

TEST(Expectation, KnowsWhenItProvesNothing) {
  EXPECT_TRUE(Expectation(data_for("1,4,4,9,3,f16,fwd", Fill::kZeros)).all_zero());
  EXPECT_FALSE(Expectation(data_for("1,4,4,9,3,f16,fwd", Fill::kIntegers)).all_zero());
}

TEST(Samples, AreDistinctAndCoverCornersAndBorders) {
  const Dims shape{4, 64, 500, 300};
  const std::vector<Dims> samples = sample_indices(shape, 4096);
  EXPECT_EQ(samples.size(), 4096);
  EXPECT_EQ(std::ranges::adjacent_find(samples), samples.end());
  for (const Dims& corner : {Dims{0, 0, 0, 0}, Dims{3, 0, 499, 0}, Dims{3, 63, 499, 299}}) {
    EXPECT_EQ(std::ranges::count(samples, corner), 1);
  }
  EXPECT_GT(std::ranges::count_if(samples, [](const Dims& at) { return at[3] == 299; }), 200);
  EXPECT_EQ(sample_indices({4097}, 4096).size(), 4096);
}

TEST(Fills, HaveTheirDistributionsAndFollowTheSeed) {
  const conv::Tensor layout{DataType::kBF16, {100'000}, {1}};
  HostTensor a(layout);
  HostTensor b(layout);
  for (const auto& [fill, variance] : {std::pair{Fill::kGaussian, 1.0}, {Fill::kIntegers, 2.0}}) {
    a.fill(fill, 1);
    double sum = 0;
    double squares = 0;
    for (std::int64_t i = 0; i < 100'000; ++i) {
      sum += a.at({i});
      squares += a.at({i}) * a.at({i});
    }
    EXPECT_NEAR(sum / 1e5, 0, 0.02);
    EXPECT_NEAR(squares / 1e5, variance, 0.03);
    for (const int seed : {1, 2}) {
      b.fill(fill, seed);
      EXPECT_EQ(std::memcmp(a.data(), b.data(), a.bytes()) == 0, seed == 1);
    }
  }
  a.fill(Fill::kSequential, 0);
  EXPECT_EQ(a.at({259}), 3);
}

TEST(Fills, AnIdentityFilterCopiesItsInput) {
  const HostData data = data_for("1,3,3,8,3,f16,fwd", Fill::kIdentity);
  const HostTensor y = right_output(data);
  for (std::int64_t i = 0; i < 18; ++i) {
    EXPECT_EQ(y.at({0, i / 6, i % 6}), data.inputs.at(conv::kX).at({0, i / 6, i % 6 + 1}));
  }
}

// The GPU suite relies on this: an "exact" problem that fell back on a tolerance would prove less.
TEST(RandomProblems, AreValidVariedAndExactWhenAsked) {
  std::set<std::string> kinds;
  int exact = 0;
  int checked = 0;
  for (std::uint64_t seed = 0; seed < 3000; ++seed) {
    Dice dice(seed);
    const Call call = random_call(dice, random_kind(dice), true);
    const conv::Problem& problem = call.problem;
    kinds.insert(std::string(to_string(problem.pass)).append(to_string(problem.y.type)) +
                 std::to_string(problem.y.shape.size()));
    if (multiply_adds(problem) > 1e5) continue;
    const HostData data = HostData::generate(call, Fill::kIntegers, seed);
    const Verdict verdict = Expectation(data).check(right_output(data));
    ASSERT_TRUE(verdict.ok()) << describe(problem) << verdict.describe();
    exact += verdict.exact ? 1 : 0;
    ++checked;
  }
  EXPECT_GE(kinds.size(), 4 * 4 * 3 - 2);
  EXPECT_GT(checked, 300);
  EXPECT_EQ(exact, checked);
}

TEST(Supervisor, GoesOnAfterACrashAHangAndAnAbandonedItem) {
  std::vector<std::string> events;
  supervise({
      .items = 5,
      .work =
          [](Worker& worker, const std::vector<std::size_t>& items) {
            for (const std::size_t item : items) {
              worker.begin_step(item, "step");
              if (item == 1) raise(SIGKILL);
              if (item == 2) pause();
              if (item == 3) worker.abandon("gave up");
              worker.end_step();
              worker.report(item, "done");
              worker.finish(item);
            }
          },
      .on_report =
          [&](std::size_t item, std::string_view text) {
            events.push_back(std::to_string(item).append(text));
          },
      .on_lost =
          [&](std::size_t item, std::string_view, std::string_view cause) {
            events.push_back(std::to_string(item).append(cause));
          },
      .timeout = std::chrono::seconds(1),
  });
  EXPECT_EQ(events, (std::vector<std::string>{"0done", "1the process died: Killed",
                                              "2no result within 1 s", "3gave up", "4done"}));
}

TEST(Supervisor, AFailureOutsideAStepEndsTheRun) {
  EXPECT_THROW(
      supervise({.items = 1, .work = [](auto&, auto&) { throw std::runtime_error("no"); }}), Error);
}

}  // namespace
}  // namespace kiln::tools
