// A fused bias, residual and ReLU against a plain convolution followed by one elementwise kernel,
// on a table's fp16 channels-last rows.
// usage: bench_conv_fusion TABLE [SUITE...]
#include <fmt/format.h>

#include "bench/support.h"
#include "verify/compile.h"
#include "verify/device_data.h"

namespace kiln::bench {
namespace {

// Eight halves for each thread, so that it runs at the speed of memory.
constexpr const char* kSource = R"(
__device__ unsigned step(unsigned y, unsigned z, unsigned bias) {
  asm("add.f16x2 %0, %0, %1; fma.rn.relu.f16x2 %0, %0, %3, %2;"
      : "+r"(y) : "r"(z), "r"(bias), "r"(0x3c003c00));
  return y;
}
extern "C" __global__ void finish(uint4* y, const uint4* z, const uint4* bias, int count, int row) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= count) return;
  const uint4 a = y[i], b = z[i], c = bias[i % row];
  y[i] = {step(a.x, b.x, c.x), step(a.y, b.y, c.y), step(a.z, b.z, c.z), step(a.w, b.w, c.w)};
})";

struct Layer {
  std::string name;
  conv::Plan plain;
  conv::Plan fused;
};

double time_separate(const Layer& layer, const Kernel& finish, const tools::DeviceData& device,
                     std::size_t sets, Stream stream) {
  const Dims& shape = layer.plain.problem().y.shape;
  const int count = static_cast<int>(shape.product() / 8);
  const Geometry geometry{.grid = {(count + 255) / 256}, .block = {256}};
  std::vector<std::function<void(Stream)>> calls;
  calls.reserve(sets);
  for (std::size_t set = 0; set < sets; ++set) {
    calls.emplace_back(
        [&, operands = device.operands(layer.plain.workspace_size(), set)](Stream on) {
          layer.plain.execute(operands, on);
          finish.launch(geometry, on, operands.at(conv::kY), operands.at(conv::kZ),
                        operands.at(conv::kBias), count, static_cast<int>(shape[1] / 8));
        });
  }
  return time_calls(stream, calls);
}

void run(std::span<const std::string> arguments) {
  KernelManager manager;
  tools::CompileBatch batch(manager);
  std::vector<Layer> layers;
  for (auto& [suite, name, pass, problem] : forward_rows(arguments)) {
    const conv::Tensor& y = problem.y;
    if (y.type != DataType::kF16 || y.strides[1] != 1 || y.shape[1] % 8 != 0 || problem.second)
      continue;
    problem.epilogue = {};
    const conv::Plan plain(manager, problem);
    problem.epilogue = {.bias = true, .residual = y, .activation = conv::Activation::kRelu};
    layers.push_back({fmt::format("{}/{}", suite, name), plain, conv::Plan(manager, problem)});
    batch.add(layers.back().plain);
    batch.add(layers.back().fused);
  }
  if (layers.empty()) throw std::invalid_argument("no row is fp16 and channels-last");
  batch.wait();

  const auto finish =
      manager.get(KernelPack::from_source({.text = kSource}, {{.name = "finish"}}), "finish");
  const OwnedStream stream;
  DeviceBuffer memory;
  std::vector<double> ratios;
  fmt::print("{:<36}{:>10}{:>13}{:>8}\n", manager.device().name, "fused us", "separate us",
             "ratio");
  for (const Layer& layer : layers) {
    const conv::Problem& problem = layer.fused.problem();
    const std::size_t sets = tools::sets_for_timing(tools::tensor_bytes(problem));
    const tools::HostData data = tools::HostData::generate({problem}, tools::Fill::kGaussian, 1);
    const tools::DeviceData device(
        data,
        {.workspace = std::max(layer.plain.workspace_size(), layer.fused.workspace_size()),
         .sets = sets},
        memory, stream);
    const double fused = device.time(layer.fused);
    const double separate = time_separate(layer, *finish, device, sets, stream);
    ratios.push_back(separate / fused);
    fmt::print("{:<36}{:>10.2f}{:>13.2f}{:>8.2f}\n", layer.name, fused, separate, ratios.back());
  }
  fmt::print("separate over fused: median {:.2f}, least {:.2f}\n", median(ratios),
             std::ranges::min(ratios));
}

}  // namespace
}  // namespace kiln::bench

int main(int argc, char** argv) { return kiln::bench::guarded(argc, argv, kiln::bench::run); }
