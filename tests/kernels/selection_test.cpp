#include "conv/plan/selection.h"

#include <gmock/gmock.h>

#include <set>

#include "kernels/layers.h"

namespace kiln::conv::testing {
namespace {

using ::testing::HasSubstr;

std::string refusal(const Problem& problem, std::string_view device, std::string_view algorithm,
                    const PlanOptions& options = {}) {
  for (const AlgorithmInfo& info : list_algorithms(problem, DeviceInfo::named(device), options)) {
    if (info.name == algorithm) return info.refusal;
  }
  return "not listed";
}

std::string best(const Problem& problem, std::string_view device) {
  return rank(problem, DeviceInfo::named(device)).front().algorithm;
}

Layer line(std::int64_t taps) {
  return {.type = DataType::kF32,
          .x = {1, 1, 1 << 22},
          .w = {1, 1, taps},
          .window = {},
          .layout = Layout::kChannelsFirst};
}

std::vector<Problem> varied_problems() {
  std::vector<Problem> problems;
  for (const Pass pass :
       {Pass::kForward, Pass::kBackwardData, Pass::kBackwardFilter, Pass::kBackwardBias}) {
    for (const Layer& layer : {
             Layer{},
             Layer{.x = {1, 512, 7, 7}, .w = {512, 512, 3, 3}},
             Layer{.x = {3, 72, 19, 41},
                   .w = {40, 72, 5, 2},
                   .window = {.stride = {1, 3}, .pad_low = {2, 0}, .dilation = {2, 1}}},
             Layer{.type = DataType::kBF16, .x = {2, 32, 1000}, .w = {96, 32, 7}},
             Layer{.x = {1, 16, 9, 21, 17}, .w = {64, 16, 3, 3, 3}},
             Layer{.x = {5, 64, 1, 1}, .w = {64, 64, 1, 1}, .window = {}},
             Layer{.type = DataType::kF32, .math = MathMode::kAllowTf32},
             Layer{.type = DataType::kF64,
                   .x = {2, 6, 9, 5},
                   .w = {9, 2, 3, 3},
                   .window = {.groups = 3},
                   .layout = Layout::kChannelsFirst},
             Layer{.x = {0, 128, 28, 20}},
             Layer{.window = {.stride = {2, 1}}, .layout = Layout::kChannelsFirst},
             Layer{.x = {2, 3, 37, 50},
                   .w = {72, 3, 7, 5},
                   .window = {.stride = {2}, .pad_low = {3}}},
             Layer{.x = {70, 3, 8, 4}, .w = {96, 3, 8, 4}, .window = {}},
             Layer{.x = {5, 3, 48, 40}, .w = {96, 3, 8, 8}, .window = {.stride = {8}}},
             Layer{.x = {2, 40, 33, 24}, .w = {3, 40, 5, 3}},
         }) {
      problems.push_back(layer);
      problems.back().pass = pass;
    }
  }
  problems.push_back(Layer{.second_channels = 520});
  problems.push_back(Layer{.x = {1, 8, 9, 5}, .w = {40, 8, 3, 3}, .second_channels = 64});
  problems.push_back(line(5000));
  return problems;
}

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

void check_steps(const Steps& steps, const DeviceInfo& device) {
  for (const Step& step : steps) {
    EXPECT_LE(step.geometry.shared, static_cast<std::int64_t>(device.shared_per_block));
    EXPECT_GT(step.geometry.grid.x, 0);
    EXPECT_EQ(step.geometry.grid.x % step.geometry.cluster.x, 0);
    for (const Step::Use& use : step.uses) {
      ASSERT_LT(use.operand, step.operands.size());
      EXPECT_EQ(use.map ? check_tensor_map(*use.map) : std::nullopt, std::nullopt);
    }
  }
}

TEST(Selection, EveryCandidateFitsItsDeviceAndItsWorkspace) {
  for (const char* name : {"sm_90a", "sm_75", "sm_86", "sm_120"}) {
    for (const Problem& problem : varied_problems()) {
      for (const std::size_t limit : {std::size_t{0}, std::size_t{3} << 20}) {
        const Request request =
            make_request(validated(problem), DeviceInfo::named(name),
                         {.workspace_limit = limit, .runtime_shapes = limit == 0});
        std::set<std::string> names;
        for (const Choice& choice : rank_choices(request)) {
          SCOPED_TRACE(describe(validated(problem)) + " as " + choice.name() + " on " + name);
          EXPECT_TRUE(names.insert(choice.name()).second);
          const std::optional<Steps> steps = choice.build(request);
          ASSERT_TRUE(steps.has_value());
          EXPECT_EQ(workspace_of(*steps), choice.variant.workspace);
          EXPECT_LE(choice.variant.workspace, limit);
          check_steps(*steps, request.device);
        }
        EXPECT_FALSE(names.empty());
      }
    }
  }
}

TEST(Selection, NarrowSaysWhatItDoesNotTake) {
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

// With run-time shapes, each candidate serves `other_x` with the same kernel.
void expect_fit_at_any_size(Layer layer, const Dims& other_x, std::string_view device,
                            std::string_view algorithm) {
  const auto request_for = [&](const Dims& x) {
    layer.x = x;
    return make_request(validated(layer), DeviceInfo::named(device), {.runtime_shapes = true});
  };
  const Request planned = request_for(layer.x), other = request_for(other_x);
  std::set<std::string> names;
  for (const Choice& choice : rank_choices(planned, algorithm)) {
    SCOPED_TRACE(choice.name());
    EXPECT_TRUE(names.insert(choice.name()).second);
    const Steps first = choice.build(planned).value(), second = choice.build(other).value();
    EXPECT_EQ(workspace_of(first), choice.variant.workspace);
    EXPECT_EQ(first[0].kernel.text, second[0].kernel.text);
    check_steps(first, planned.device);
    check_steps(second, other.device);
  }
}

TEST(Selection, NarrowCandidatesFitTheirDeviceAtAnySize) {
  for (const char* device : {"sm_90a", "sm_86"}) {
    for (const Pass pass : {Pass::kForward, Pass::kBackwardData, Pass::kBackwardFilter}) {
      for (const std::int64_t width : {4, 24, 64}) {
        Layer layer{.pass = pass,
                    .x = {8, 384, 28, 20},
                    .w = {384, width, 3, 3},
                    .window = {.pad_low = {1}, .groups = 384 / width}};
        expect_fit_at_any_size(layer, {1, 384, 3, 777}, device, "narrow");
        layer.layout = Layout::kChannelsFirst;
        expect_fit_at_any_size(layer, {1, 384, 3, 777}, device, "narrow");
      }
    }
  }
}

TEST(Selection, DepthwiseAndBandedSayWhatTheyDoNotTake) {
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

TEST(Selection, AGroupedLayersDerivativeIsAPass) {
  Layer layer{.pass = Pass::kBackwardData, .w = {256, 64, 3, 3}, .window = {.groups = 2}};
  const PlanOptions forced{.algorithm = "im2col"};
  EXPECT_EQ(refusal(layer, "h100", "im2col", forced), "");
  layer.derivative = Derivative{.activation = Activation::kRelu};
  EXPECT_THAT(refusal(layer, "h100", "im2col", forced), HasSubstr("only its epilogue"));
}

TEST(Selection, NoDepthwiseFilterIsTooLarge) {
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

TEST(Selection, LargeDepthwiseFiltersAreCheaperAsBands) {
  const auto estimate = [](std::int64_t taps, const char* algorithm) {
    const Layer layer =
        depthwise_layer(Pass::kForward, Layout::kChannelsLast, {32, 192, 40, 24}, taps);
    return rank(layer, DeviceInfo::named("h100"), {.algorithm = algorithm})[0].estimated_us;
  };
  EXPECT_LT(estimate(5, "depthwise"), estimate(5, "banded"));
  EXPECT_GT(estimate(25, "depthwise"), 2 * estimate(25, "banded"));
}

TEST(Selection, DepthwiseAndBandedCandidatesFitTheirDeviceAtAnySize) {
  for (const auto& [algorithm, device] : {std::pair{"depthwise", "sm_90a"},
                                          {"depthwise", "sm_75"},
                                          {"banded", "sm_90a"},
                                          {"banded", "sm_86"}}) {
    for (const Pass pass : {Pass::kForward, Pass::kBackwardData, Pass::kBackwardFilter}) {
      for (const Layout layout : {Layout::kChannelsFirst, Layout::kChannelsLast}) {
        expect_fit_at_any_size(depthwise_layer(pass, layout, {8, 72, 28, 20}, 9), {1, 72, 3, 777},
                               device, algorithm);
      }
    }
  }
}

void expect_one_kernel_for_all_sizes(Layer layer) {
  const auto request_for = [&](const Dims& x) {
    layer.x = x;
    return make_request(validated(layer), DeviceInfo::named("h100"), {.runtime_shapes = true});
  };
  const std::int64_t channels = layer.x[1];
  const Request planned = request_for({8, channels, 28, 20});
  const Request other = request_for({1, channels, 201, 77});
  for (const Choice& choice : rank_choices(planned)) {
    const Steps first = choice.build(planned).value(), second = choice.build(other).value();
    ASSERT_EQ(first.size(), second.size()) << choice.name();
    for (std::size_t i = 0; i < first.size(); ++i)
      EXPECT_EQ(first[i].kernel.text, second[i].kernel.text) << choice.name();
  }
}

TEST(Selection, RunTimeShapesCompileNoSizeIn) {
  for (const Pass pass :
       {Pass::kForward, Pass::kBackwardData, Pass::kBackwardFilter, Pass::kBackwardBias}) {
    expect_one_kernel_for_all_sizes({.pass = pass});
    expect_one_kernel_for_all_sizes({.pass = pass, .layout = Layout::kChannelsFirst});
  }
}

TEST(Selection, EachKindOfLayerGetsItsOwnAlgorithm) {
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

TEST(Selection, LongAndSparseLinesGetTheirOwnAlgorithms) {
  for (const Pass pass : {Pass::kForward, Pass::kBackwardData, Pass::kBackwardFilter}) {
    EXPECT_EQ(best(audio_layer(pass, 1, 99, 1), "h100"), "depthwise");
    EXPECT_EQ(best(audio_layer(pass, 1, 3, 256), "h100"), "depthwise");
    EXPECT_EQ(best(audio_layer(pass, 16, 45, 1), "h100"), "narrow");
  }
}

TEST(Selection, LongStridesAreFoldedIntoChannels) {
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

TEST(Selection, StrictF32GoesToTensorCoresThatAreFastEnough) {
  const Layer layer{.type = DataType::kF32, .x = {16, 320, 24, 20}, .w = {320, 320, 3, 3}};
  EXPECT_EQ(best(layer, "h100"), "split");
  EXPECT_EQ(best(layer, "a100"), "split_mma");
  EXPECT_EQ(best(layer, "sm_86"), "fma");
  // Only these three add their runs on ordinary cores.
  for (const Candidate& candidate : rank(layer, DeviceInfo::named("h100"), {.algorithm = "split"}))
    EXPECT_THAT(candidate.name, ::testing::ContainsRegex("^split:(halo|im2col|wgrad):"));
}

TEST(Selection, PatchesAreRestatedAsRows) {
  Layer layer{.x = {32, 3, 192, 320}, .w = {384, 3, 16, 16}, .window = {.stride = {16}}};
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

TEST(Selection, AHeadsFilterGradientIsSwappedUnlessRuledOut) {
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

TEST(Selection, OddRowsOfHalvesAreReadInVectors) {
  const Layer odd{.x = {16, 128, 35, 37}, .layout = Layout::kChannelsFirst};
  const Layer even{.x = {16, 128, 35, 40}, .layout = Layout::kChannelsFirst};
  const DeviceInfo h100 = DeviceInfo::named("h100");
  EXPECT_THAT(rank(odd, h100, {.algorithm = "planar"})[0].name, HasSubstr("ragged"));
  EXPECT_THAT(rank(even, h100, {.runtime_shapes = true})[0].name, HasSubstr("ragged"));
  EXPECT_THAT(rank(even, h100, {.algorithm = "planar"})[0].name,
              ::testing::Not(HasSubstr("ragged")));
}

TEST(Selection, SmallImagesShareTiles) {
  const Layer layer{.x = {512, 128, 7, 7}, .layout = Layout::kChannelsFirst};
  EXPECT_THAT(rank(layer, DeviceInfo::named("h100"), {.algorithm = "planar"})[0].name,
              ::testing::ContainsRegex("patch(18|27|36|54)x7"));
}

}  // namespace
}  // namespace kiln::conv::testing
