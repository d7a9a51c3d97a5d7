// What the Hopper kernels' fp8 sums lose beside f64 sums of the same e4m3 values, as the norm of
// the errors over that of the results, in 4,096 outputs of f32. It prints a CSV table.
#include <fmt/format.h>

#include <span>

#include "conv/plan/executable.h"
#include "conv/plan/selection.h"
#include "formats/table.h"
#include "kiln/error.h"
#include "verify/device_data.h"

namespace kiln::tools {
namespace {

// Their depths go from 1,152 to 36,864.
constexpr std::string_view kLayers =
    "n, c, k, input, filter\n"
    "1, 128, 128, 10x10, 3\n"
    "1, 256, 128, 10x10, 3\n"
    "1, 512, 128, 10x10, 3\n"
    "1, 1024, 128, 10x10, 3\n"
    "1, 512, 128, 3x10x10, 3\n"
    "1, 1152, 128, 3x10x10, 3\n"
    "1, 4096, 128, 10x10, 3\n";

struct Signs {
  std::string_view name;
  bool drop_x = false, drop_w = false;
};
constexpr Signs kSigns[] = {
    {"normal"}, {"x_non_negative", true}, {"both_non_negative", true, true}};

HostData data_for(const conv::Problem& problem, const Signs& signs) {
  HostData data = HostData::generate({problem}, Fill::kGaussian, 1);
  for (auto& [id, tensor] : data.inputs) {
    if (!(id == conv::kX ? signs.drop_x : signs.drop_w)) continue;
    for (std::byte& byte : std::span(tensor.data(), tensor.bytes())) byte &= std::byte{0x7f};
  }
  return data;
}

conv::Executable unsplit(KernelManager& manager, const conv::Problem& problem,
                         std::string_view algorithm) {
  // A plan for any size never splits a sum.
  const conv::Request request =
      conv::make_request(problem, manager.device(), {.runtime_shapes = true});
  const conv::Choice choice = conv::rank_choices(request, algorithm).front();
  return {manager, choice.name(), choice.build(request).value()};
}

double error_of(const conv::Executable& executable, const HostData& data) {
  const OwnedStream stream;
  DeviceBuffer memory;
  const std::size_t workspace = executable.workspace();
  const DeviceData device(data, {.workspace = workspace}, memory, stream);
  device.reset(workspace);
  executable.run(device.operands(workspace), conv::resolve(data.call.scalars, data.call.problem),
                 stream);
  const Verdict verdict = device.check(Expectation(data, 0), workspace);
  if (!verdict.ok()) fmt::print(stderr, "{}: {}\n", executable.name(), verdict.describe());
  return verdict.relative_error;
}

void measure(std::string_view algorithm) {
  KernelManager manager({.tune = false});
  fmt::print("depth,data,error,candidate\n");
  for (const Workload& row : parse_table(kLayers, "layers")) {
    conv::Problem problem = row.problem;
    problem.x.type = problem.w.type = DataType::kE4M3;
    problem.y.type = DataType::kF32;
    problem.epilogue = {};
    problem = conv::validated(problem);
    const conv::Executable executable = unsplit(manager, problem, algorithm);
    for (const Signs& signs : kSigns) {
      const HostData data = data_for(problem, signs);
      fmt::print("{},{},{:.2e},{}\n", problem.w.shape.product() / problem.w.shape[0], signs.name,
                 error_of(executable, data), executable.name());
    }
  }
}

}  // namespace
}  // namespace kiln::tools

int main(int argc, char** argv) try {
  if (argc != 2) {
    fmt::print(stderr, "usage: bench_fp8_sums halo | im2col\n");
    return 2;
  }
  kiln::tools::measure(argv[1]);
  return 0;
} catch (const kiln::Error& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
