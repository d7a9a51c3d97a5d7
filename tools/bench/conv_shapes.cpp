// One plan with run-time shapes on images whose size keeps changing: fp16, channels-last, batch 8,
// 3x3, 128 to 128 channels, H and W from 32 to 256. Prints JSON, which compare.py --shapes reads.
// usage: bench_conv_shapes [COUNT]
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "bench/support.h"
#include "formats/notation.h"
#include "verify/device_data.h"
#include "verify/random_problem.h"

namespace kiln::bench {
namespace {

conv::Problem layer(std::int64_t height, std::int64_t width) {
  const auto tensor = [](const Dims& shape) {
    return conv::Tensor::packed(DataType::kF16, shape, conv::Layout::kChannelsLast);
  };
  const conv::Tensor image = tensor({8, 128, height, width});
  return conv::validated(
      {.x = image, .w = tensor({128, 128, 3, 3}), .y = image, .window = {.pad_low = {1}}});
}

void run(std::span<const std::string> arguments) {
  constexpr std::size_t kSets = 2;
  constexpr std::size_t kWorkspace = 256 << 20;
  constexpr TimingOptions kTiming{.warmups = 1, .runs = 3, .min_calls = 4};
  const std::int64_t count = arguments.empty() ? 1000 : tools::parse_size(arguments[0]);
  KernelManager manager({.cache_dir = "off", .tune = false});
  const conv::Plan plan(manager, layer(128, 128),
                        {.workspace_limit = kWorkspace, .runtime_shapes = true});

  // Each image uses the start of the largest one's memory.
  const OwnedStream stream;
  DeviceBuffer memory;
  const tools::HostData data =
      tools::HostData::generate({layer(256, 256)}, tools::Fill::kGaussian, 1);
  const tools::DeviceData device(data, {.workspace = kWorkspace, .sets = kSets}, memory, stream);
  tools::Dice dice(1);
  std::vector<std::string> rows;
  double total = 0;
  while (std::ssize(rows) < count) {
    const std::int64_t height = dice.between(32, 256);
    const std::int64_t width = dice.between(32, 256);
    const conv::Problem problem = layer(height, width);
    const conv::Sizes sizes{problem.x, problem.y};
    std::vector<std::function<void(Stream)>> calls(kSets);
    for (std::size_t set = 0; set < kSets; ++set) {
      calls[set] = [&, set](Stream on) {
        plan.execute(device.operands(kWorkspace, set), on, {.sizes = &sizes});
      };
    }
    const double us = time_calls(stream, calls, kTiming);
    total += us;
    rows.push_back(fmt::format("[{}, {}, {:.2f}]", height, width, us));
  }
  fmt::print(R"({{"kernel": "{}", "compiles": {}, "total_us": {:.1f},)"
             "\n"
             R"("sizes": [{}]}})"
             "\n",
             plan.name(), manager.statistics().compiles, total, fmt::join(rows, ", "));
}

}  // namespace
}  // namespace kiln::bench

int main(int argc, char** argv) { return kiln::bench::guarded(argc, argv, kiln::bench::run); }
