#include <gmock/gmock.h>

#include <cmath>
#include <filesystem>

#include "conv_gpu/rig.h"
#include "debug/reproducer.h"
#include "driver/owned.h"
#include "kernels/layers.h"
#include "support/gpu.h"
#include "support/helpers.h"

// How a plan with 8-bit inputs behaves for its caller.
namespace kiln::conv {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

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

// Each byte is a value of i8, so some outputs equal the debug launcher's poison.
TEST_F(ConvQuantizedApi, FullDebuggingChangesNoResult) {
  KernelManager debugging({.debug = DebugMode::kFull, .tune = false});
  for (const DataType type : {DataType::kE4M3, DataType::kI8}) {
    const Rig rig({scaled_layer(type)}, Fill::kGaussian);
    rig.execute(Plan(debugging, scaled_layer(type)));
    EXPECT_TRUE(rig.is_right());
  }
}

TEST_F(ConvQuantizedApi, DebuggingBlamesNoKernelForANanInItsInput) {
  KernelManager debugging({.debug = DebugMode::kFull, .tune = false});
  const Rig rig({problem});
  fill_bytes(rig.device.operands(0).at(kX), 0x7f, 1, rig.stream);
  EXPECT_NO_THROW(rig.execute(Plan(debugging, problem)));
  EXPECT_TRUE(std::isnan(rig.device.download(kAmax).at({0})));
}

// Zero times the inverse of a scale of zero is a NaN, from inputs that are all finite.
TEST_F(ConvQuantizedApi, AReproducerKeepsTheTypesAndFailsAgain) {
  const test::Folder folder;
  KernelManager debugging({.debug = DebugMode::kFull, .tune = false, .dump_dir = folder.path()});
  const Rig rig({problem}, Fill::kZeros);
  // Finite scales whose product isn't, which makes NaN of a zero.
  for (const OperandId id : {kSourceScale, kFilterScale})
    fill_bytes(rig.device.operands(0).at(id), 0x7e, sizeof(float), rig.stream);
  ASSERT_THAT(testing::error_of([&] { rig.execute(Plan(debugging, problem)); }),
              AllOf(HasSubstr("nan to y["), HasSubstr("e4m3[2x48x5x7]")));
  const std::filesystem::path saved = std::filesystem::directory_iterator(folder.path())->path();
  EXPECT_THAT(testing::error_of([&] { debug::replay(saved); }), HasSubstr("nan to y["));
}

TEST_F(ConvQuantizedApi, FindRecordsAWinnerForItsTypesAlone) {
  KernelManager uncached({.cache_dir = "off", .tune = false});
  const std::vector<FindResult> results = find(uncached, problem, {}, {.max_candidates = 2});
  for (const FindResult& result : results)
    EXPECT_EQ(result.status, FindResult::Status::kOk) << result.message;
  EXPECT_THAT(Plan(uncached, problem).describe(), HasSubstr("winner on record"));
  problem.x.type = DataType::kE5M2;
  EXPECT_THAT(Plan(uncached, problem).describe(), HasSubstr("cost model"));
}

}  // namespace
}  // namespace kiln::conv
