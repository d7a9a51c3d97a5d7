#include <gmock/gmock.h>

#include <set>

#include "conv/plan/selection.h"
#include "kernels/choices.h"

// Each candidate that selection offers can be built and launched.
namespace kiln::conv::testing {
namespace {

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

TEST(Candidates, EveryCandidateFitsItsDeviceAndItsWorkspace) {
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

TEST(Candidates, ALongGridOfOneWaveCanNotPileUpOnAFewSms) {
  const auto fit_on_an_sm = [](std::int64_t channels) {
    const Layer layer{.type = DataType::kF32,
                      .x = {8, channels, 32, 32},
                      .w = {64, channels, 1, 1},
                      .window = {}};
    const Request request = make_request(validated(layer), DeviceInfo::named("h100"), {});
    const Steps steps =
        rank_choices(request, "split_mma:64x32x32/warp32x16").front().build(request).value();
    EXPECT_EQ(steps[0].geometry.grid.x, 256);
    return request.device.shared_per_sm / (steps[0].geometry.shared + 1024);
  };
  EXPECT_EQ(fit_on_an_sm(2048), 2);
  EXPECT_GT(fit_on_an_sm(64), 2);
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

TEST(Candidates, NarrowCandidatesFitTheirDeviceAtAnySize) {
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

TEST(Candidates, DepthwiseAndBandedCandidatesFitTheirDeviceAtAnySize) {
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

TEST(Candidates, RunTimeShapesCompileNoSizeIn) {
  for (const Pass pass :
       {Pass::kForward, Pass::kBackwardData, Pass::kBackwardFilter, Pass::kBackwardBias}) {
    expect_one_kernel_for_all_sizes({.pass = pass});
    expect_one_kernel_for_all_sizes({.pass = pass, .layout = Layout::kChannelsFirst});
  }
}

// With its sizes compiled in, it reads a padded copy of its filter.
Layer long_layer(Pass pass) { return {.pass = pass, .x = {32, 80, 112, 96}, .w = {112, 80, 3, 3}}; }

TEST(Candidates, RunTimeShapesKeepTheirKernelsWhenALayerGetsShort) {
  for (const Pass pass : {Pass::kForward, Pass::kBackwardData}) {
    for (const char* algorithm : {"halo", "im2col"})
      expect_fit_at_any_size(long_layer(pass), {1, 80, 9, 7}, "h100", algorithm);
  }
}

TEST(Candidates, ALimitOfItsOwnWorkspaceLeavesACandidateAsItIs) {
  const DeviceInfo h100 = DeviceInfo::named("h100");
  for (const Pass pass : {Pass::kForward, Pass::kBackwardData}) {
    for (const char* algorithm : {"halo", "im2col"}) {
      const Candidate best = rank(long_layer(pass), h100, {.algorithm = algorithm}).at(0);
      ASSERT_GT(best.workspace, 0U);
      const Candidate again =
          rank(long_layer(pass), h100, {.workspace_limit = best.workspace, .algorithm = best.name})
              .at(0);
      EXPECT_EQ(again.workspace, best.workspace) << best.name;
    }
  }
}

}  // namespace
}  // namespace kiln::conv::testing
