#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <thread>

#include "conv_gpu/rig.h"
#include "driver/owned.h"
#include "support/gpu.h"
#include "verify/compile.h"
#include "verify/random_problem.h"

namespace kiln::conv {
namespace {

bool same_bytes(const HostTensor& a, const HostTensor& b) {
  return std::memcmp(a.data(), b.data(), a.bytes()) == 0;
}

class ConvApi : public ::testing::TestWithParam<const char*> {
 protected:
  void SetUp() override { KILN_REQUIRE_GPU(); }

  // With no disk, no other run's tuning records play a part.
  KernelManager manager{{.cache_dir = "off", .tune = false}};
  Problem problem = layer(GetParam());
  PlanOptions options{.workspace_limit = kWorkspace};
};

TEST_P(ConvApi, FindLeavesTheCallersBuffersAlone) {
  const Rig rig({problem, {.beta = 1}, {}, problem.epilogue.residual.has_value()});
  const Operands operands = rig.device.operands(kWorkspace);
  const std::vector<FindResult> results =
      find(manager, problem, options,
           {.max_candidates = 6, .operands = &operands, .stream = rig.stream});
  for (const auto& [id, tensor] : rig.host.inputs) {
    EXPECT_TRUE(same_bytes(rig.device.download(id), tensor)) << static_cast<char>(id);
  }

  ASSERT_FALSE(results.empty());
  for (const FindResult& result : results) {
    EXPECT_EQ(result.status, FindResult::Status::kOk)
        << result.candidate.name << ": " << result.message;
    EXPECT_GT(result.microseconds, 0);
  }
  EXPECT_TRUE(std::ranges::is_sorted(results, {}, &FindResult::microseconds));
  const Plan plan(manager, problem, {.workspace_limit = kWorkspace, .tune = true});
  EXPECT_EQ(plan.name(), results[0].candidate.name);
  rig.execute(plan);
  EXPECT_TRUE(rig.is_right());
}

TEST_P(ConvApi, FindKeepsToItsLimits) {
  const std::vector<FindResult> results =
      find(manager, problem, {.workspace_limit = 0, .deterministic = true},
           {.max_results = 1, .max_candidates = 3});
  ASSERT_EQ(results.size(), 1);
  EXPECT_EQ(results[0].status, FindResult::Status::kOk) << results[0].message;
  EXPECT_EQ(results[0].candidate.workspace, 0);
  EXPECT_TRUE(results[0].candidate.deterministic);
}

TEST_P(ConvApi, AFirstUseCanBeCapturedAndOutlivesItsPlan) {
  const Rig rig({problem});
  const Stream stream = rig.stream;
  const driver::ContextScope scope(stream, 0);
  const driver::Api& cuda = driver::api();
  driver::OwnedGraph graph(scope.context());
  ASSERT_EQ(cuda.stream_begin_capture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL), CUDA_SUCCESS);
  EXPECT_NO_THROW(rig.execute(Plan(manager, problem, options)));
  ASSERT_EQ(cuda.stream_end_capture(stream, graph.out()), CUDA_SUCCESS);
  EXPECT_FALSE(rig.is_right()) << "a capture must run nothing";
  manager.trim_to(0);

  driver::OwnedGraphExec replay(scope.context());
  ASSERT_EQ(cuda.graph_instantiate(replay.out(), graph.get(), 0), CUDA_SUCCESS);
  // The second replay meets the workspace as the first left it.
  for (int round = 0; round < 2; ++round) {
    ASSERT_EQ(cuda.graph_launch(replay.get(), stream), CUDA_SUCCESS);
    EXPECT_TRUE(rig.is_right());
  }
}

TEST_P(ConvApi, OnePlanRunsOnTwoStreamsAtOnce) {
  const Plan plan(manager, problem, options);
  const std::array<Rig, 2> rigs = {Rig({problem}, Fill::kIntegers, 1),
                                   Rig({problem}, Fill::kIntegers, 2)};
  {
    const auto repeat = [&](const Rig& rig) {
      for (int round = 0; round < 200; ++round) EXPECT_NO_THROW(rig.execute(plan));
    };
    const std::jthread other([&] { repeat(rigs[0]); });
    repeat(rigs[1]);
  }
  for (const Rig& rig : rigs) EXPECT_TRUE(rig.is_right());
}

TEST_P(ConvApi, DeterministicModeRepeatsItsBits) {
  options.deterministic = true;
  const Plan plan(manager, problem, options);
  const Rig rig({problem}, Fill::kGaussian);
  rig.execute(plan);
  EXPECT_TRUE(rig.is_right());
  const HostTensor first = rig.device.output();
  for (int round = 0; round < 20; ++round) {
    rig.device.reset(kWorkspace);
    rig.execute(plan);
    ASSERT_TRUE(same_bytes(rig.device.output(), first)) << plan.name();
  }
}

TEST_P(ConvApi, NewScalarsCompileNothing) {
  const Plan plan(manager, problem, options);
  plan.preload();
  const std::uint64_t compiles = manager.statistics().compiles;
  for (const Scalars& scalars :
       {Scalars{.alpha = 2, .beta = 0}, Scalars{.alpha = -0.5, .beta = 2, .gamma = 0}}) {
    const Rig rig({problem, scalars});
    rig.execute(plan);
    EXPECT_TRUE(rig.is_right());
  }
  EXPECT_EQ(manager.statistics().compiles, compiles);
}

TEST_P(ConvApi, ChangingSizesShareTheirKernels) {
  options.runtime_shapes = true;
  const Plan plan(manager, problem, options);
  tools::Dice dice(7);
  for (int round = 0; round < 16; ++round) {
    const Problem actual =
        layer(GetParam(), to_string(Dims{dice.between(1, 40), dice.between(1, 40)}));
    const Sizes sizes{actual.x, actual.y, actual.epilogue.residual};
    const Rig rig({actual});
    plan.execute(rig.device.operands(kWorkspace), rig.stream, {.sizes = &sizes});
    EXPECT_TRUE(rig.is_right()) << describe(actual);
  }
  EXPECT_LE(manager.statistics().compiles, 10);
}

TEST_P(ConvApi, FullDebuggingChangesNoResult) {
  KernelManager debugging({.debug = DebugMode::kFull, .tune = false});
  for (const bool in_place : {false, problem.epilogue.residual.has_value()}) {
    const Rig rig({problem, {}, {}, in_place});
    rig.execute(Plan(debugging, problem, options));
    EXPECT_TRUE(rig.is_right());
  }
}

// The two launches leave it channels-last at the workspace's first 256-byte boundary.
tools::Verdict check_middle(const Rig& rig) {
  Problem first = rig.host.call.problem;
  first.second.reset();
  const HostData data = HostData::generate({first}, Fill::kIntegers, 1);
  HostTensor middle(first.y);
  const DevicePtr start =
      (rig.device.operands(kWorkspace).workspace().address() + 255) / 256 * 256ULL;
  copy_to_host(middle.data(), start, middle.bytes(), rig.stream);
  return Expectation(data).check(middle);
}

TEST(ConvPair, FusedUnfusedAndReferenceAreEqual) {
  KILN_REQUIRE_GPU();
  KernelManager manager({.tune = false});
  for (const tools::Workload& row : tools::parse_table(
           "n, c,  k,   input, filter, pad, dtype, passes,              k1,  epilogue1\n"
           "2, 64, 64,  19x14, 3,      1,   f16,   fwd_bias_relu,       256, bias_relu\n"
           "1, 32, 256, 9x11,  3,      1,   bf16,  fwd_scale_bias_relu, 72,  bias_residual\n"
           "3, 16, 8,   12x7,  1,      0,   f16,   fwd,                 8,   relu\n",
           "pairs")) {
    const Rig rig({row.problem});
    ASSERT_FALSE(rig.expectation.all_zero());
    tools::CompileBatch batch(manager);
    std::map<std::string, Plan> plans;
    for (const Candidate& candidate : rank(row.problem, manager.device())) {
      if (plans.contains(candidate.algorithm)) continue;
      const Plan plan(manager, row.problem, {.algorithm = candidate.name});
      plans.emplace(candidate.algorithm, plan);
      batch.add(plan);
    }
    ASSERT_TRUE(plans.contains("unfused"));
    EXPECT_GT(plans.size(), 1) << "nothing fuses " << describe(row.problem);
    for (const auto& [algorithm, plan] : plans) {
      SCOPED_TRACE(plan.name() + " on " + describe(row.problem));
      const tools::Verdict verdict = rig.device.verify(plan, rig.expectation);
      EXPECT_TRUE(verdict.ok() && verdict.exact) << verdict.describe();
      if (algorithm != "unfused") continue;
      const tools::Verdict middle = check_middle(rig);
      EXPECT_TRUE(middle.ok() && middle.exact) << "in between: " << middle.describe();
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Passes, ConvApi,
                         ::testing::Values("fwd_bias_residual_relu", "dgrad", "wgrad", "bgrad"),
                         [](const auto& info) { return std::string(info.param); });

}  // namespace
}  // namespace kiln::conv
