#include <gmock/gmock.h>

#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cmath>
#include <cstdlib>
#include <thread>

#include "kernels/rig.h"

namespace kiln::conv::testing {
namespace {

using ::testing::HasSubstr;
using PlanTest = OnFakeGpu;

const ManagerOptions kUncached{.cache_dir = "off"};

Sizes sizes_of(const Problem& problem) { return {problem.x, problem.y}; }

TEST_F(PlanTest, RunsOnEveryArchitecture) {
  for (const char* arch : {"sm_90", "sm_75", "sm_86", "sm_89", "sm_120"}) {
    const int device = fake::ordinal(arch);
    KernelManager manager({.cache_dir = "off", .device = device});
    const OwnedStream stream(device);
    const DeviceBuffer own(3 * kRoom, stream);
    const Plan plan(manager, kTiny);
    plan.execute(
        Operands{}.set(kX, own.get()).set(kW, own.get() + kRoom).set(kY, own.get() + 2 * kRoom),
        stream);
    synchronize(stream);
    EXPECT_EQ(fake::launches().back().device, device) << arch;
    EXPECT_EQ(DevicePtr(last_params().out), own.get() + 2 * kRoom) << arch;
  }
}

TEST_F(PlanTest, PlanningCompilesNothingAndScalarsNeverDo) {
  KernelManager manager(kUncached);
  const Plan plan(manager, kTiny);
  EXPECT_EQ(manager.statistics().compiles, 0U);
  plan.execute(operands(), nullptr);
  plan.execute(operands(), nullptr, {.scalars = {.alpha = 0.1, .beta = 3}});
  synchronize(nullptr);
  EXPECT_EQ(manager.statistics().compiles, 1U);
  EXPECT_EQ(last_params().scalars.alpha, 0.1);
  EXPECT_EQ(last_params().scalars.beta, 3);
  EXPECT_EQ(last_params().z, last_params().out);
}

TEST_F(PlanTest, BadOperandsAreNamedAndNothingIsLaunched) {
  KernelManager manager(kUncached);
  const Plan plan(manager,
                  Layer{.pass = Pass::kBackwardFilter, .x = {64, 16, 20, 20}, .w = kTiny.w},
                  {.algorithm = "mma"});
  ASSERT_GT(plan.workspace_size(), 0U);
  const auto run = [&](const Operands& given) {
    return error_of([&] { plan.execute(given, nullptr); });
  };
  EXPECT_THAT(run(Operands{}.set(kX, slot(0)).set(kDy, slot(1))), HasSubstr("needs operand dw"));
  EXPECT_THAT(run(Operands{}.set(kX, nullptr).set(kDy, slot(1)).set(kDw, slot(2))),
              HasSubstr("x is null"));
  EXPECT_THAT(run(operands(1)), HasSubstr("where no f16 can start"));
  EXPECT_THAT(run(operands().workspace(slot(3), 7)),
              HasSubstr(std::to_string(plan.workspace_size()) + " bytes of workspace, but got 7"));
  EXPECT_EQ(fake::calls("cuLaunchKernel") + fake::calls("cuLaunchKernelEx"), 0U);
}

TEST_F(PlanTest, WhatIsWrittenMayOverlapOnlyItsResidual) {
  KernelManager manager(kUncached);
  Problem problem = kTiny;
  problem.epilogue = {.bias = true, .residual = problem.y};
  const Plan plan(manager, problem, {.algorithm = "direct"});
  const auto run = [&](OperandId moved, DevicePtr to) {
    std::map<OperandId, DevicePtr> given{
        {kX, slot(0)}, {kW, slot(1)}, {kY, slot(2)}, {kBias, slot(3)}, {kZ, slot(4)}};
    given[moved] = to;
    return error_of([&] { plan.execute(Operands{}.set(given), nullptr); });
  };
  const std::int64_t y_bytes = problem.y.span_bytes();
  EXPECT_THAT(run(kX, slot(2)), ::testing::ContainsRegex("y at .* overlaps its x"));
  EXPECT_THAT(run(kW, slot(2) + (y_bytes - 2)), HasSubstr("overlaps its w"));
  EXPECT_THAT(run(kBias, slot(2) + -2), HasSubstr("overlaps its bias"));
  EXPECT_THAT(run(kZ, slot(2) + 48), HasSubstr("overlaps its z"));
  EXPECT_EQ(fake::calls("cuLaunchKernel") + fake::calls("cuLaunchKernelEx"), 0U);
  EXPECT_EQ(run(kZ, slot(2)), "no error");
  EXPECT_EQ(run(kW, slot(2) + y_bytes), "no error");
  EXPECT_EQ(run(kW, slot(0)), "no error");

  const Plan split(manager,
                   Layer{.pass = Pass::kBackwardFilter, .x = {64, 16, 20, 20}, .w = kTiny.w},
                   {.algorithm = "mma"});
  EXPECT_THAT(error_of([&] { split.execute(operands().workspace(slot(2), 2 * kRoom), nullptr); }),
              ::testing::ContainsRegex("workspace at .* overlaps its dy"));
  synchronize(nullptr);
}

// As in a DenseNet, whose layers append their channels to those that they read.
TEST_F(PlanTest, SlicesOfOneTensorMayInterleave) {
  KernelManager manager(kUncached);
  Problem problem = kTiny;
  problem.x.strides = problem.y.strides = {1200, 1, 200, 40};
  const Plan plan(manager, problem, {.algorithm = "direct"});
  const auto run = [&](std::int64_t first_channel) {
    const Operands given =
        Operands{}.set(kX, slot(0)).set(kW, slot(1)).set(kY, slot(0) + 2 * first_channel);
    return error_of([&] { plan.execute(given, nullptr); });
  };
  EXPECT_EQ(run(16), "no error");
  EXPECT_THAT(run(15), HasSubstr("overlaps its x"));
  EXPECT_THAT(run(17), HasSubstr("overlaps its x"));
  synchronize(nullptr);
}

TEST_F(PlanTest, TheEnvironmentCanTurnTf32Off) {
  const Layer layer{.type = DataType::kF32, .math = MathMode::kAllowTf32};
  const auto planned = [&](const char* value) {
    setenv("NVIDIA_TF32_OVERRIDE", value, 1);
    KernelManager manager(kUncached);
    const std::string name = Plan(manager, layer).name();
    const MathMode math = rank(layer, manager.device())[0].math;
    const std::string strict = Plan(manager, Layer{.type = DataType::kF32}).name();
    unsetenv("NVIDIA_TF32_OVERRIDE");
    return std::pair(name == strict, math);
  };
  EXPECT_EQ(planned("0"), std::pair(true, MathMode::kStrict));
  EXPECT_EQ(planned("1"), std::pair(false, MathMode::kAllowTf32));
}

TEST_F(PlanTest, DroppedPlansForADescribedDeviceAreForgotten) {
  KernelManager manager({.cache_dir = "off", .max_modules = 16});
  for (std::int64_t batch = 1; batch <= 700; ++batch)
    Plan(manager, Layer{.x = {batch, 16, 6, 5}, .w = kTiny.w}, on("h100", "direct"));
  EXPECT_EQ(manager.statistics().kernels, 512U);  // those of the plans that the manager remembers
}

TEST_F(PlanTest, AChildForkedDuringPlanningCanPlan) {
  KernelManager manager(kUncached);
  const PlanOptions options = on("h100", "direct");
  const Problem problem = kTiny;
  const Plan plan(manager, problem, options);
  const Sizes sizes = sizes_of(problem);
  const auto look_up = [&] { return Plan(manager, problem, options).workspace_size(sizes); };
  look_up();
  std::atomic<bool> done = false;
  std::thread planner([&] {
    while (!done) look_up();
  });
  int status = 0;
  for (int forks = 0; forks < 100 && status == 0; ++forks) {
    const pid_t child = fork();
    if (child == 0) {
      alarm(10);
      _exit(static_cast<int>(look_up()));
    }
    waitpid(child, &status, 0);
  }
  done = true;
  planner.join();
  EXPECT_EQ(status, 0);
}

TEST_F(PlanTest, AMisalignedPointerTakesAnotherKernelAndNoMoreWorkspace) {
  KernelManager manager(kUncached);
  const Plan plan(manager, kTiny, {.algorithm = "halo"});
  ASSERT_EQ(plan.workspace_size(), 0U);
  plan.execute(operands(2).workspace(nullptr, 0), nullptr);
  synchronize(nullptr);
  EXPECT_THAT(fake::launches().back().symbol, ::testing::ContainsRegex("mma|narrow"));
  EXPECT_EQ(DevicePtr(last_params().x), slot(0) + 2);
}

TEST_F(PlanTest, ChangingSizesShareOneKernel) {
  KernelManager manager(kUncached);
  const Plan plan(manager, kTiny, {.runtime_shapes = true});
  for (std::int64_t side = 3; side < 40; ++side) {
    const Sizes sizes = sizes_of(Layer{.x = {side % 5 + 1, 16, side, 44 - side}, .w = kTiny.w});
    plan.execute(operands(), nullptr, {.sizes = &sizes});
    synchronize(nullptr);
    EXPECT_EQ(last_params().extents.x[1], side);
  }
  EXPECT_EQ(manager.statistics().compiles, 1U);

  const Sizes wider = sizes_of(Layer{.x = {2, 32, 6, 5}, .w = {24, 32, 3, 3}});
  EXPECT_THAT(error_of([&] { plan.execute(operands(), nullptr, {.sizes = &wider}); }),
              HasSubstr("came as f16 2x32x6x5"));
}

TEST_F(PlanTest, AnEmptyBatchLaunchesOnlyToClearAGradient) {
  KernelManager manager(kUncached);
  const Operands empty = Operands{}.set(kX, nullptr).set(kW, slot(1)).set(kY, nullptr);
  Plan(manager, Layer{.x = {0, 16, 6, 5}, .w = kTiny.w}).execute(empty, nullptr);
  EXPECT_EQ(manager.statistics().compiles, 0U);
  Plan(manager, Layer{.pass = Pass::kBackwardFilter, .x = {0, 16, 6, 5}, .w = kTiny.w})
      .execute(empty, nullptr);
  synchronize(nullptr);
  EXPECT_EQ(DevicePtr(last_params().out), slot(1));
}

TEST_F(PlanTest, AnUnfusedPairMeetsInTheWorkspace) {
  KernelManager manager(kUncached);
  const Problem pair = Layer{.x = kTiny.x, .w = kTiny.w, .second_channels = 8};
  const Plan plan(manager, pair, {.algorithm = "unfused"});
  EXPECT_GE(plan.workspace_size(), static_cast<std::size_t>(pair.y.span_bytes()));
  plan.execute(operands().set(kW1, slot(1)), nullptr);
  synchronize(nullptr);
  ASSERT_EQ(fake::launches().size(), 2U);
  EXPECT_EQ(DevicePtr(fake::launches()[0].param<device::Params>(0).out), slot(3));
  EXPECT_EQ(DevicePtr(last_params().x), slot(3));
  EXPECT_EQ(Plan(manager, pair, {.workspace_limit = 0}).workspace_size(), 0U);
}

TEST_F(PlanTest, EachHalfOfAPairIsDescribedByItself) {
  KernelManager manager(kUncached);
  Problem pair = Layer{.prologue = Prologue{.a = true}};
  const Window reflected{.pad_low = {1}, .padding = Padding::kReflect};
  pair.second = {.w = Tensor::packed(DataType::kF16, {256, 256, 3, 3}, Layout::kChannelsLast),
                 .y = pair.y,
                 .window = reflected};
  const std::vector<Candidate> all = rank(pair, DeviceInfo::named("h100"));
  const auto found = std::ranges::find_if(all, [](const Candidate& each) {
    return each.name.starts_with("unfused:halo:") &&
           each.name.find("+source_pass:") != each.name.npos;
  });
  ASSERT_NE(found, all.end());
  const std::string text = Plan(manager, pair, on("h100", found->name)).describe();
  EXPECT_THAT(text, HasSubstr("prologue: fused"));
  EXPECT_THAT(text, HasSubstr("second padding: a pass of its own"));
}

TEST_F(PlanTest, AnImageTooLargeForThePassesOfTrainingIsRefused) {
  KernelManager manager(kUncached);
  const auto line = [](std::int64_t pixels, bool derivative) {
    Problem problem = Layer{.pass = Pass::kBackwardData, .x = {1, 1, pixels}, .w = {1, 1, 3}};
    if (derivative) {
      problem.derivative = {.activation = Activation::kRelu};
    } else {
      problem.norm_backward = NormBackward{};
    }
    return problem;
  };
  for (const bool derivative : {false, true}) {
    const Problem vast = line(1 << 30, derivative);
    EXPECT_THAT(error_of([&] { Plan(manager, vast); }), HasSubstr("in 30 bits"));
    const Plan plan(manager, line(64, derivative));
    EXPECT_THAT(error_of([&] { return plan.workspace_size(sizes_of(vast)); }),
                HasSubstr("too large"));
  }
}

TEST_F(PlanTest, AResultGivesNoDerivativeUnderANegativeSlope) {
  KernelManager manager(kUncached);
  Layer layer = kTiny;
  layer.derivative = {.activation = Activation::kLeakyRelu, .from_result = true};
  const Plan plan(manager, layer);
  const auto execute = [&] {
    plan.execute(operands().set(kActivated, slot(0) + kRoom / 2), nullptr,
                 {.scalars = {.derivative_coefficient = -0.5}});
  };
  EXPECT_THAT(error_of(execute), HasSubstr("derivative_coefficient is -0.5"));
}

TEST_F(PlanTest, BadScalarsAreNamedAndNothingIsLaunched) {
  KernelManager manager(kUncached);
  const auto refusal = [&](const Problem& problem, const Scalars& scalars) {
    return error_of([&] { Plan(manager, problem).execute(operands(), nullptr, {scalars}); });
  };
  Layer layer = kTiny;
  layer.channel_norm = {.in_place = true};
  EXPECT_THAT(refusal(layer, {.epsilon = -1e-5}), HasSubstr("epsilon is -1e-05"));
  EXPECT_THAT(refusal(layer, {.epsilon = NAN}), HasSubstr("epsilon is nan"));
  EXPECT_THAT(refusal(kTiny, {.output_scale = 2}), HasSubstr("the inputs aren't of 8 bits"));

  Layer integers = kTiny;
  integers.type = DataType::kI8;
  for (const double scale : {0.0, 1e-40, 1e40, std::nan("")})
    EXPECT_THAT(refusal(integers, {.output_scale = scale}), HasSubstr("f32 can't divide"));
  Problem sums = integers;
  sums.y.type = DataType::kI32;
  for (const Scalars& scalars : {Scalars{.alpha = 2}, {.beta = 1}, {.output_scale = 2}})
    EXPECT_THAT(refusal(sums, scalars), HasSubstr("an i32 output is the bare sum"));
  EXPECT_TRUE(fake::launches().empty());
  EXPECT_EQ(refusal(layer, {.epsilon = 0}), "no error");
}

TEST_F(PlanTest, AFusedPairIsOneLaunchWithBothSetsOfScalars) {
  KernelManager manager(kUncached);
  const Plan plan(manager, Layer{.x = kTiny.x, .w = kTiny.w, .second_channels = 8},
                  {.algorithm = "mma"});
  EXPECT_EQ(plan.workspace_size(), 0U);
  plan.execute(operands().set(kW1, slot(4)), nullptr,
               {.scalars = {.alpha = 2}, .second = {.alpha = 3}});
  synchronize(nullptr);
  ASSERT_EQ(fake::launches().size(), 1U);
  const auto both = fake::launches()[0].param<device::Chain<device::Params, 2>>(0);
  EXPECT_EQ(both.first().scalars.alpha, 2);
  EXPECT_EQ(both.last().scalars.alpha, 3);
  EXPECT_EQ(DevicePtr(both.last().w), slot(4));
  EXPECT_EQ(DevicePtr(both.last().out), slot(2));
}

TEST_F(PlanTest, OutlivesItsManager) {
  std::optional<Plan> plan;
  {
    KernelManager manager(kUncached);
    plan.emplace(manager, kTiny, PlanOptions{.algorithm = "direct"});
  }
  plan->execute(operands(), nullptr);
  synchronize(nullptr);
  EXPECT_EQ(fake::launches().size(), 1U);
  plan.reset();
  EXPECT_EQ(fake::live_modules(), 0U);
}

TEST_F(PlanTest, ASeenProblemIsNotPlannedAgainButAnotherIs) {
  KernelManager manager(kUncached);
  const Plan plan(manager, kTiny);
  EXPECT_EQ(&Plan(manager, kTiny).problem(), &plan.problem());
  EXPECT_NE(&Plan(manager, kTiny, {.deterministic = true}).problem(), &plan.problem());
  Layer flipped = kTiny;
  flipped.window.flip = true;
  EXPECT_TRUE(Plan(manager, flipped).problem().window.flip);
}

// As when the pack was made for a GPU with other rates, where that candidate comes first.
TEST_F(PlanTest, WithoutACompilerARunnerUpInAPackServes) {
  const auto pack =
      std::filesystem::temp_directory_path() / ("kiln-plan-" + std::to_string(getpid()));
  KernelManager builder(kUncached);
  const std::string runner_up = shortlist(kTiny, builder.device()).at(2).name;
  Plan(builder, kTiny, {.algorithm = runner_up}).execute(operands(), nullptr);
  builder.export_pack(pack);

  KernelManager deployed({.cache_dir = "off", .pack_path = {{pack}}, .jit = false});
  const Plan plan(deployed, kTiny);
  EXPECT_EQ(plan.name(), runner_up);
  plan.execute(operands(), nullptr);
  synchronize(nullptr);
  std::filesystem::remove_all(pack);
}

TEST_F(PlanTest, APlanForHopperSaysSoOnAnotherGpu) {
  KernelManager manager(kUncached);
  const KernelRef kernel = Plan(manager, kTiny, on("h100", "halo")).kernels().at(0);
  EXPECT_THAT(error_of([&] { manager.compile(kernel.pack, kernel.name, Arch::parse("sm_86")); }),
              HasSubstr("made for a Hopper GPU"));
}

}  // namespace
}  // namespace kiln::conv::testing
