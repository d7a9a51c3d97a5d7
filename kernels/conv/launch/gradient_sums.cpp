#include "conv/launch/gradient_sums.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "conv/launch/elementwise.h"
#include "conv/launch/statistics.h"
#include "device/store/gradient_sums.h"

namespace kiln::conv {
namespace {

namespace gradient_sums = device::gradient_sums;

// The least power of two that covers `count`, but no more than `most`.
int threads_for(double count, int most) {
  return static_cast<int>(std::bit_ceil(static_cast<unsigned>(std::clamp<double>(count, 1, most))));
}

struct GradientMerge {
  GradientMerge(const Request& request, i64 slots);

  i64 sets;
  i64 pixels;  // in each set
  i64 rows;    // that each set adds up
  int groups;
  gradient_sums::Config config;

  [[nodiscard]] int blocks() const { return ceil_div(groups, config.groups); }
};

GradientMerge::GradientMerge(const Request& request, i64 slots) {
  constexpr int kWarp = 32, kRowsAtOnce = 4;
  const Activations output = Activations::output(request);
  const i64 batch = request.shape.extents.batch;
  const bool by_image = request.sums_each_image();
  sets = by_image ? batch : 1;
  pixels = output.sizes[0] * output.sizes[1] * output.sizes[2] * (by_image ? 1 : batch);
  rows = slots > 0 ? slots : pixels;
  const device::DerivativeConfig& derivative = request.derivative->config;
  groups = derivative.has_norm() ? derivative.norm_groups : output.channels;

  // Much to add wants narrow blocks, so that more SMs share it.
  const auto likely_sets = static_cast<double>(request.runtime_shapes && by_image ? 8 : sets);
  const auto likely_rows = static_cast<double>(request.runtime_shapes ? 256 : rows);
  const double work = likely_sets * likely_rows;
  const int width = work <= 64 ? kWarp : slots == 0 || work <= 256 ? 8 : 4;
  const int group = output.channels / groups;
  config = {.lanes = threads_for(group, gradient_sums::kMostThreads), .reads_output = slots == 0};
  config.groups = std::max(width / config.lanes, 1);
  config.depth = threads_for(likely_sets, gradient_sums::kMostThreads / config.threads());
  config.height = std::max(
      threads_for(likely_rows / kRowsAtOnce, gradient_sums::kMostThreads / config.threads()),
      kWarp / config.threads());
}

}  // namespace

Step gradient_merge_step(const Request& request, i64 slots) {
  using gradient_sums::Params;
  const DerivativePart& part = *request.derivative;
  const Activations output = Activations::output(request);
  Request merge = elementwise_request(request, output, output);
  merge.derivative = {.config = part.config, .mean = part.mean};
  merge.out = part.config.has_norm() ? *part.p : *part.bias_gradient;
  // These don't concern the kernel, which more layers can then share.
  device::DerivativeConfig& config = merge.derivative->config;
  config.activation = device::Activation::kIdentity;
  config.from_result = config.a_and_b = false;
  if (slots > 0) {
    merge.x.reset();
    merge.shape.extents = {};
  } else if (config.has_norm()) {
    merge.derivative->raw = part.raw;
  }
  const GradientMerge plan(request, slots);
  Step step =
      make_step({"gradient_sums", "device/store/gradient_sums.cuh", initialiser(plan.config)},
                merge, {.grid = {plan.blocks()}, .block = {plan.config.threads()}},
                Params{{.extents = merge.shape.extents}, plan.sets, plan.pixels});
  if (slots > 0) bind_moments(step, request, slots);
  const auto bind = [&](const std::optional<Operand>& operand, std::size_t offset) {
    if (operand) step.bind(*operand, offset);
  };
  bind(part.weight, offsetof(device::Params, norm_weight));
  bind(part.variance, offsetof(Params, variance));
  bind(part.norm_weight_gradient, offsetof(Params, norm_weight_gradient));
  bind(part.norm_bias_gradient, offsetof(Params, norm_bias_gradient));
  bind(part.bias_gradient, offsetof(Params, bias_gradient));
  bind(part.p, offsetof(Params, p));
  bind(part.q, offsetof(Params, q));
  bind(part.r, offsetof(Params, r));
  return step;
}

Cost gradient_merge_cost(const Request& request, i64 slots) {
  constexpr double kClocksPerRow = 120, kThreadsPerSm = 1024;
  const GradientMerge plan(request, slots);
  const double waves = std::ceil(1.0 * plan.blocks() * plan.config.threads() /
                                 (kThreadsPerSm * request.device.sm_count));
  const auto rows = static_cast<double>(ceil_div<i64>(plan.sets, plan.config.depth) *
                                        ceil_div<i64>(plan.rows, plan.config.height));
  return {request.device, {KernelKind::kMergeStatistics, waves * rows * kClocksPerRow}};
}

}  // namespace kiln::conv
