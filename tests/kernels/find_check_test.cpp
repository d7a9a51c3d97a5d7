// What find() takes for right and wrong. The kernels run, on a GPU or the emulator.

#include <gmock/gmock.h>

#include "conv/plan/find/bench.h"
#include "conv/plan/selection.h"
#include "kernels/layers.h"
#include "support/gpu.h"

namespace kiln::conv::testing {
namespace {

using ::testing::HasSubstr;
using enum DataType;

Layer small(DataType type, Epilogue epilogue = {}) {
  return {.type = type, .x = {1, 16, 9, 8}, .w = {16, 16, 3, 3}, .epilogue = std::move(epilogue)};
}

Epilogue expression(std::string text) {
  return {.activation = Activation::kExpression, .expression = std::move(text)};
}

class FindCheck : public ::testing::Test {
 protected:
  void SetUp() override { KILN_REQUIRE_GPU(); }

  // What the bench for `asked` says of a kernel that computes `computed`.
  std::string verdict(const Problem& asked, const Problem& computed, std::string_view algorithm) {
    const Request request = make_request(validated(asked), manager.device());
    const Request other = make_request(validated(computed), manager.device());
    const Executable candidate(manager, "",
                               rank_choices(other, algorithm).front().build(other).value());
    const Executable baseline(manager, "", baseline_steps(request));
    Bench bench(manager, request, nullptr, candidate.workspace(), nullptr);
    bench.set_expected(baseline);
    return bench.check(candidate);
  }

  KernelManager manager{{.cache_dir = "off"}};
};

TEST_F(FindCheck, AHugeOutputExcusesNoOther) {
  const Layer masked = small(kF32, expression("v > 1 ? -1e9f : v"));
  EXPECT_EQ(verdict(masked, masked, "fma"), "");
  EXPECT_THAT(verdict(masked, small(kF32, expression("v > 1 ? -1e9f : v + 0.01f")), "fma"),
              HasSubstr("outputs are wrong"));
}

TEST_F(FindCheck, Tf32PassesBehindTanh) {
  if (manager.device().arch.major < 8) GTEST_SKIP() << "no TF32";
  Layer layer = small(kF32, {.activation = Activation::kTanh});
  layer.x[1] = layer.w[1] = 512;
  layer.math = MathMode::kAllowTf32;
  EXPECT_EQ(verdict(layer, layer, "mma"), "");
  Layer flipped = layer;
  flipped.window.flip = true;
  EXPECT_NE(verdict(layer, flipped, "mma"), "");
}

TEST_F(FindCheck, EachPassAndTypeTellsRightFromWrong) {
  for (const auto& [pass, type] : {std::pair(Pass::kForward, kBF16),
                                   {Pass::kBackwardData, kF16},
                                   {Pass::kBackwardFilter, kF64}}) {
    Layer layer = small(type);
    layer.pass = pass;
    EXPECT_EQ(verdict(layer, layer, ""), "") << to_string(type);
    Layer flipped = layer;
    flipped.window.flip = true;
    EXPECT_NE(verdict(layer, flipped, ""), "") << to_string(type);
  }
  Layer bias = small(kF16);
  bias.pass = Pass::kBackwardBias;
  EXPECT_EQ(verdict(bias, bias, ""), "");
}

TEST_F(FindCheck, APairIsCheckedWithItsSecondScalars) {
  Layer pair = small(kF16, {.bias = true, .activation = Activation::kClippedRelu});
  pair.second_channels = 16;
  EXPECT_EQ(verdict(pair, pair, ""), "");
  Problem unbiased = pair;
  unbiased.second->epilogue.bias = false;
  EXPECT_NE(verdict(pair, unbiased, ""), "");
}

// A decoder's layer, with all that it may have.
Problem with_every_part(const Layer& layer) {
  Problem problem = layer;
  problem.prologue = {
      .a = true, .b = true, .per = Per::kImageAndChannel, .activation = Activation::kSilu};
  problem.channel_norm = {.weight = true, .activation = Activation::kLeakyRelu};
  problem.statistics = {.norm_groups = 4, .affine = true};
  return problem;
}

TEST_F(FindCheck, EachOutputIsChecked) {
  const Problem asked = with_every_part(small(kF16));
  const auto verdict_after = [&](const auto& change) {
    Problem computed = asked;
    change(computed);
    return verdict(asked, computed, "");
  };
  EXPECT_EQ(verdict(asked, asked, ""), "");
  EXPECT_THAT(verdict_after([](Problem& p) { p.prologue->a = false; }), HasSubstr("of y is"));
  EXPECT_THAT(verdict_after([](Problem& p) { p.channel_norm->weight = false; }),
              HasSubstr("of normalized is"));
  EXPECT_THAT(verdict_after([](Problem& p) { p.statistics.reset(); }), HasSubstr("of mean is"));
  EXPECT_THAT(verdict_after([](Problem& p) { p.statistics->norm_groups = 1; }),
              HasSubstr("of next_a is"));
}

TEST_F(FindCheck, TheBackwardPassOfANormIsChecked) {
  Problem asked = small(kF16);
  asked.pass = Pass::kBackwardData;
  asked.derivative = {.activation = Activation::kRelu, .a_and_b = true, .norm_groups = 4};
  asked.norm_backward = NormBackward{};
  EXPECT_EQ(verdict(asked, asked, ""), "");
  Problem other = asked;
  other.derivative->a_and_b = false;
  EXPECT_THAT(verdict(asked, other, ""), HasSubstr("of dx is"));
  other = asked;
  other.derivative->norm_groups = 1;
  EXPECT_THAT(verdict(asked, other, ""), HasSubstr("of norm_weight_gradient is"));
}

TEST_F(FindCheck, ANormInPlaceIsCheckedWithWhatComesBeforeIt) {
  Problem asked = small(kF16, {.activation = Activation::kRelu});
  asked.channel_norm = {.norm = Norm::kLayer, .in_place = true};
  EXPECT_EQ(verdict(asked, asked, ""), "");
  Problem linear = asked;
  linear.epilogue.activation = Activation::kIdentity;
  EXPECT_NE(verdict(asked, linear, ""), "");
}

TEST_F(FindCheck, AResidualAfterTheActivationIsNotActivated) {
  Problem early = small(kF16, {.activation = Activation::kRelu});
  early.epilogue.residual = early.y;
  Problem late = early;
  late.epilogue.residual_after_activation = true;
  EXPECT_EQ(verdict(late, late, ""), "");
  EXPECT_NE(verdict(late, early, ""), "");
}

Problem quantized(DataType source, DataType output, Layer layer = small(kF16)) {
  layer.type = source == kI8 ? kI8 : kE4M3;
  Problem problem = layer;
  problem.x.type = source;
  problem.y.type = output;
  return problem;
}

TEST_F(FindCheck, EachQuantizedTypeTellsRightFromWrong) {
  for (const auto& [source, output] :
       {std::pair(kE4M3, kE4M3), {kE5M2, kBF16}, {kI8, kI8}, {kI8, kI32}}) {
    Layer layer{.x = {1, 64, 9, 8}, .w = {64, 64, 3, 3}};
    if (output != kI32) layer.epilogue = {.bias = true, .activation = Activation::kSilu};
    Problem asked = quantized(source, output, layer);
    asked.y.strides[0] *= 2, asked.y.strides[2] *= 2;  // i8 has no NaN to mark the gaps
    EXPECT_EQ(verdict(asked, asked, ""), "") << describe(asked);
    Problem flipped = asked;
    flipped.window.flip = true;
    EXPECT_NE(verdict(asked, flipped, ""), "") << describe(asked);
  }
}

TEST_F(FindCheck, AQuantizedLayersScalesAndAmaxAreChecked) {
  Problem asked = quantized(kI8, kI8);
  asked.epilogue.residual = asked.y;
  asked.quantization = {true, FilterScale::kChannel, true, true, true};
  const auto verdict_with = [&](const Quantization& quantization) {
    Problem computed = asked;
    computed.quantization = quantization;
    return verdict(asked, computed, "direct");
  };
  EXPECT_EQ(verdict(asked, asked, ""), "");
  EXPECT_THAT(verdict_with({true, FilterScale::kTensor, true, true, true}), HasSubstr("of y is"));
  EXPECT_THAT(verdict_with({true, FilterScale::kChannel, true, true, false}),
              HasSubstr("of amax is"));
}

// Too long for the emulator.
TEST_F(FindCheck, AtFullSizeEveryCandidateIsTimed) {
  const Layer tf32_tanh{.type = kF32,
                        .x = {3, 88, 112, 32},
                        .w = {255, 88, 3, 3},
                        .window = {.stride = {2}, .pad_low = {1}},
                        .epilogue = {.activation = Activation::kTanh},
                        .math = MathMode::kAllowTf32};
  const Layer long_sums{
      .pass = Pass::kBackwardFilter, .x = {64, 16, 112, 112}, .w = {32, 16, 3, 3}};
  Layer tf32_sums = long_sums;
  tf32_sums.type = kF32;
  tf32_sums.math = MathMode::kAllowTf32;
  const Layer long_filter{.type = kF32, .x = {16, 1, 30000}, .w = {1, 1, 2048}, .window = {}};
  const Layer pair{
      .type = kBF16, .epilogue = {.activation = Activation::kGelu}, .second_channels = 64};
  const Layer upsampling{.type = kBF16, .window = {.pad_low = {1}, .upsample = {2}}};
  const Layer reflecting{.pass = Pass::kBackwardData,
                         .window = {.pad_low = {1}, .padding = Padding::kReflect}};
  Problem in_place = with_every_part(reflecting);
  in_place.channel_norm->in_place = true;
  Problem scaled = quantized(kE4M3, kE4M3, {.epilogue = {.activation = Activation::kSilu}});
  scaled.quantization = {true, FilterScale::kChannel, false, true, true};
  const Layer deep{.x = {1, 1024, 4, 12, 12}, .w = {128, 1024, 3, 3, 3}};
  for (const Problem& problem :
       std::vector<Problem>{scaled, quantized(kE4M3, kF32, deep), quantized(kI8, kI32, deep),
                            tf32_tanh, long_sums, tf32_sums, long_filter, pair, in_place,
                            with_every_part(upsampling), with_every_part(pair)}) {
    const std::vector<FindResult> results = find(manager, problem, {}, {.max_candidates = 12});
    EXPECT_GT(results.size(), 1U);
    for (const FindResult& result : results) {
      EXPECT_EQ(result.status, FindResult::Status::kOk)
          << result.candidate.name << ": " << result.message;
    }
  }
}

}  // namespace
}  // namespace kiln::conv::testing
