#include <algorithm>

#include "conv/cost/model.h"
#include "conv/direct/config.h"
#include "conv/launch/algorithm.h"

namespace kiln::conv {
namespace {

using device::direct::Config;
using device::direct::count_outputs;

std::string refusal(const Request& request) {
  return request.shape.pass == device::Pass::kBackwardBias ? "doesn't serve the bias gradient" : "";
}

Config configure(const Request& request) {
  const device::Shape& shape = request.shape;
  i64 largest = std::max({count_outputs(shape), shape.y_pixels(), shape.taps()});
  for (int axis = 0; axis < device::kAxes; ++axis) {
    const device::Axis& a = shape.axes[axis];
    largest = std::max(
        largest, std::max(shape.extents.x[axis] * a.upsample, shape.extents.y[axis] * a.stride) +
                     a.pad + i64{a.filter} * a.dilation);
  }
  Config config{.wide = request.any_strides || largest >= 1 << 30};
  if (request.is_fprop()) {
    config.channels_fastest =
        request.any_strides || shape.dest_strides().channel <= shape.dest_strides().spatial[0];
  } else {
    // Few outputs need many threads each.
    config.width = count_outputs(shape) >= 32 * request.device.sm_count ? 32 : 4;
    config.height = 512 / config.width;
  }
  return config;
}

std::optional<Steps> build(const Request& request) {
  const Request last = request.last();
  Config config = configure(request);
  config.wide |= configure(last).wide;
  const i64 jobs = device::direct::count_jobs(last.shape, config.width, request.second != nullptr);
  if (jobs == 0) return Steps{};
  const KernelTemplate kernel{"direct", "conv/direct/kernel.cuh", initialiser(config)};
  const Geometry geometry{.grid = {std::min<i64>(jobs, 1 << 30)},
                          .block = {config.width, config.height}};
  return Steps{make_chain_step<device::Params>(kernel, request, geometry,
                                               {.extents = request.shape.extents},
                                               {.extents = last.shape.extents})};
}

double count_products(const device::Shape& shape) {
  return 1.0 * shape.y_pixels() * shape.taps() * shape.c * shape.k * shape.groups;
}

std::vector<Variant> variants(const Request& request) {
  constexpr double kClocksPerMac = 87.5, kThreadsToFillAnSm = 400;
  const Config config = configure(request);
  double macs = count_products(request.shape);
  if (request.second) {
    const device::Shape& last = request.second->shape;
    macs =
        2 * macs * static_cast<double>(last.taps()) * ceil_div(last.groups * last.k, config.width) +
        count_products(last);
  }
  const double threads = 1.0 * std::max<i64>(count_outputs(request.shape), 1) * config.height;
  // Adding up an output's threads takes each of them as long as a few products.
  if (!request.is_fprop()) macs += 4 * threads;
  // A data gradient tests every tap at every pixel, though few may reach it.
  if (request.shape.transposed()) macs += 0.3 * threads * static_cast<double>(request.shape.taps());
  const double clocks =
      macs * kClocksPerMac / std::min(kThreadsToFillAnSm * request.device.sm_count, threads);
  const Cost cost(request.device, {KernelKind::kDirect, clocks, request.bytes_moved()});
  // The rate holds while the caches do. Beyond that it has measured up to 50 times worse.
  constexpr double kRealWork = 1e6;
  return {{.config = "plain", .cost = cost, .build = build, .is_last_resort = macs > kRealWork}};
}

}  // namespace

extern const Algorithm kDirect{.name = "direct",
                               .serves = Serves::kBoth,
                               .takes_any_strides = true,
                               .takes_8_bit = true,
                               .quantizes = true,
                               .fuses = {.prologue = true, .resampling = true},
                               .refusal = refusal,
                               .variants = variants};

}  // namespace kiln::conv
