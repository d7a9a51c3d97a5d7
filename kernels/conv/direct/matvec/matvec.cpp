#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "conv/direct/matvec/config.h"
#include "conv/launch/algorithm.h"
#include "conv/problem/layout.h"

namespace kiln::conv {
namespace {

using device::matvec::Config;

constexpr int kMostPixels = 1024;
constexpr int kTermsOfAThread = 8;

std::string refusal(const Request& request) {
  const device::Shape& shape = request.shape;
  if (!request.is_fprop()) return "serves the forward pass and the data gradient";
  if (!is_pointwise(shape)) return "needs a filter of one tap, stride 1 and no padding";
  if (shape.groups != 1) return fmt::format("needs one group, not {}", shape.groups);
  if (request.runtime_shapes) return "needs sizes that are compiled in";
  if (shape.y_pixels() > 0 && shape.y_pixels() <= kMostPixels) return {};
  return fmt::format("takes 1 to {} pixels, not {}", kMostPixels, shape.y_pixels());
}

// Neighbouring threads read neighbouring elements of the filter.
Config configure(const Request& request) {
  const device::Shape& shape = request.shape;
  const auto sharers = static_cast<int>(
      std::bit_ceil(static_cast<unsigned>(ceil_div(shape.source_channels(), kTermsOfAThread))));
  if (shape.w_dest_stride() < shape.w_source_stride())
    return {.lanes = 1, .outputs = 8, .height = std::clamp(sharers, 16, 128)};
  const int lanes = std::clamp(sharers, 8, 32), height = std::clamp(sharers / lanes, 1, 8);
  return {.lanes = lanes, .outputs = 256 / lanes / height, .height = height};
}

i64 blocks_across(const Request& request, const Config& config) {
  return ceil_div(request.shape.dest_channels(), config.outputs);
}

std::optional<Steps> build(const Request& request) {
  const Config config = configure(request);
  return Steps{make_step({"matvec", "conv/direct/matvec/kernel.cuh", initialiser(config)}, request,
                         {.grid = {blocks_across(request, config), request.shape.y_pixels()},
                          .block = {config.lanes * config.outputs, config.height}},
                         device::Params{.extents = request.shape.extents})};
}

std::vector<Variant> variants(const Request& request) {
  constexpr double kClocksPerTerm = 6, kClocksPerWarp = 30, kLatencyPerTerm = 50;
  const Config config = configure(request);
  const int sharers = config.lanes * config.height;
  const int terms = ceil_div(request.shape.source_channels(), sharers);
  const i64 blocks = ceil_div<i64>(blocks_across(request, config) * request.shape.y_pixels(),
                                   request.device.sm_count);
  const double warps = static_cast<double>(blocks) * sharers * config.outputs / 32;
  const Cost cost(request.device,
                  {KernelKind::kElementwise, warps * (terms * kClocksPerTerm + kClocksPerWarp),
                   request.bytes_moved(), terms * kLatencyPerTerm});
  return {{"plain", cost, 0, build}};
}

}  // namespace

extern const Algorithm kMatvec{
    .name = "matvec", .takes_8_bit = true, .refusal = refusal, .variants = variants};

}  // namespace kiln::conv
