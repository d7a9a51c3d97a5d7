#include <gmock/gmock.h>

#include <cmath>
#include <functional>
#include <set>

#include "kernels/layers.h"
#include "reference/host_element.h"
#include "verify/expectation.h"

// Which 8-bit problems are valid, and what the reference makes of them.
namespace kiln::conv {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using enum DataType;

Problem typed(DataType source, DataType filter, DataType output, Pass pass = Pass::kForward) {
  Problem problem = testing::Layer{.pass = pass, .x = {1, 2, 6}, .w = {2, 2, 1}, .window = {}};
  (pass == Pass::kBackwardData ? problem.y : problem.x).type = source;
  (pass == Pass::kBackwardData ? problem.x : problem.y).type = output;
  problem.w.type = filter;
  return problem;
}

std::string why_invalid(const Problem& problem) {
  return testing::error_of([&] { validated(problem); });
}

TEST(QuantizedValidation, TakesTheDocumentedTypesAndNamesAnyOther) {
  constexpr std::array kTypes{kU8, kI8, kI16, kI32, kF16, kBF16, kF32, kF64, kE4M3, kE5M2};
  const Dims counts{2, kTypes.size(), kTypes.size(), kTypes.size()};
  for (std::int64_t i = 0; i < counts.product(); ++i) {
    const Dims pick = unravel(i, counts);
    const DataType source = kTypes[pick[1]], filter = kTypes[pick[2]], output = kTypes[pick[3]];
    const auto is_any = [](DataType type, std::initializer_list<DataType> types) {
      return std::ranges::count(types, type) > 0;
    };
    const bool integers = source == kI8 && filter == kI8;
    const bool valid =
        integers || (is_any(source, {kE4M3, kE5M2}) && filter == kE4M3)
            ? is_any(output, {kF32, kF16, kBF16, kE4M3, kI8}) || (integers && output == kI32)
            : is_any(source, {kF16, kBF16, kF32, kF64}) && filter == source && output == source;
    const Problem problem = typed(source, filter, output, static_cast<Pass>(pick[0]));
    const std::string why = why_invalid(problem);
    ASSERT_EQ(why == "no error", valid) << describe(problem) << ": " << why;
    const auto names = [&](const std::string& field, const Tensor& tensor) {
      return why.find(field + ".type is " + std::string(to_string(tensor.type))) != why.npos;
    };
    ASSERT_TRUE(valid || names("x", problem.x) || names("w", problem.w) || names("y", problem.y))
        << describe(problem) << ": " << why;
  }
  EXPECT_THAT(why_invalid(typed(kE4M3, kI8, kF16)), AllOf(HasSubstr("i8"), HasSubstr("x of e4m3")));
  EXPECT_THAT(why_invalid(typed(kF16, kE4M3, kF16)), HasSubstr("w.type is e4m3, but x is f16"));
}

TEST(QuantizedValidation, NamesThePartThat8BitsDoNotTake) {
  const auto why = [](DataType output, const std::function<void(Problem&)>& change) {
    Problem problem = typed(kI8, kI8, output);
    change(problem);
    return why_invalid(problem);
  };
  EXPECT_THAT(why(kF16, [](Problem& p) { p.prologue = {.a = true}; }), HasSubstr("prologue is"));
  EXPECT_THAT(why(kF16, [](Problem& p) { p.second = {p.w, p.y}; }), HasSubstr("second is"));
  EXPECT_THAT(why(kF16, [](Problem& p) { p.derivative = {.activation = Activation::kRelu}; }),
              HasSubstr("derivative is"));
  EXPECT_THAT(why(kI8, [](Problem& p) { p.channel_norm.emplace(); }), HasSubstr("output of i8"));
  EXPECT_THAT(why(kI8, [](Problem& p) { p.epilogue.vector_type = kF16; }), HasSubstr("be f32"));
  EXPECT_THAT(why(kF16, [](Problem& p) { p.epilogue.residual = p.x; }), HasSubstr("type is i8"));
  EXPECT_THAT(why(kI32, [](Problem& p) { p.epilogue.bias = true; }), HasSubstr("bare sum"));
  EXPECT_THAT(why(kI32, [](Problem& p) { p.quantization.amax = true; }), HasSubstr("bare sum"));
  EXPECT_THAT(why(kI8, [](Problem& p) { p.pass = Pass::kBackwardFilter; }),
              HasSubstr("type is i8"));
  Problem halves = typed(kF16, kF16, kF16);
  halves.quantization.source_scale = true;
  EXPECT_THAT(why_invalid(halves), HasSubstr("aren't of 8 bits"));
}

// 2^17 products of -128 and -128 are one more than i32 holds.
TEST(QuantizedValidation, RefusesASumThatCouldOverflow) {
  const auto why = [](DataType type, std::int64_t terms) {
    return why_invalid(
        testing::Layer{.type = type, .x = {1, terms, 1}, .w = {1, terms, 1}, .window = {}});
  };
  EXPECT_EQ(why(kI8, (1 << 17) - 1), "no error");
  EXPECT_THAT(why(kI8, 1 << 17), HasSubstr("131072 terms"));
  EXPECT_EQ(why(kE4M3, 1 << 17), "no error");
}

// Tuning records go by the description.
TEST(QuantizedValidation, EachTypeAndScaleIsDescribedApart) {
  std::vector<Problem> problems{typed(kE4M3, kE4M3, kF16), typed(kE5M2, kE4M3, kF16),
                                typed(kI8, kI8, kF16), typed(kI8, kI8, kI8)};
  for (const Quantization& scales : {Quantization{.source_scale = true},
                                     {.filter_scale = FilterScale::kTensor},
                                     {.filter_scale = FilterScale::kChannel},
                                     {.residual_scale = true},
                                     {.output_scale = true},
                                     {.amax = true}}) {
    problems.push_back(problems.front());
    problems.back().quantization = scales;
  }
  std::set<std::string> lines;
  for (const Problem& problem : problems) lines.insert(describe(validated(problem)));
  EXPECT_EQ(lines.size(), problems.size());
}

TEST(QuantizedReference, RoundsTiesToEvenAndSaturates) {
  for (const auto& [type, value, rounded] : {std::tuple{kI8, 2.5, 2.0},
                                             {kI8, -3.5, -4},
                                             {kI8, 127.5, 127},
                                             {kI8, -HUGE_VAL, -128},
                                             {kI8, NAN, 0},
                                             {kE4M3, 17, 16},
                                             {kE4M3, 19, 20},
                                             {kE4M3, 0x1p-10, 0},
                                             {kE4M3, 0x3p-10, 0x1p-8},
                                             {kE4M3, 480, 448},
                                             {kE4M3, -HUGE_VAL, -448},
                                             {kE5M2, 9, 8},
                                             {kE5M2, 11, 12}}) {
    EXPECT_EQ(round_to(type, value), rounded) << value << " in " << to_string(type);
  }
  EXPECT_TRUE(std::isnan(round_to(kE4M3, NAN)));
}

// Every sum is 2.
tools::HostData scaled_ones() {
  Problem problem = typed(kI8, kI8, kI8);
  problem.epilogue = {.bias = true, .residual = problem.y};
  problem.quantization = {true, FilterScale::kChannel, true, true, true};
  tools::HostData data = tools::HostData::generate(
      {validated(problem), {.alpha = 3, .beta = 2, .output_scale = 0.5}}, tools::Fill::kOnes, 0);
  data.inputs.at(kSourceScale).set({0}, 5);
  data.inputs.at(kFilterScale).set({1}, -4);
  data.inputs.at(kResidualScale).set({0}, 7);
  data.inputs.at(kOutputScale).set({0}, 4);
  return data;
}

// 3 * 5 * (1, -4) * 2 + 1 + 2 * 7 is (45, -105), whose halves are ties.
TEST(QuantizedReference, AppliesEachScaleWhereTheFormulaHasIt) {
  const tools::Outputs outputs = scaled_ones().expected();
  EXPECT_EQ(outputs.at(kY).at({0, 0, 0}), 22);
  EXPECT_EQ(outputs.at(kY).at({0, 1, 5}), -52);
  EXPECT_EQ(outputs.at(kAmax).at({0}), 105);
}

TEST(QuantizedReference, RefusesATieRoundedAwayAndAnAmaxThatWasDivided) {
  const tools::HostData data = scaled_ones();
  const tools::Expectation expectation(data);
  const auto passes_with = [&](OperandId id, const Dims& index, double value) {
    tools::Outputs outputs = data.expected();
    outputs.at(id).set(index, value);
    return expectation.check(outputs).ok();
  };
  EXPECT_TRUE(passes_with(kY, {0, 0, 0}, 22));
  EXPECT_FALSE(passes_with(kY, {0, 0, 0}, 23));
  EXPECT_FALSE(passes_with(kAmax, {0}, 52.5));
  EXPECT_FALSE(passes_with(kAmax, {0}, 45));
}

}  // namespace
}  // namespace kiln::conv
