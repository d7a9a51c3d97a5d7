#include <gmock/gmock.h>

#include "kernels/choices.h"

// What the GPU, the options and a forced name allow selection to choose.
namespace kiln::conv::testing {
namespace {

using ::testing::HasSubstr;

TEST(Selection, EachGpuGetsItsOwnKernels) {
  EXPECT_THAT(best(Layer{}, "sm_90a"), ::testing::AnyOf("halo", "im2col"));
  EXPECT_EQ(best(Layer{.pass = Pass::kBackwardFilter}, "sm_90a"), "wgrad");
  for (const char* device : {"sm_80", "sm_86", "sm_89", "sm_120"})
    EXPECT_EQ(best(Layer{.x = {8, 192, 28, 20}, .w = {256, 192, 3, 3}}, device), "mma") << device;
  EXPECT_EQ(best(Layer{}, "sm_75"), "fma");
}

TEST(Selection, Tf32IsUsedOnlyWhenAllowed) {
  const DeviceInfo h100 = DeviceInfo::named("h100");
  for (const Candidate& candidate : rank(Layer{.type = DataType::kF32}, h100)) {
    EXPECT_THAT(candidate.algorithm, ::testing::AnyOf("split", "split_mma", "fma", "direct"));
    EXPECT_EQ(candidate.math, MathMode::kStrict);
  }
  EXPECT_EQ(rank(Layer{.type = DataType::kF32, .math = MathMode::kAllowTf32}, h100)[0].math,
            MathMode::kAllowTf32);
}

TEST(Selection, SaysWhyAnAlgorithmIsTurnedDown) {
  EXPECT_EQ(refusal(Layer{}, "h100", "halo"), "");
  EXPECT_THAT(refusal(Layer{}, "sm_80", "halo"), HasSubstr("needs sm_90a, not sm_80"));
  EXPECT_THAT(refusal(Layer{.window = {.stride = {2}}}, "h100", "halo"),
              HasSubstr("stride 1, not 2"));
  EXPECT_THAT(refusal(Layer{.window = {.stride = {9}}}, "h100", "im2col"),
              HasSubstr("up to 8, not 9"));
  EXPECT_THAT(refusal(Layer{.window = {.pad_low = {140}, .dilation = {140}}}, "h100", "im2col"),
              HasSubstr("-140"));
  EXPECT_THAT(refusal(Layer{.layout = Layout::kChannelsFirst}, "h100", "im2col"),
              HasSubstr("channel stride is 560"));
  EXPECT_THAT(refusal(Layer{.x = {8, 3, 28, 20}, .w = {64, 3, 3, 3}}, "h100", "im2col"),
              HasSubstr("x has one of 6"));
  for (const Pass pass : {Pass::kForward, Pass::kBackwardFilter}) {
    const Layer strict{.pass = pass, .type = DataType::kF32, .window = {.stride = {9}}};
    EXPECT_THAT(refusal(strict, "h100", "split"), HasSubstr("up to 8, not 9"));
  }
  const Layer head{.w = {1, 128, 1, 1}, .window = {}, .layout = Layout::kChannelsFirst};
  EXPECT_THAT(refusal(head, "h100", "pointwise"), HasSubstr("two or more"));
  const Layer tf32{
      .pass = Pass::kBackwardData, .type = DataType::kF32, .math = MathMode::kAllowTf32};
  EXPECT_EQ(refusal(tf32, "h100", "im2col"), "");
  EXPECT_THAT(refusal(tf32, "h100", "im2col", {.workspace_limit = 100}),
              HasSubstr("the limit is 100"));
}

TEST(Selection, ForcesByAlgorithmOrByConfiguration) {
  const DeviceInfo h100 = DeviceInfo::named("h100");
  const std::vector<Candidate> mma = rank(Layer{}, h100, {.algorithm = "mma"});
  EXPECT_THAT(mma, ::testing::Each(::testing::Field(&Candidate::algorithm, "mma")));
  const std::vector<Candidate> one = rank(Layer{}, h100, {.algorithm = mma.back().name});
  ASSERT_EQ(one.size(), 1U);
  EXPECT_EQ(one[0].name, mma.back().name);

  EXPECT_THAT(error_of([&] { rank(Layer{}, h100, {.algorithm = "winograd"}); }),
              HasSubstr("\"winograd\"; there are halo, im2col"));
  EXPECT_THAT(error_of([&] { rank(Layer{}, h100, {.algorithm = "wgrad"}); }),
              HasSubstr("serves the filter gradient"));
  EXPECT_THAT(error_of([&] { rank(Layer{}, h100, {.algorithm = "mma:1x1"}); }),
              HasSubstr("\"mma:1x1\" isn't a candidate"));
}

TEST(Selection, SplitsTheReductionWhereTilesAreFew) {
  const DeviceInfo h100 = DeviceInfo::named("h100");
  EXPECT_THAT(rank(Layer{.x = {1, 512, 7, 7}, .w = {512, 512, 3, 3}}, h100)[0].name,
              HasSubstr("split"));
  EXPECT_THAT(rank(Layer{.x = {64, 128, 56, 56}}, h100)[0].name,
              ::testing::Not(HasSubstr("split")));
}

TEST(Selection, APairFusesOrSaysWhyNot) {
  const Layer pair{.x = {32, 64, 56, 56}, .w = {64, 64, 3, 3}, .second_channels = 128};
  EXPECT_THAT(rank(pair, DeviceInfo::named("h100"))[0].name, ::testing::EndsWith("/fused"));
  const Layer wide{.w = {264, 128, 3, 3}, .second_channels = 64};
  EXPECT_EQ(best(wide, "h100"), "unfused");
  EXPECT_THAT(refusal(wide, "h100", "halo"), HasSubstr("up to 256 middle channels, not 264"));
  EXPECT_THAT(refusal(wide, "h100", "unfused", {.workspace_limit = 0}),
              HasSubstr("the tensor between"));

  for (std::int64_t middle = 8; middle <= 256; middle += 8) {
    const Layer layer{.w = {middle, 128, 3, 3}, .second_channels = 1032};
    EXPECT_EQ(refusal(layer, "h100", "im2col"), "") << middle;
    EXPECT_EQ(refusal(layer, "sm_86", "mma"), "") << middle;
  }
}

TEST(Selection, TheFftOvertakesTheDirectKernelUnlessRuledOut) {
  const DeviceInfo h100 = DeviceInfo::named("h100");
  EXPECT_EQ(best(line(16), "h100"), "depthwise");
  EXPECT_EQ(best(line(2048), "h100"), "fft");
  EXPECT_TRUE(rank(line(2048), h100)[0].spreads_nan);
  EXPECT_EQ(rank(line(2048), h100, {.contain_nan = true})[0].algorithm, "window");
  EXPECT_EQ(rank(line(2048), h100, {.workspace_limit = 0})[0].algorithm, "window");
}

TEST(Selection, ContainNanRulesOutWhateverRepairs) {
  const DeviceInfo h100 = DeviceInfo::named("h100");
  Problem pair = line(2048);
  pair.second = {.w = Tensor::packed(DataType::kF32, {4, 1, 1}, Layout::kChannelsFirst),
                 .y = {DataType::kF32, {pair.y.shape[0], 4, pair.y.shape[2]}}};
  const Problem bundled = Layer{.w = {128, 4, 3, 3}, .window = {.pad_low = {1}, .groups = 32}};
  for (const auto& [problem, name] : {std::pair{pair, "unfused:fft:"}, {bundled, "narrow:"}}) {
    const Candidate first = rank(problem, h100)[0];
    EXPECT_THAT(first.name, ::testing::StartsWith(name));
    EXPECT_TRUE(first.spreads_nan);
    for (const Candidate& candidate : rank(problem, h100, {.contain_nan = true})) {
      EXPECT_THAT(candidate.name, ::testing::Not(::testing::StartsWith(name)));
      EXPECT_FALSE(candidate.spreads_nan);
    }
  }
}

}  // namespace
}  // namespace kiln::conv::testing
