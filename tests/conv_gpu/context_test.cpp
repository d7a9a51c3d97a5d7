// Plans on parts of the GPU, and as nodes of a graph.

#include <gtest/gtest.h>

#include "conv_gpu/rig.h"
#include "kiln/conv/algorithms.h"
#include "kiln/graph.h"
#include "support/explicit_graph.h"
#include "support/gpu.h"
#include "support/green_context.h"

namespace kiln::conv {
namespace {

using test::GreenContext;

class ConvContexts : public ::testing::TestWithParam<const char*> {
 protected:
  void SetUp() override { KILN_REQUIRE_GPU(); }

  KernelManager manager{{.cache_dir = "off", .tune = false}};
  Problem problem = layer(GetParam());
  PlanOptions options{.workspace_limit = kWorkspace};
};

TEST_P(ConvContexts, APlanForTheWholeGpuRunsOnAnyPartOfIt) {
  DeviceInfo limited = manager.device();
  limited.cluster_limit = 2;
  const std::vector<Candidate> fitting = rank(problem, limited, options);
  const std::vector<Candidate> all = rank(problem, manager.device(), options);
  const auto too_large = std::ranges::find_if(all, [&](const Candidate& each) {
    return std::ranges::count(fitting, each.name, &Candidate::name) == 0;
  });
  if (limited.arch.major == 9) {
    ASSERT_NE(too_large, all.end());
    options.algorithm = too_large->name;
  }
  const Plan plan(manager, problem, options);
  for (const auto sms : {GreenContext::Sms::kScattered, GreenContext::Sms::kCoscheduled}) {
    const GreenContext green(16, sms);
    const Rig rig({problem});
    rig.device.reset(plan.workspace_size());
    synchronize(rig.stream);
    plan.execute(rig.device.operands(plan.workspace_size()), green.stream());
    synchronize(green.stream());
    EXPECT_TRUE(rig.is_right()) << plan.describe();
  }
}

TEST_P(ConvContexts, APartitionIsTunedByItself) {
  const GreenContext green(16, GreenContext::Sms::kScattered);
  const std::vector<FindResult> results =
      find(manager, problem, options, {.max_candidates = 4, .stream = green.stream()});
  for (const FindResult& result : results)
    EXPECT_EQ(result.status, FindResult::Status::kOk) << result.message;
  EXPECT_EQ(Plan(manager, problem, options).describe().find("on record"), std::string::npos);

  const driver::ContextScope scope = green.make_current();
  const Plan plan(manager, problem, options);
  EXPECT_NE(plan.describe().find("on record"), std::string::npos);
  EXPECT_EQ(plan.name(), results.at(0).candidate.name);
  const Rig rig({problem});
  rig.execute(plan);
  EXPECT_TRUE(rig.is_right());
}

TEST_P(ConvContexts, APlanIsAddedToAGraphAndUpdated) {
  // Its filter gradient takes two launches.
  if (problem.pass == Pass::kBackwardFilter) problem = layer(GetParam(), "56x56");
  const std::array<Rig, 3> rigs = {Rig({problem}, Fill::kIntegers, 1),
                                   Rig({problem}, Fill::kIntegers, 2),
                                   Rig({problem}, Fill::kIntegers, 3)};
  for (const Rig& rig : rigs) synchronize(rig.stream);
  const auto on = [&](const Rig& rig) -> GraphWork {
    return [&](Stream stream) {
      KernelManager brief({.tune = false});
      Plan(brief, problem, options).execute(rig.device.operands(kWorkspace), stream);
    };
  };
  const test::ExplicitGraph graph;
  CUgraphNode node = add_graph_node(graph, {}, on(rigs[0]));
  const test::GraphInstance instance(graph, rigs[0].stream);
  update_graph_node(node, on(rigs[2]));
  manager.trim_to(0);
  instance.launch();
  update_graph_node(instance, node, on(rigs[1]));
  instance.launch();
  EXPECT_TRUE(rigs[0].is_right());
  EXPECT_TRUE(rigs[1].is_right());
  EXPECT_FALSE(rigs[2].is_right());
  test::GraphInstance(graph, rigs[2].stream).launch();
  EXPECT_TRUE(rigs[2].is_right());
}

INSTANTIATE_TEST_SUITE_P(Passes, ConvContexts, ::testing::Values("fwd_bias_residual_relu", "wgrad"),
                         [](const auto& info) { return std::string(info.param); });

}  // namespace
}  // namespace kiln::conv
