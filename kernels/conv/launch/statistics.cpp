#include "conv/launch/statistics.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "conv/launch/elementwise.h"
#include "conv/launch/gradient_sums.h"
#include "device/store/statistics.h"

namespace kiln::conv {
namespace {

namespace statistics = device::statistics;

i64 sets_of(const Request& request) {
  return request.sums_each_image() ? request.shape.extents.batch : 1;
}

Operand moments_of(const Request& request, i64 slots) {
  // Moments are padded to four numbers, and GradientSums are two.
  return request.scratch(
      "moments", request.real_type(),
      {sets_of(request), slots, Activations::output(request).channels, request.statistics ? 4 : 2});
}

double rows_to_merge(const Request& request, i64 slots) {
  if (slots > 0) return static_cast<double>(slots);
  const i64 images = request.statistics->config.per_image ? 1 : request.shape.extents.batch;
  return Activations::output(request).pixels() * static_cast<double>(images);
}

// Many slots want narrow blocks, so that more SMs share them.
statistics::Config configure_merge(const Request& request, i64 slots) {
  constexpr int kWarp = 32, kMostThreads = 1024, kRowsAtOnce = 4;
  const int channels = Activations::output(request).channels;
  const int groups = request.statistics->config.norm_groups;
  const int group = groups > 0 ? channels / groups : 1;
  const double rows = request.runtime_shapes ? 256 : rows_to_merge(request, slots);
  const int wanted = std::min(channels, slots == 0 || rows <= 128 ? kWarp : rows <= 512 ? 8 : 2);
  statistics::Config config{.channels = group * std::max(1, wanted / group),
                            .reads_output = slots == 0};
  config.width = static_cast<int>(std::bit_ceil<unsigned>(std::min(config.channels, kWarp)));
  const double threads = std::clamp<double>(rows / kRowsAtOnce * config.width, kWarp, kMostThreads);
  config.height = static_cast<int>(std::bit_ceil(static_cast<unsigned>(threads))) / config.width;
  return config;
}

i64 merging_blocks(const Request& request, const statistics::Config& config) {
  return sets_of(request) * ceil_div(Activations::output(request).channels, config.channels);
}

}  // namespace

std::size_t moments_bytes(const Request& request, i64 slots) {
  return moments_of(request, slots).view.shape.product() * size_of(request.real_type());
}

void bind_moments(Step& step, const Request& request, i64 slots, std::size_t offset) {
  step.bind(moments_of(request, slots), offset + offsetof(device::Params, moments));
  std::memcpy(&step.params.at(offset + offsetof(device::Params, slots)), &slots, sizeof slots);
}

Step merge_step(const Request& request, i64 slots) {
  using statistics::Params;
  if (request.derivative) return gradient_merge_step(request, slots);
  const StatisticsPart& part = *request.statistics;
  const Activations output = Activations::output(request);
  Request merge = elementwise_request(request, output, output);
  merge.statistics = part;
  merge.out = part.mean;
  if (slots > 0) {
    merge.x.reset();
    merge.shape.extents = {};
  }
  const statistics::Config config = configure_merge(request, slots);
  Step step =
      make_step({"statistics", "device/store/statistics.cuh", initialiser(config)}, merge,
                {.grid = {merging_blocks(request, config)}, .block = {config.width, config.height}},
                Params{{.extents = merge.shape.extents}});
  if (slots > 0) bind_moments(step, request, slots);
  const auto bind = [&](const std::optional<Operand>& operand, std::size_t offset) {
    if (operand) step.bind(*operand, offset);
  };
  bind(part.mean, offsetof(Params, mean));
  bind(part.variance, offsetof(Params, variance));
  bind(part.next_a, offsetof(Params, next_a));
  bind(part.next_b, offsetof(Params, next_b));
  bind(part.weight, offsetof(device::Params, norm_weight));
  bind(part.bias, offsetof(device::Params, norm_bias));
  return step;
}

Cost merge_cost(const Request& request, i64 slots) {
  if (request.derivative) return gradient_merge_cost(request, slots);
  constexpr double kClocksPerRow = 120, kThreadsPerSm = 2048;
  const statistics::Config config = configure_merge(request, slots);
  const double threads = 1.0 * merging_blocks(request, config) * config.width * config.height;
  const double waves = std::ceil(threads / (kThreadsPerSm * request.device.sm_count));
  const double rows = std::ceil(rows_to_merge(request, slots) / config.height) *
                      ceil_div(config.channels, config.width);
  return {request.device, {KernelKind::kMergeStatistics, waves * rows * kClocksPerRow}};
}

}  // namespace kiln::conv
