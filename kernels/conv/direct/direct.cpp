#include <fmt/format.h>

#include <algorithm>

#include "conv/algorithm.h"
#include "conv/direct/config.h"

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
    largest = std::max(largest, std::max(shape.extents.x[axis], shape.extents.y[axis] * a.stride) +
                                    a.pad + i64{a.filter} * a.dilation);
  }
  Config config{.wide = largest >= 1 << 30};
  if (request.gathers()) {
    config.channels_fastest = shape.dest_strides().channel <= shape.dest_strides().spatial[0];
  } else {
    // Few outputs need many threads each.
    config.width = count_outputs(shape) >= 32 * request.device.sm_count ? 32 : 4;
    config.height = 512 / config.width;
  }
  return config;
}

std::optional<Steps> build(const Request& request) {
  const i64 outputs = count_outputs(request.shape);
  if (outputs == 0) return Steps{};
  const Config config = configure(request);
  const KernelTemplate kernel{
      "direct", "conv/direct/kernel.cuh", "direct::Config",
      fmt::format("{{.width = {}, .height = {}, .channels_fastest = {}, .wide = {}}}", config.width,
                  config.height, config.channels_fastest, config.wide)};
  const Geometry geometry{.grid = {std::min<i64>(ceil_div<i64>(outputs, config.width), 1 << 30)},
                          .block = {config.width, config.height}};
  return Steps{
      make_step(kernel, request, geometry, device::Params{.extents = request.shape.extents})};
}

std::vector<Variant> variants(const Request& request) {
  constexpr double kMacsPerUsPerSm = 8e3, kMacsPerUsPerThread = 20;
  const device::Shape& shape = request.shape;
  const Config config = configure(request);
  const double macs = 1.0 * shape.y_pixels() * shape.taps() * shape.c * shape.k * shape.groups;
  const double threads = 1.0 * std::max<i64>(count_outputs(shape), 1) * config.height;
  const double rate =
      std::min(kMacsPerUsPerSm * request.device.sm_count, kMacsPerUsPerThread * threads);
  return {{"plain", 2 + macs / rate + request.bytes_moved() / 2e6, 0, build}};
}

}  // namespace

const Algorithm kDirect{"direct", false, refusal, variants};

}  // namespace kiln::conv
