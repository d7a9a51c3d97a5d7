#include <fmt/format.h>

#include <numeric>

#include "conv/cost/finalists.h"
#include "conv/gemm_tma/cost.h"
#include "conv/gemm_tma/sm90_im2col/config.h"
#include "conv/launch/tensor_maps.h"
#include "conv/problem/layout.h"

namespace kiln::conv {
namespace {

using device::im2col::Config;
using hopper::FilterRoute;
using hopper::Tiling;
using hopper::WindowStream;

constexpr int kMaxPhases = 512;

std::string refusal(const Request& request) {
  if (!request.is_fprop()) return "serves the forward pass and the data gradient";
  if (std::string why = hopper::refusal(request); !why.empty()) return why;
  if (request.shape.groups > 1) {
    if (request.prologue || request.statistics || request.channel_norm || request.derivative ||
        request.second)
      return "fuses only its epilogue into a grouped layer";
    // A last chunk runs on into the next group, whose NaNs stay out only if whole MMAs skip them.
    if (!fills_mmas(request)) return "needs a multiple of 32 bytes in each group";
  }
  if (count_phases(request.shape) > kMaxPhases)
    return fmt::format("the strides make over {} phases", kMaxPhases);
  if (std::string why = WindowStream::of_source(request).refusal(); !why.empty()) return why;
  return FilterRoute(request).refusal(request);
}

// Of all phases together.
i64 count_steps(const Request& request, int chunk_bytes) {
  return request.shape.taps() *
         ceil_div<i64>(i64{request.shape.source_channels()} * request.element_bytes(), chunk_bytes);
}

// Completes a config that has its arrangement, columns and chunk.
bool fit(Config& config, const Request& request) {
  Tiling& tiling = config.tiling;
  const auto tiles = count_tiles(request.shape, config);
  const i64 steps = ceil_div<i64>(count_steps(request, config.chunk_bytes), tiling.split);
  return hopper::fit(tiling, request, config.stage_bytes(), 0,
                     steps * hopper::rounds(tiling, tiles, request.device));
}

std::optional<Steps> build(Config config, const Request& original) {
  if (!fit(config, original)) return std::nullopt;
  const auto tiles = count_tiles(original.shape, config);
  const MomentSlots slots = hopper::slots_of(original, config.tiling, tiles);
  Steps steps;
  const FilterRoute filter(original);
  const Request request = filter.prepare(slots.rest(), steps);
  const device::Shape& shape = request.shape;
  const Tiling& tiling = config.tiling;
  const WindowStream source = WindowStream::of_source(request);

  const int pixels = tiling.columns / (tiling.multicast == hopper::Multicast::kColumns ? 2 : 1);
  const hopper::Maps maps{*request.w, filter.map(request, config.chunk_bytes),
                          shape.transposed() ? *request.y : *request.x,
                          source.map(config.chunk_bytes, pixels)};
  config.filter_transposed = filter.transposed;
  config.flat_source = source.is_flat();
  config.flat_dest = has_flat_dest(request.last());
  steps.push_back(
      hopper::make_step({"im2col", "conv/gemm_tma/sm90_im2col/kernel.cuh", initialiser(config)},
                        request, tiling, tiles, maps, {.extents = shape.extents}));
  return slots.finish(std::move(steps), hopper::last_params(request));
}

// A later tap comes back to a pixel after a stride's worth of others. If the tiles in flight have
// filled the L2 by then, device memory has to serve it again.
double reread_bytes(const Request& request, const Tiling& tiling,
                    const device::hopper::TileCounts& tiles) {
  const device::Shape& shape = request.shape;
  const device::Axis& across = shape.axes[0];
  if (shape.transposed() || across.filter <= across.stride) return 0;
  const double pixel = 1.0 * shape.c * request.element_bytes();
  const int in_flight = std::min(tiles.columns, ceil_div(request.device.sm_count, tiles.rows));
  if (pixel * across.stride * tiling.columns * in_flight < kKeptInL2Bytes) return 0;
  return pixel * shape.groups * static_cast<double>(shape.y_pixels()) *
         (across.filter - across.stride);
}

std::vector<Variant> variants(const Request& request) {
  const device::Shape& shape = request.shape;
  const int chunk_bytes = hopper::chunk_bytes(request);
  const i64 phases = count_phases(shape);
  const i64 steps = count_steps(request, chunk_bytes);
  const int grain = request.runtime_shapes ? 64 : 8;
  const bool by_image =
      request.sums_each_image() || (request.prologue && request.prologue->config.per_image);
  const i64 run = by_image ? device::im2col::image_positions(shape) : device::positions_of(shape);
  const i64 widest = std::min<i64>(256, round_up<i64>(run, grain));

  const double straddling = hopper::straddling_share(
      std::min(chunk_bytes, shape.source_channels() * request.element_bytes()),
      std::gcd(shape.source_strides().spatial[0], shape.groups > 1 ? shape.source_channels() : 0) *
          request.element_bytes());

  const FilterRoute filter(request);
  Finalists<Config> finalists;
  for (Tiling tiling : hopper::arrangements(
           request, ceil_div(shape.dest_channels(), device::hopper::kBlockRows), 1)) {
    tiling.run = hopper::run_of(request, tiling, 1);
    for (tiling.columns = grain; tiling.columns <= widest; tiling.columns += grain) {
      Config config{.tiling = tiling, .chunk_bytes = chunk_bytes, .by_image = by_image};
      const auto tiles = count_tiles(shape, config);
      if (!hopper::is_viable(tiling, tiles, std::max<i64>(steps / phases, 1)) ||
          !fit(config, request))
        continue;
      const hopper::Work work{
          .tiles = tiles,
          .steps = static_cast<double>(steps) / static_cast<double>(phases),
          .depth = hopper::mean_depth(request, chunk_bytes),
          .row_bytes = 1.0 * tiling.rows() * chunk_bytes,
          .column_bytes = 1.0 * tiling.columns * chunk_bytes,
          .straddling_bytes = straddling * (tiling.rows() + tiling.columns) * chunk_bytes,
          .short_rows = hopper::short_rows(request, filter),
          .reread_bytes = reread_bytes(request, tiling, tiles)};
      finalists.offer(hopper::estimate(request, config.tiling, work), config);
    }
    finalists.end_arrangement();
  }

  std::vector<Variant> all;
  for (const auto& [cost, config] : finalists.take()) {
    hopper::slots_of(request, config.tiling, count_tiles(shape, config))
        .offer({hopper::name_of(config.tiling), cost + filter.cost, filter.workspace,
                std::bind_front(build, config)},
               all);
  }
  return all;
}

}  // namespace

extern const Algorithm kIm2col{
    .name = "im2col",
    .serves = Serves::kBoth,
    .uses_tensor_cores = true,
    .takes_8_bit = true,
    .promotes = true,
    .fuses = {.prologue = true, .channel_norm = true, .statistics = true, .derivative = true},
    .refusal = refusal,
    .variants = variants};

}  // namespace kiln::conv
