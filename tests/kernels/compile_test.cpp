#include <gmock/gmock.h>

#include <algorithm>
#include <set>

#include "base/settings.h"
#include "kernels/layers.h"

// Every family of kernels goes through the real NVRTC. Spills, local memory and serialised or
// re-fenced wgmma compile, but are reported, so each log must be empty.
namespace kiln::conv::testing {
namespace {

struct Case {
  Layer layer;
  std::string algorithm;
  std::string feature;  // a part of the configuration's name
  bool runtime_shapes = false;
};

// With KILN_TEST_LEAN=1 a run takes only its first case of each algorithm.
bool is_left_out(const Case& c) {
  static std::set<std::string> seen;
  return environment_flag("KILN_TEST_LEAN").value_or(false) && !seen.insert(c.algorithm).second;
}

void expect_clean(std::string_view device_name, std::vector<Case> cases) {
  std::erase_if(cases, is_left_out);
  KernelManager manager({.cache_dir = "off"});
  std::vector<std::pair<std::string, std::shared_future<CompiledKernel>>> compiles;
  for (const Case& c : cases) {
    PlanOptions options = on(device_name, c.algorithm);
    options.runtime_shapes = c.runtime_shapes;
    const std::vector<Candidate> ranked = rank(c.layer, *options.device, options);
    const auto found = std::ranges::find_if(ranked, [&](const Candidate& candidate) {
      return candidate.name.find(c.feature) != std::string::npos;
    });
    ASSERT_NE(found, ranked.end()) << c.algorithm << " has no " << c.feature;
    options.algorithm = found->name;
    for (const KernelRef& kernel : Plan(manager, c.layer, options).kernels()) {
      compiles.emplace_back(describe(validated(c.layer)) + " as " + found->name,
                            manager.compile_async(kernel.pack, kernel.name, options.device->arch));
    }
  }
  ASSERT_GE(compiles.size(), cases.size());
  for (const auto& [what, compile] : compiles) EXPECT_EQ(compile.get().log, "") << what;
}

const Epilogue kBiasRelu{.bias = true, .activation = Activation::kRelu};
const Layer kLarge{.x = {64, 128, 28, 28}, .epilogue = kBiasRelu};
const Layer kSmall{
    .type = DataType::kBF16, .x = {1, 512, 7, 7}, .w = {512, 512, 3, 3}, .epilogue = kBiasRelu};
const Layer kStridedData{.pass = Pass::kBackwardData, .window = {.stride = {2}, .pad_low = {1}}};
const Layer kFilter{.pass = Pass::kBackwardFilter, .x = {64, 128, 28, 28}};
const Layer kTf32Data{
    .pass = Pass::kBackwardData, .type = DataType::kF32, .math = MathMode::kAllowTf32};
const Layer kLine{.x = {2, 32, 4000},
                  .w = {64, 32, 7},
                  .epilogue = {.scale = true, .activation = Activation::kGelu}};
const Layer kVolume{.x = {1, 48, 9, 21, 17}, .w = {35, 48, 3, 3, 3}};
const Layer kChannelsFirst{.layout = Layout::kChannelsFirst};

TEST(Compile, Halo) {
  expect_clean("h100", {{kLarge, "halo", "pingpong"},
                        {kLarge, "halo", "share_rows"},
                        {kSmall, "halo", "split"},
                        {kTf32Data, "halo"},
                        {kLine, "halo"},
                        {kVolume, "halo"},
                        {kLarge, "halo", "", true}});
}

TEST(Compile, Im2col) {
  Layer residual = kLarge;
  residual.epilogue.residual = static_cast<Problem>(kLarge).y;
  expect_clean("h100", {{kLarge, "im2col", "pingpong"},
                        {kLarge, "im2col", "share_columns"},
                        {kSmall, "im2col", "split"},
                        {kStridedData, "im2col"},
                        {residual, "im2col"},
                        {kLine, "im2col"},
                        {kVolume, "im2col"},
                        {kLarge, "im2col", "", true}});
}

TEST(Compile, AroundTheTmaKernels) {
  Layer grouped = kLarge, normed = kLarge;
  grouped.epilogue = {.bias = true, .residual = static_cast<Problem>(kLarge).y};
  grouped.prologue = {true, true, Per::kImageAndChannel, Activation::kSilu};
  grouped.statistics = {Per::kImageAndChannel, 32};
  normed.w[0] = 96;
  normed.channel_norm = {Norm::kLayer, true, true, Activation::kSilu};
  const Layer doubling{.pass = Pass::kBackwardData,
                       .x = {1, 256, 1024, 1024},
                       .w = {256, 256, 4, 4},
                       .window = {.stride = {2}, .pad_low = {1}},
                       .epilogue = {.bias = true}};
  expect_clean("h100", {{doubling, "im2col", "128x192/pingpong"},
                        {grouped, "halo", "transform2"},
                        {grouped, "halo", "transform6"},
                        {grouped, "im2col", "", true},
                        {normed, "halo", "pingpong"}});
}

TEST(Compile, Derivatives) {
  Layer skip{.pass = Pass::kBackwardData, .x = {64, 128, 28, 28}}, grouped = skip;
  skip.epilogue.residual = static_cast<Problem>(skip).x;
  skip.derivative = {.activation = Activation::kRelu, .from_result = true, .norm_groups = 128};
  grouped.derivative = {Activation::kSilu, false, true, Per::kImageAndChannel, 32, true, true};
  expect_clean("h100",
               {{skip, "im2col", "pingpong"}, {grouped, "halo"}, {grouped, "im2col", "", true}});
}

TEST(Compile, FilterAndBiasGradients) {
  const Layer bias{.pass = Pass::kBackwardBias, .x = {64, 128, 28, 28}};
  Layer strict = kFilter, tf32 = kFilter;
  strict.type = tf32.type = DataType::kF32;
  tf32.math = MathMode::kAllowTf32;
  expect_clean("h100", {{kFilter, "wgrad", "split_k"},
                        {tf32, "wgrad", "transform3"},
                        {tf32, "wgrad", "transform7", true},
                        {strict, "split"},
                        {kFilter, "wgrad", "split"},
                        {kFilter, "wgrad", "", true},
                        {bias, "bias_sum", "split_k"}});
}

TEST(Compile, Pointwise) {
  Layer layer{.x = {64, 256, 28, 28},
              .w = {512, 256, 1, 1},
              .window = {},
              .layout = Layout::kChannelsFirst};
  Layer data = layer, scaled = layer;
  data.pass = Pass::kBackwardData;
  layer.epilogue = {.bias = true, .residual = static_cast<Problem>(layer).y};
  scaled.epilogue = layer.epilogue;
  scaled.epilogue.scale = true;
  expect_clean("h100", {{scaled, "pointwise", "/wg2"},
                        {layer, "pointwise", "x256/wg2"},
                        {data, "pointwise", "pingpong"}});
}

TEST(Compile, Planar) {
  const Layer stem{.x = {8, 3, 64, 48},
                   .w = {64, 3, 7, 7},
                   .window = {.stride = {2}, .pad_low = {3}},
                   .epilogue = kBiasRelu};
  const Layer ragged{.x = {4, 96, 3001},
                     .w = {128, 96, 5},
                     .window = {.pad_low = {2}},
                     .layout = Layout::kChannelsFirst};
  const Layer pointwise{.w = {256, 128, 1, 1}, .window = {}, .layout = Layout::kChannelsFirst};
  Layer strided = kTf32Data, filter = kChannelsFirst, stem_filter = stem;
  strided.layout = Layout::kChannelsFirst;
  strided.window.stride = {2};
  filter.pass = stem_filter.pass = Pass::kBackwardFilter;
  stem_filter.epilogue = {};
  Layer strided_filter = filter, tf32_filter = filter;
  tf32_filter.type = DataType::kF32;
  tf32_filter.math = MathMode::kAllowTf32;
  strided_filter.window.stride = {2};
  Layer odd_filter = filter;
  odd_filter.x = {8, 128, 27, 19};
  expect_clean("h100", {{kChannelsFirst, "planar", "wg2"},
                        {stem, "planar"},
                        {strided, "planar"},
                        {strided, "planar", "interleaved"},
                        {ragged, "planar"},
                        {ragged, "planar", "", true},
                        {pointwise, "planar"},
                        {kChannelsFirst, "planar", "", true},
                        {filter, "planar_wgrad"},
                        {filter, "planar_wgrad", "", true},
                        {strided_filter, "picked"},
                        {tf32_filter, "picked", "256x128"},
                        {odd_filter, "picked"},
                        {filter, "turned", "wg3/shifted"},
                        {strided_filter, "turned", "wg2"}});
  expect_clean("sm_80", {{stem_filter, "planar_wgrad"}});
}

TEST(Compile, Mma) {
  expect_clean("sm_80", {{kLarge, "mma"},
                         {kStridedData, "mma"},
                         {kFilter, "mma"},
                         {kTf32Data, "mma"},
                         {kChannelsFirst, "mma"}});
  expect_clean("sm_120", {{kSmall, "mma"}, {kLarge, "mma", "", true}});
}

TEST(Compile, StrictF32AndLongStrides) {
  const Layer strict{.type = DataType::kF32, .layout = Layout::kChannelsFirst};
  const Layer transposed{.pass = Pass::kBackwardData,
                         .x = {2, 2, 8000},
                         .w = {300, 2, 500},
                         .window = {.stride = {150}},
                         .epilogue = kBiasRelu};
  expect_clean("h100", {{strict, "split", "halo"}, {transposed, "folded"}});
  expect_clean("sm_80", {{strict, "split_mma", "warp64x32"}});
}

TEST(Compile, Narrow) {
  const auto grouped = [](Pass pass, std::int64_t stride, Layout layout = Layout::kChannelsLast) {
    return Layer{.pass = pass,
                 .x = {32, 192, 30, 26},
                 .w = {192, 8, 3, 3},
                 .window = {.stride = {stride}, .pad_low = {1}, .groups = 24},
                 .layout = layout};
  };
  Layer tf32 = grouped(Pass::kBackwardFilter, 1);
  tf32.type = DataType::kF32;
  tf32.math = MathMode::kAllowTf32;
  const Layer volume{.x = {1, 32, 40, 64, 96}, .w = {32, 32, 3, 3, 3}, .epilogue = kBiasRelu};
  expect_clean("h100", {{grouped(Pass::kForward, 1), "narrow", "staged"},
                        {grouped(Pass::kBackwardFilter, 1), "narrow", "split_k"},
                        {grouped(Pass::kForward, 1, Layout::kChannelsFirst), "narrow", "staged"},
                        {grouped(Pass::kBackwardFilter, 2, Layout::kChannelsFirst), "narrow"},
                        {tf32, "narrow"},
                        {volume, "narrow"}});
  expect_clean("sm_80",
               {{grouped(Pass::kBackwardData, 2), "narrow", "", true},
                {tf32, "narrow", "", true},
                {grouped(Pass::kBackwardData, 2, Layout::kChannelsFirst), "narrow", "", true}});
}

TEST(Compile, DepthwiseAndBanded) {
  using enum Pass;
  using enum Layout;
  const Dims x{32, 160, 40, 48};
  expect_clean("h100", {{depthwise_layer(kForward, kChannelsLast, x, 5), "depthwise", "stages2"},
                        {depthwise_layer(kBackwardFilter, kChannelsLast, x, 3, 2), "depthwise"},
                        {depthwise_layer(kForward, kChannelsFirst, x, 21), "banded"},
                        {depthwise_layer(kBackwardFilter, kChannelsFirst, x, 21), "banded"}});
  expect_clean("sm_80",
               {{depthwise_layer(kBackwardData, kChannelsFirst, x, 3, 2), "depthwise", "", true},
                {depthwise_layer(kBackwardData, kChannelsLast, x, 13), "banded", "", true}});
}

TEST(Compile, LongStridesFiltersAndDilations) {
  const Layer patches{.pass = Pass::kBackwardData,
                      .x = {64, 3, 224, 224},
                      .w = {768, 3, 16, 16},
                      .window = {.stride = {16}}};
  expect_clean("h100", {{patches, "patch", "im2col:64x256/pingpong"}});
  expect_clean("sm_80", {{audio_layer(Pass::kForward, 1, 128, 1), "depthwise"},
                         {audio_layer(Pass::kBackwardFilter, 1, 128, 1), "depthwise"},
                         {audio_layer(Pass::kBackwardData, 1, 3, 512), "depthwise"},
                         {audio_layer(Pass::kBackwardFilter, 16, 45, 1), "narrow"}});
}

TEST(Compile, FmaAndDirect) {
  const Layer doubles{
      .type = DataType::kF64,
      .epilogue = {.activation = Activation::kExpression, .expression = "v * coefficient + 1"}};
  expect_clean("sm_75", {{kSmall, "fma"}, {kSmall, "direct"}, {kFilter, "direct"}});
  expect_clean("sm_86", {{Layer{.type = DataType::kF32}, "fma"},
                         {doubles, "fma"},
                         {kStridedData, "direct", "", true}});
}

TEST(Compile, FusedPairs) {
  Layer small = kLarge, wide = kLarge;
  small.w[0] = 56;
  small.second_channels = 136;
  wide.second_channels = 1024;
  expect_clean("h100", {{small, "halo", "pingpong"}, {wide, "im2col"}, {small, "direct"}});
  expect_clean("sm_86", {{small, "mma"}, {wide, "mma"}});
}

TEST(Compile, LongFilters) {
  const auto line = [](std::int64_t taps) {
    return Layer{.type = DataType::kF32,
                 .x = {2, 3, 100000},
                 .w = {3, 1, taps},
                 .window = {.groups = 3},
                 .layout = Layout::kChannelsFirst};
  };
  expect_clean("sm_80", {{line(2047), "window"},
                         {line(9), "window"},
                         {line(2047), "fft", "8192"},
                         {line(20000), "fft", "4096"}});
}

TEST(Compile, ABadExpressionComesBackWithTheCompilersWords) {
  KernelManager manager({.cache_dir = "off"});
  const Layer layer{
      .epilogue = {.activation = Activation::kExpression, .expression = "softplus(v)"}};
  const KernelRef kernel = Plan(manager, layer, on("sm_80", "direct")).kernels().at(0);
  EXPECT_THAT(error_of([&] { manager.compile(kernel.pack, kernel.name, Arch::parse("sm_80")); }),
              ::testing::HasSubstr("\"softplus\" is undefined"));
}

}  // namespace
}  // namespace kiln::conv::testing
