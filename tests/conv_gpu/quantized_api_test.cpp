#include <gmock/gmock.h>

#include "conv_gpu/rig.h"
#include "driver/owned.h"
#include "kernels/layers.h"
#include "support/gpu.h"

// How a plan with 8-bit inputs behaves for its caller.
namespace kiln::conv {
namespace {

Problem scaled_layer(DataType type) {
  Problem problem = testing::Layer{
      .type = type, .x = {2, 64, 5, 7}, .w = {48, 64, 3, 3}, .epilogue = {.bias = true}};
  problem.epilogue.residual = problem.y;
  problem.quantization = {.source_scale = true,
                          .filter_scale = FilterScale::kChannel,
                          .residual_scale = true,
                          .output_scale = true,
                          .amax = true};
  return validated(problem);
}

class ConvQuantizedApi : public ::testing::Test {
 protected:
  void SetUp() override { KILN_REQUIRE_GPU(); }

  KernelManager manager{{.tune = false}};
  Problem problem = scaled_layer(DataType::kE4M3);
};

// The scales shrink, so an amax that kept the last replay's value would be wrong.
TEST_F(ConvQuantizedApi, AGraphReplaysWithNewScales) {
  Rig rig({problem});
  const Stream stream = rig.stream;
  const driver::ContextScope scope(stream, 0);
  const driver::Api& cuda = driver::api();
  driver::OwnedGraph graph(scope.context());
  ASSERT_EQ(cuda.stream_begin_capture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL), CUDA_SUCCESS);
  EXPECT_NO_THROW(rig.execute(Plan(manager, problem)));
  ASSERT_EQ(cuda.stream_end_capture(stream, graph.out()), CUDA_SUCCESS);
  driver::OwnedGraphExec replay(scope.context());
  ASSERT_EQ(cuda.graph_instantiate(replay.out(), graph.get(), 0), CUDA_SUCCESS);

  const Operands operands = rig.device.operands(kWorkspace);
  for (int round = 0; round < 3; ++round) {
    ASSERT_EQ(cuda.graph_launch(replay.get(), stream), CUDA_SUCCESS);
    const tools::Verdict verdict = rig.device.check(Expectation(rig.host), kWorkspace);
    EXPECT_TRUE(verdict.ok()) << "round " << round << ": " << verdict.describe();
    for (const OperandId id : {kSourceScale, kFilterScale, kResidualScale, kOutputScale}) {
      HostTensor& scale = rig.host.inputs.at(id);
      for (std::int64_t i = 0; i < scale.layout().shape[0]; ++i) scale.set({i}, scale.at({i}) / 2);
      copy_to_device(operands.at(id), scale.data(), scale.bytes(), stream);
    }
  }
}

TEST_F(ConvQuantizedApi, NewScalesOnTheHostCompileNothing) {
  const Plan plan(manager, problem);
  plan.preload();
  const std::uint64_t compiles = manager.statistics().compiles;
  const Rig rig({problem, {.alpha = 0.3, .beta = -2, .output_scale = 0.7}, {}, true},
                Fill::kGaussian);
  rig.execute(plan);
  EXPECT_TRUE(rig.is_right());
  EXPECT_EQ(manager.statistics().compiles, compiles);
}

}  // namespace
}  // namespace kiln::conv
