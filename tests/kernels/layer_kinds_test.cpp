#include <gmock/gmock.h>

#include "kernels/choices.h"

// Which algorithms take each kind of layer, and which of them wins.
namespace kiln::conv::testing {
namespace {

using ::testing::HasSubstr;

TEST(LayerKinds, NarrowSaysWhatItDoesNotTake) {
  const auto why = [](const Layer& layer) {
    return refusal(layer, "h100", "narrow", {.algorithm = "narrow"});
  };
  EXPECT_EQ(why(Layer{}), "");
  EXPECT_THAT(why({.x = {8, 136, 28, 20}, .w = {256, 136, 3, 3}}), HasSubstr("not 136 by 256"));
  EXPECT_THAT(why({.layout = Layout::kChannelsFirst}),
              HasSubstr("channels-last inputs in a dense"));
  EXPECT_THAT(why({.window = {.stride = {9}}}), HasSubstr("up to 8, not 9"));
  EXPECT_THAT(why({.type = DataType::kF32}), HasSubstr("TF32"));
}

TEST(LayerKinds, DepthwiseAndBandedSayWhatTheyDoNotTake) {
  const auto why = [](const Layer& layer, const std::string& name, bool contain_nan = false) {
    return refusal(layer, "h100", name, {.contain_nan = contain_nan, .algorithm = name});
  };
  const auto layer = [](std::int64_t taps, std::int64_t stride = 1) {
    return depthwise_layer(Pass::kForward, Layout::kChannelsFirst, {8, 40, 30, 50}, taps, stride);
  };
  EXPECT_EQ(why(layer(9), "depthwise", true), "");
  EXPECT_THAT(why(Layer{}, "depthwise"), HasSubstr("one input channel in each group, not 128"));
  EXPECT_EQ(why(layer(9), "banded"), "");
  EXPECT_THAT(why(layer(9), "banded", true), HasSubstr("contain_nan"));
  EXPECT_THAT(why(layer(9, 2), "banded"), HasSubstr("stride 1, not 2"));
  EXPECT_THAT(why(layer(3), "banded"), HasSubstr("5 to 64 wide, not 3"));
}

TEST(LayerKinds, AGroupedLayersDerivativeIsAPass) {
  Layer layer{.pass = Pass::kBackwardData, .w = {256, 64, 3, 3}, .window = {.groups = 2}};
  const PlanOptions forced{.algorithm = "im2col"};
  EXPECT_EQ(refusal(layer, "h100", "im2col", forced), "");
  layer.derivative = Derivative{.activation = Activation::kRelu};
  EXPECT_THAT(refusal(layer, "h100", "im2col", forced), HasSubstr("only its epilogue"));
}

TEST(LayerKinds, NoDepthwiseFilterIsTooLarge) {
  for (const Pass pass : {Pass::kForward, Pass::kBackwardData, Pass::kBackwardFilter}) {
    for (const Layout layout : {Layout::kChannelsFirst, Layout::kChannelsLast}) {
      for (const auto& [taps, stride] : {std::pair{127, 1}, {129, 1}, {201, 2}, {1501, 1}}) {
        EXPECT_EQ(best(depthwise_layer(pass, layout, {2, 6, 400, 300}, taps, stride), "h100"),
                  "depthwise")
            << to_string(pass) << ", " << taps;
      }
    }
  }
}

TEST(LayerKinds, LargeDepthwiseFiltersAreCheaperAsBands) {
  const auto estimate = [](std::int64_t taps, const char* algorithm) {
    const Layer layer =
        depthwise_layer(Pass::kForward, Layout::kChannelsLast, {32, 192, 40, 24}, taps);
    return rank(layer, DeviceInfo::named("h100"), {.algorithm = algorithm})[0].estimated_us;
  };
  EXPECT_LT(estimate(5, "depthwise"), estimate(5, "banded"));
  EXPECT_GT(estimate(25, "depthwise"), 2 * estimate(25, "banded"));
}

TEST(LayerKinds, AFewPixelsDataGradientCopiesNoLargeTf32Filter) {
  for (const Layout layout : {Layout::kChannelsFirst, Layout::kChannelsLast}) {
    const Layer layer{.pass = Pass::kBackwardData,
                      .type = DataType::kF32,
                      .x = {3, 3072, 8, 6},
                      .w = {8192, 3072, 1, 1},
                      .window = {},
                      .layout = layout,
                      .math = MathMode::kAllowTf32};
    EXPECT_EQ(best(layer, "h100"), "matmul");
  }
}

TEST(LayerKinds, NarrowLeavesWidePixelsThatItWouldStoreByElements) {
  EXPECT_EQ(best(Layer{.x = {24, 96, 64, 48}, .w = {203, 96, 1, 1}, .window = {}}, "h100"), "mma");
}

TEST(LayerKinds, EachKindOfLayerGetsItsOwnAlgorithm) {
  const Layer stem{
      .x = {32, 3, 200, 160}, .w = {48, 3, 5, 5}, .window = {.stride = {2}, .pad_low = {2}}};
  Layer grouped{.x = {48, 216, 40, 24},
                .w = {216, 24, 3, 3},
                .window = {.stride = {2}, .pad_low = {1}, .groups = 9}};
  EXPECT_EQ(best(stem, "h100"), "planar");
  EXPECT_EQ(best(grouped, "h100"), "narrow");
  grouped.layout = Layout::kChannelsFirst;
  for (const Pass pass : {Pass::kForward, Pass::kBackwardData, Pass::kBackwardFilter}) {
    grouped.pass = pass;
    EXPECT_EQ(best(grouped, "h100"), "narrow");
  }
  grouped.type = DataType::kF32;
  grouped.math = MathMode::kAllowTf32;
  grouped.window.stride = {1};  // at stride 2, the estimates for narrow and mma are close
  EXPECT_EQ(best(grouped, "h100"), "narrow");
  Layer first{
      .x = {64, 128, 40, 64}, .w = {64, 128, 1, 1}, .window = {}, .layout = Layout::kChannelsFirst};
  EXPECT_EQ(best(first, "h100"), "pointwise");
  first.x = {64, 128, 42, 62};
  EXPECT_EQ(best(first, "h100"), "planar");
  first.x = {1, 128, 1, 1};
  first.type = DataType::kF32;
  EXPECT_EQ(best(first, "h100"), "matvec");
  EXPECT_EQ(best(Layer{.x = {4, 640, 9, 7}, .w = {96, 640, 3, 3}, .layout = Layout::kChannelsFirst},
                 "h100"),
            "to_nhwc");
  Layer planes{
      .pass = Pass::kBackwardFilter, .x = {32, 128, 28, 20}, .layout = Layout::kChannelsFirst};
  EXPECT_EQ(best(planes, "a100"), "planar_wgrad");
  // Three of ResNet-50's layers, with the algorithms that were timed fastest.
  planes.x = {64, 128, 28, 28};
  planes.w = {128, 128, 3, 3};
  EXPECT_EQ(best(planes, "h100"), "turned");
  planes.x = {64, 128, 56, 56};
  planes.window.stride = {2};
  EXPECT_EQ(best(planes, "h100"), "picked");
  planes.x = {64, 512, 14, 14};
  planes.w = {512, 512, 3, 3};
  EXPECT_EQ(best(planes, "h100"), "to_nhwc");
  for (const auto& [taps, algorithm] : {std::pair{3, "depthwise"}, {25, "banded"}}) {
    EXPECT_EQ(best(depthwise_layer(Pass::kForward, Layout::kChannelsLast, {32, 192, 40, 24}, taps),
                   "h100"),
              algorithm);
  }
}

TEST(LayerKinds, LongAndSparseLinesGetTheirOwnAlgorithms) {
  for (const Pass pass : {Pass::kForward, Pass::kBackwardData, Pass::kBackwardFilter}) {
    EXPECT_EQ(best(audio_layer(pass, 1, 99, 1), "h100"), "depthwise");
    EXPECT_EQ(best(audio_layer(pass, 1, 3, 256), "h100"), "depthwise");
    EXPECT_EQ(best(audio_layer(pass, 16, 45, 1), "h100"), "narrow");
  }
}

TEST(LayerKinds, LongStridesAreFoldedIntoChannels) {
  Layer layer{.x = {2, 48, 30'000},
              .w = {96, 48, 600},
              .window = {.stride = {100}},
              .layout = Layout::kChannelsFirst};
  EXPECT_EQ(best(layer, "h100"), "folded");
  // Phases would store single pixels, a stride apart.
  layer.pass = Pass::kBackwardData;
  EXPECT_EQ(best(layer, "h100"), "folded");
  // An inverse STFT, whose one channel would fill no MMA.
  layer.x[1] = layer.w[1] = 1;
  EXPECT_THAT(best(layer, "h100"), ::testing::AnyOf("folded", "unrolled"));
}

TEST(LayerKinds, StrictF32GoesToTensorCoresThatAreFastEnough) {
  const Layer layer{.type = DataType::kF32, .x = {16, 320, 24, 20}, .w = {320, 320, 3, 3}};
  EXPECT_EQ(best(layer, "h100"), "split");
  EXPECT_EQ(best(layer, "a100"), "split_mma");
  EXPECT_EQ(best(layer, "sm_86"), "fma");
  // Only these three add their runs on ordinary cores.
  for (const Candidate& candidate : rank(layer, DeviceInfo::named("h100"), {.algorithm = "split"}))
    EXPECT_THAT(candidate.name, ::testing::ContainsRegex("^split:(halo|im2col|wgrad):"));
}

TEST(LayerKinds, AFewChannelsOfStrictF32AreStacked) {
  Layer layer{.type = DataType::kF32,
              .x = {48, 3, 200, 160},
              .w = {16, 3, 5, 5},
              .window = {.pad_low = {2}},
              .layout = Layout::kChannelsFirst};
  for (const Pass pass : {Pass::kForward, Pass::kBackwardData, Pass::kBackwardFilter}) {
    layer.pass = pass;
    EXPECT_EQ(best(layer, "h100"), "stacked") << to_string(pass);
  }
  for (const Candidate& candidate :
       rank(layer, DeviceInfo::named("h100"), {.algorithm = "stacked"}))
    EXPECT_THAT(candidate.name, ::testing::StartsWith("stacked:depthwise:"));
  layer.x[0] = 0;
  EXPECT_THAT(refusal(layer, "h100", "stacked", {}), HasSubstr("the batch is empty"));
  layer.math = MathMode::kAllowTf32;
  EXPECT_THAT(refusal(layer, "h100", "stacked", {}), HasSubstr("strict f32"));
}

TEST(LayerKinds, WideGroupsAreCopiedForWgmma) {
  Layer layer{.type = DataType::kF32,
              .x = {4, 768, 40, 36},
              .w = {768, 192, 3, 3},
              .window = {.pad_low = {1}, .groups = 4},
              .layout = Layout::kChannelsFirst};
  const auto first = [&] { return rank(layer, DeviceInfo::named("h100")).front().name; };
  EXPECT_THAT(first(), ::testing::StartsWith("split:im2col:"));
  layer.pass = Pass::kBackwardFilter;
  EXPECT_THAT(first(), ::testing::StartsWith("split:wgrad:"));
  layer.math = MathMode::kAllowTf32;
  EXPECT_THAT(first(), ::testing::StartsWith("to_nhwc:wgrad:"));
  // Each group would end in half an MMA.
  layer = {.x = {8, 600, 64, 48}, .w = {600, 200, 3, 3}, .window = {.groups = 3}};
  EXPECT_THAT(first(), ::testing::StartsWith("to_nhwc:im2col:"));
}

Problem in_8_bits(Problem problem, DataType type) {
  problem.x.type = problem.w.type = problem.y.type = type;
  return problem;
}

TEST(LayerKinds, EachKindOf8BitLayerGetsAFastAlgorithm) {
  using enum DataType;
  const Layer stem{
      .x = {32, 3, 200, 240}, .w = {64, 3, 7, 7}, .window = {.stride = {2}, .pad_low = {3}}};
  const Layer grouped{.x = {32, 256, 28, 20}, .w = {256, 8, 3, 3}, .window = {.groups = 32}};
  const auto depthwise = [](std::int64_t taps) {
    return depthwise_layer(Pass::kForward, Layout::kChannelsFirst, {32, 96, 56, 48}, taps);
  };
  const std::tuple<Layer, DataType, std::string_view, std::string> rows[] = {
      {{}, kI8, "a100", "mma:"},
      {{}, kE4M3, "sm_89", "mma:"},
      {{}, kE4M3, "a100", "widened:"},
      {{.layout = Layout::kChannelsFirst}, kI8, "a100", "to_nhwc:mma:"},
      {stem, kI8, "h100", "folded:"},
      {stem, kE4M3, "h100", "widened:planar:"},
      {grouped, kI8, "h100", "widened:narrow:"},
      {depthwise(3), kI8, "h100", "depthwise:"},
      {audio_layer(Pass::kForward, 1, 2001, 1), kI8, "h100", "depthwise:"},
      {depthwise(31), kI8, "h100", "widened:banded:"},
  };
  for (const auto& [layer, type, device, start] : rows) {
    EXPECT_THAT(rank(in_8_bits(layer, type), DeviceInfo::named(device)).front().name,
                ::testing::StartsWith(start));
  }
  EXPECT_EQ(refusal(in_8_bits(Layer{}, kE4M3), "a100", "mma"),
            "needs sm_89 or later for e4m3, not sm_80");
  Problem most = in_8_bits(depthwise(32), kI8), more = in_8_bits(depthwise(33), kI8);
  most.y.type = more.y.type = kI32;
  for (const std::string_view algorithm : {"depthwise", "widened"}) {
    EXPECT_EQ(refusal(most, "h100", algorithm), "");
    EXPECT_THAT(refusal(more, "h100", algorithm), HasSubstr("1024 terms of i8 exactly, not 1089"));
  }
}

TEST(LayerKinds, PatchesAreRestatedAsRows) {
  Layer layer{.x = {64, 3, 192, 320}, .w = {384, 3, 16, 16}, .window = {.stride = {16}}};
  for (const Pass pass : {Pass::kForward, Pass::kBackwardFilter, Pass::kBackwardData}) {
    layer.pass = pass;
    EXPECT_THAT(rank(layer, DeviceInfo::named("h100"))[0].name,
                ::testing::ContainsRegex("^patch:(im2col|halo|wgrad)"));
  }
  layer.layout = Layout::kChannelsFirst;
  EXPECT_EQ(refusal(layer, "h100", "patch"), "");
  layer.epilogue.bias = true;
  EXPECT_THAT(refusal(layer, "h100", "patch"), HasSubstr("takes no bias"));
  layer.x[3] += 1;
  EXPECT_THAT(refusal(layer, "h100", "patch"), HasSubstr("whole patches"));
}

TEST(LayerKinds, AHeadsFilterGradientIsSwappedUnlessRuledOut) {
  for (const Layout layout : {Layout::kChannelsFirst, Layout::kChannelsLast}) {
    Layer head{.pass = Pass::kBackwardFilter,
               .x = {8, 48, 120, 200},
               .w = {3, 48, 7, 7},
               .window = {.pad_low = {6}},
               .layout = layout};
    const Candidate first = rank(head, DeviceInfo::named("h100"))[0];
    EXPECT_THAT(first.name, ::testing::StartsWith("swapped:planar_wgrad"));
    EXPECT_TRUE(first.spreads_nan);
    EXPECT_THAT(refusal(head, "h100", "swapped", {.contain_nan = true}), HasSubstr("contain_nan"));
    for (const Window& window :
         {Window{.pad_low = {7}, .pad_high = {0}}, Window{.pad_low = {0}, .pad_high = {7}}}) {
      head.window = window;
      EXPECT_THAT(refusal(head, "h100", "swapped"), HasSubstr("needs padding"));
    }
  }
}

TEST(LayerKinds, ChannelsLastTf32FilterGradientsGoToWgmma) {
  const Layer layer{.pass = Pass::kBackwardFilter,
                    .type = DataType::kF32,
                    .x = {16, 320, 24, 20},
                    .w = {320, 320, 3, 3},
                    .math = MathMode::kAllowTf32};
  EXPECT_EQ(best(layer, "h100"), "wgrad");
}

TEST(LayerKinds, LargeStridedDataGradientsOfPlanesPassThroughSums) {
  const auto copies_output = [](std::int64_t batch) {
    const Layer layer{.pass = Pass::kBackwardData,
                      .x = {batch, 320, 30, 34},
                      .w = {320, 320, 3, 3},
                      .window = {.stride = {2}},
                      .layout = Layout::kChannelsFirst};
    return rank(layer, DeviceInfo::named("h100"), {.algorithm = "to_nhwc"})[0].workspace >=
           layer.x.product() * sizeof(float);
  };
  EXPECT_FALSE(copies_output(4));
  EXPECT_TRUE(copies_output(32));
}

// A block of 8 would split a sector of every other pixel.
TEST(LayerKinds, DepthwiseTilesTakeShortPixelsWhole) {
  Layer layer = depthwise_layer(Pass::kForward, Layout::kChannelsLast, {48, 12, 120, 96}, 3);
  layer.type = DataType::kF32;
  EXPECT_THAT(rank(layer, DeviceInfo::named("h100"))[0].name, HasSubstr("tile1x12x"));
}

TEST(LayerKinds, OddRowsOfHalvesAreReadInVectors) {
  const Layer odd{.x = {16, 128, 35, 37}, .layout = Layout::kChannelsFirst};
  const Layer even{.x = {16, 128, 35, 40}, .layout = Layout::kChannelsFirst};
  const DeviceInfo h100 = DeviceInfo::named("h100");
  EXPECT_THAT(rank(odd, h100, {.algorithm = "planar"})[0].name, HasSubstr("ragged"));
  EXPECT_THAT(rank(even, h100, {.runtime_shapes = true})[0].name, HasSubstr("ragged"));
  EXPECT_THAT(rank(even, h100, {.algorithm = "planar"})[0].name,
              ::testing::Not(HasSubstr("ragged")));
}

TEST(LayerKinds, SmallImagesShareTiles) {
  const Layer layer{.x = {512, 128, 7, 7}, .layout = Layout::kChannelsFirst};
  EXPECT_THAT(rank(layer, DeviceInfo::named("h100"), {.algorithm = "planar"})[0].name,
              ::testing::ContainsRegex("patch(18|27|36|54)x7"));
}

}  // namespace
}  // namespace kiln::conv::testing
