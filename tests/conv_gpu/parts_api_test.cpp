#include <fmt/format.h>
#include <gmock/gmock.h>

#include <cmath>

#include "conv_gpu/rig.h"
#include "kernels/layers.h"
#include "support/gpu.h"

// How a plan with a prologue, resampling, a channel norm and statistics behaves for its caller.
namespace kiln::conv {
namespace {

using ::testing::HasSubstr;

// `size` is the batch, height and width.
Problem decoder_layer(const Dims& size = {2, 5, 7}, Padding padding = Padding::kZeros) {
  Problem problem = testing::Layer{.x = {size[0], 16, size[1], size[2]},
                                   .w = {24, 16, 3, 3},
                                   .window = {.pad_low = {1}, .padding = padding, .upsample = {2}},
                                   .epilogue = {.bias = true}};
  problem.epilogue.residual = problem.y;
  problem.prologue = {
      .a = true, .b = true, .per = Per::kImageAndChannel, .activation = Activation::kSilu};
  problem.channel_norm = {.weight = true, .bias = true, .activation = Activation::kSilu};
  problem.statistics = {.per = Per::kImageAndChannel, .norm_groups = 4, .affine = true};
  return validated(problem);
}

class ConvPartsApi : public ::testing::Test {
 protected:
  void SetUp() override { KILN_REQUIRE_GPU(); }

  static ::testing::AssertionResult is_right(const Plan& plan, const HostData& data,
                                             tools::Placement placement = {}) {
    const Problem& actual = data.call.problem;
    const Sizes sizes{actual.x, actual.y, actual.epilogue.residual};
    placement.workspace = plan.workspace_size(sizes);
    const OwnedStream stream;
    DeviceBuffer memory;
    const DeviceData device(data, placement, memory, stream);
    device.reset(placement.workspace);
    plan.execute(device.operands(placement.workspace), stream,
                 {.scalars = data.call.scalars, .sizes = &sizes});
    // Other sizes and pointers may take other algorithms than the plan names.
    const tools::Verdict verdict =
        device.check(Expectation(data), placement.workspace, {.folded_filter = true});
    return ::testing::AssertionResult(verdict.ok()) << plan.name() << ": " << verdict.describe();
  }

  static HostData data_for(const tools::Call& call) {
    return HostData::generate(call, Fill::kGaussian, 1);
  }

  KernelManager manager{{.tune = false}};
  Problem problem = decoder_layer();
};

TEST_F(ConvPartsApi, NeedsNoWorkspaceAndNoImage) {
  const Plan plan(manager, problem, {.workspace_limit = 0});
  EXPECT_EQ(plan.workspace_size(), 0);
  EXPECT_TRUE(is_right(plan, data_for({problem})));
  const Problem empty = decoder_layer({0, 5, 7});
  EXPECT_TRUE(is_right(Plan(manager, empty), data_for({empty})));
}

TEST_F(ConvPartsApi, AnyOperandMayBeMisaligned) {
  const Plan plan(manager, problem);
  const HostData data = data_for({problem});
  for (const auto& [id, name, role, tensor] : operands_of(problem))
    EXPECT_TRUE(is_right(plan, data, {.misalignment = {{id, size_of(tensor.type)}}})) << name;
}

TEST_F(ConvPartsApi, RunsOnOtherSizes) {
  const Plan plan(manager, decoder_layer({2, 5, 7}, Padding::kReflect), {.runtime_shapes = true});
  for (const Dims& size : {Dims{1, 1, 1}, {3, 9, 4}, {1, 2, 35}, {0, 4, 4}})
    EXPECT_TRUE(is_right(plan, data_for({decoder_layer(size, Padding::kReflect)})))
        << to_string(size);
}

// The reference keeps each to the pixels, channels and groups that meet it.
TEST_F(ConvPartsApi, KeepsANanOrAnInfinityToWhatItMeets) {
  const Plan plan(manager, problem);
  const std::pair<OperandId, Dims> places[] = {
      {kZ, {1, 7, 3, 3}}, {kBias, {23}}, {kChannelNormWeight, {2}}, {kNormBias, {9}}};
  for (const double value : {std::nan(""), HUGE_VAL}) {
    for (const auto& [id, index] : places) {
      HostData data = data_for({problem});
      data.inputs.at(id).set(index, value);
      EXPECT_TRUE(is_right(plan, data)) << value << " in " << static_cast<char>(id);
    }
  }
  HostData data = data_for({problem});
  data.inputs.at(kPrologueB).set({1, 0}, std::nan(""));
  EXPECT_TRUE(is_right(plan, data));
}

TEST_F(ConvPartsApi, NewScalarsCompileNothingAndTheResidualMayBeTheOutput) {
  const Plan plan(manager, problem);
  plan.preload();
  const std::uint64_t compiles = manager.statistics().compiles;
  EXPECT_TRUE(is_right(plan, data_for({problem, {.beta = -2, .epsilon = 3}, {}, true})));
  EXPECT_EQ(manager.statistics().compiles, compiles);
}

TEST_F(ConvPartsApi, FullDebuggingChangesNoResult) {
  KernelManager debugging({.debug = DebugMode::kFull, .tune = false});
  EXPECT_TRUE(is_right(Plan(debugging, problem), data_for({problem})));
  problem.channel_norm->in_place = true;
  EXPECT_TRUE(is_right(Plan(debugging, problem), data_for({problem, {}, {}, true})));
}

TEST_F(ConvPartsApi, RefusesAMissingOperandAndAnOutputThatOverlapsAnother) {
  const Plan plan(manager, problem);
  const Rig rig({problem});
  const Operands given = rig.device.operands(kWorkspace);
  const auto refusal = [&](const Operands& operands) {
    return testing::error_of([&] { plan.execute(operands, rig.stream); });
  };
  const std::vector<OperandInfo> all = operands_of(problem);
  for (const OperandInfo& moved : all) {
    Operands others;
    others.workspace(given.workspace(), kWorkspace);
    for (const OperandInfo& other : all) {
      if (other.id != moved.id) others.set(other.id, given.at(other.id));
    }
    EXPECT_THAT(refusal(others), HasSubstr(fmt::format("needs operand {} ", moved.name)));
    for (const OperandInfo& output : all) {
      if (output.role != Role::kOutput || output.id == moved.id ||
          (output.id == kY && moved.id == kZ)) {
        continue;
      }
      EXPECT_THAT(refusal(Operands(others).set(moved.id, given.at(output.id))),
                  HasSubstr("overlaps its"))
          << moved.name << " on " << output.name;
    }
  }
}

TEST(ConvPartsPlan, HasFallbacksForAnEmptyBatch) {
  KernelManager manager({.cache_dir = "off"});
  const Problem empty = decoder_layer({0, 5, 7});
  const Plan plan(manager, decoder_layer(), testing::on("h100"));
  EXPECT_LE(plan.workspace_size({empty.x, empty.y}), plan.workspace_size());
}

TEST(ConvPartsPlan, SaysWhichPartsAreFused) {
  KernelManager manager({.cache_dir = "off"});
  const auto described = [&](const Problem& problem, const std::string& algorithm) {
    return Plan(manager, problem, testing::on("h100", algorithm)).describe();
  };
  Problem problem = decoder_layer({2, 5, 7}, Padding::kReflect);
  EXPECT_THAT(described(problem, "statistics_pass"), HasSubstr("statistics: a pass of its own"));
  problem.statistics.reset();
  EXPECT_THAT(described(problem, "norm_pass"), HasSubstr("channel norm: a pass of its own"));
  problem.channel_norm.reset();
  for (const std::string part : {"prologue", "upsampling", "padding"}) {
    EXPECT_THAT(described(problem, "source_pass"), HasSubstr(part + ": a pass of its own"));
    EXPECT_THAT(described(problem, "direct"), HasSubstr(part + ": fused"));
  }
  EXPECT_THAT(described(decoder_layer(), "upsampled"), HasSubstr("upsampling: folded"));
}

}  // namespace
}  // namespace kiln::conv
