#include <fmt/format.h>

#include <utility>

#include "conv/cost/finalists.h"
#include "conv/gemm_tma/cost.h"
#include "conv/gemm_tma/sm90_halo/config.h"
#include "conv/launch/tensor_maps.h"

namespace kiln::conv {
namespace {

using device::halo::Config;
using hopper::FilterRoute;
using hopper::Tiling;

constexpr int kMaxColumns = 256;
constexpr int kMaxBoxSide = 256;
constexpr int kMaxPatchBytes = 80 << 10;

int reach(const device::Shape& shape, int axis) {
  return (shape.axes[axis].filter - 1) * shape.axes[axis].dilation;
}
int plane_taps(const device::Shape& shape) { return shape.axes[0].filter * shape.axes[1].filter; }

std::optional<Config> tile_of(const Request& request, int width, int height) {
  Config config{.chunk_bytes = hopper::chunk_bytes(request),
                .width = width,
                .height = height,
                .patch_width = width + reach(request.shape, 0),
                .patch_height = height + reach(request.shape, 1)};
  if (std::max(config.patch_width, config.patch_height) > kMaxBoxSide) return std::nullopt;
  if (config.columns() > kMaxColumns || config.patch_bytes() > kMaxPatchBytes) return std::nullopt;
  return config;
}

std::string refusal(const Request& request) {
  const device::Shape& shape = request.shape;
  if (!request.is_fprop()) return "serves the forward pass and the data gradient";
  if (std::string why = hopper::refusal(request); !why.empty()) return why;
  if (request.shape.groups != 1)
    return fmt::format("needs one group, not {}", request.shape.groups);
  for (const device::Axis& axis : shape.axes) {
    if (axis.stride != 1) return fmt::format("needs stride 1, not {}", axis.stride);
  }
  if (plane_taps(shape) == 1) return "a filter with one tap in each plane has no halo to reuse";
  if (!tile_of(request, 8, shape.rank > 1 ? 4 : 1)) {
    return fmt::format("a halo of {}x{} leaves no room for a tile", reach(shape, 1),
                       reach(shape, 0));
  }
  if (plane_taps(shape) > hopper::longest_run(request))
    return "a plane of the filter has more terms than the tensor cores may sum in fp8";
  if (std::string why = hopper::tma_refusal(request, hopper::Activations::source(shape));
      !why.empty())
    return why;
  return FilterRoute(request).refusal(request);
}

// The sides that cut `size` into equal parts with least left over.
std::vector<int> even_sides(i64 size) {
  std::vector<int> sides;
  for (int side = 1; side <= std::min<i64>(size, kMaxColumns); ++side) {
    if (ceil_div(size, ceil_div<i64>(size, side)) == side) sides.push_back(side);
  }
  return sides;
}

// For each column count, the tiles that cover the image in fewest, with the smallest patch.
std::vector<Config> tile_shapes(const Request& request) {
  const device::Shape& shape = request.shape;
  std::vector<int> widths = even_sides(shape.dest_size(0));
  std::vector<int> heights = even_sides(shape.dest_size(1));
  std::erase_if(widths, [&](int width) { return width < 8 && width != shape.dest_size(0); });
  widths.push_back(8);
  if (request.runtime_shapes) {
    widths = shape.rank == 1 ? std::vector{8, 64, 128, 192} : std::vector{8};
    heights = shape.rank == 1 ? std::vector{1} : std::vector{4, 8, 16, 24, 32};
  }

  std::array<std::optional<Config>, kMaxColumns / 8 + 1> best;
  const auto cost = [&](const Config& c) {
    return std::pair{i64{tiles_on(shape, c, 0)} * tiles_on(shape, c, 1),
                     c.patch_width * c.patch_height};
  };
  for (const int width : widths) {
    for (const int height : heights) {
      const std::optional<Config> config = tile_of(request, width, height);
      if (!config) continue;
      auto& holder = best.at(config->columns() / 8);
      if (!holder || cost(*config) < cost(*holder)) holder = config;
    }
  }
  std::vector<Config> shapes;
  for (const auto& config : best) {
    if (config) shapes.push_back(*config);
  }
  return shapes;
}

int count_patches(const Request& request, const Config& config) {
  return request.shape.axes[2].filter *
         static_cast<int>(ceil_div<i64>(
             i64{request.shape.source_channels()} * request.element_bytes(), config.chunk_bytes));
}

// Reloading the filter for each tile takes a seventh of shared memory's bandwidth, which a tile of
// few rows can't spare. If it is kept, the patches are the ring that takes the room left.
bool fit_whole_filter(Config& config, const Request& request, i64 patches) {
  constexpr int kMostSteps = 31;
  Tiling& tiling = config.tiling;
  const i64 steps = i64{count_patches(request, config)} * plane_taps(request.shape);
  if (tiling.cluster() > 1 || tiling.rows() < request.shape.dest_channels() || steps > kMostSteps)
    return false;
  if (!hopper::fit(tiling, request, config.patch_bytes(),
                   static_cast<int>(steps) * config.stage_bytes(), patches))
    return false;
  config.patches = std::exchange(tiling.stages, static_cast<int>(steps));
  config.keeps_filter = true;
  return true;
}

// Completes a config that has its arrangement and tile. A third patch is worth having only if the
// filter's ring stays deep.
bool fit(Config& config, const Request& request) {
  constexpr int kDeep = 6;
  Tiling& tiling = config.tiling;
  const i64 patches = ceil_div(count_patches(request, config), tiling.split) *
                      hopper::rounds(tiling, count_tiles(request.shape, config), request.device);
  config.keeps_filter = false;
  if (fit_whole_filter(config, request, patches)) return true;
  const auto fits_with = [&](int count) {
    config.patches =
        request.runtime_shapes ? count : static_cast<int>(std::min<i64>(count, patches));
    return hopper::fit(tiling, request, config.stage_bytes(), config.patches * config.patch_bytes(),
                       patches * plane_taps(request.shape));
  };
  return (fits_with(3) && tiling.stages >= kDeep) || fits_with(2);
}

// Of the filter's planes, for each plane of outputs.
double mean_depth_taps(const device::Shape& shape) {
  const device::Walk walk = device::walk_of(shape, 2);
  const device::Phase phase = device::phase_of(shape, walk, 2, 0);
  const auto planes = static_cast<int>(shape.dest_size(2));
  const int stride = ceil_div(planes, 64);
  double taps = 0;
  for (int plane = stride / 2; plane < planes; plane += stride) {
    const device::halo::DepthTaps own(shape, walk, phase, plane);
    taps += own.end - own.begin;
  }
  return taps / ceil_div(planes - stride / 2, stride);
}

std::optional<Steps> build(Config config, const Request& original) {
  if (!fit(config, original)) return std::nullopt;
  const auto tiles = count_tiles(original.shape, config);
  const MomentSlots slots = hopper::slots_of(original, config.tiling, tiles);
  Steps steps;
  const FilterRoute filter(original);
  const Request request = filter.prepare(slots.rest(), steps);
  const hopper::Maps maps{
      *request.w, filter.map(request, config.chunk_bytes),
      request.shape.transposed() ? *request.y : *request.x,
      hopper::patch_map(request, config.chunk_bytes, config.patch_width, config.patch_height)};
  config.filter_transposed = filter.transposed;
  steps.push_back(
      hopper::make_step({"halo", "conv/gemm_tma/sm90_halo/kernel.cuh", initialiser(config)},
                        request, config.tiling, tiles, maps, {.extents = request.shape.extents}));
  return slots.finish(std::move(steps), hopper::last_params(request));
}

std::vector<Variant> variants(const Request& request) {
  const device::Shape& shape = request.shape;
  const std::vector<Config> shapes = tile_shapes(request);
  const double unskipped = mean_depth_taps(shape) / shape.axes[2].filter;
  const FilterRoute filter(request);
  Finalists<Config> finalists;
  for (const Tiling& arrangement : hopper::arrangements(
           request, ceil_div(shape.dest_channels(), device::hopper::kBlockRows), 2)) {
    if (arrangement.multicast == hopper::Multicast::kColumns) continue;
    const int run = hopper::run_of(request, arrangement, plane_taps(shape));
    for (Config config : shapes) {
      config.tiling = arrangement;
      config.tiling.columns = config.columns();
      config.tiling.run = run;
      const auto tiles = count_tiles(shape, config);
      const int patches = count_patches(request, config);
      if (!hopper::is_viable(config.tiling, tiles, patches) || !fit(config, request)) continue;
      const hopper::Work work{
          .tiles = tiles,
          .steps = 1.0 * round_up(patches, arrangement.split) * plane_taps(shape),
          .share_of_steps = config.keeps_filter ? 1 : unskipped,
          .depth = hopper::mean_depth(request, config.chunk_bytes),
          .row_bytes = 1.0 * config.stage_bytes() /
                       (config.keeps_filter ? static_cast<double>(hopper::rounds(
                                                  config.tiling, tiles, request.device))
                                            : 1),
          .column_bytes = 1.0 * config.patch_width * config.patch_height * config.chunk_bytes /
                          plane_taps(shape),
          .short_rows = hopper::short_rows(request, filter),
          .steps_per_load = plane_taps(shape)};
      finalists.offer(hopper::estimate(request, config.tiling, work), config);
    }
    finalists.end_arrangement();
  }

  std::vector<Variant> all;
  for (const auto& [cost, config] : finalists.take()) {
    hopper::slots_of(request, config.tiling, count_tiles(shape, config))
        .offer({fmt::format("{}/patch{}x{}", hopper::name_of(config.tiling), config.height,
                            config.width),
                cost + filter.cost, filter.workspace, std::bind_front(build, config)},
               all);
  }
  return all;
}

}  // namespace

extern const Algorithm kHalo{
    .name = "halo",
    .serves = Serves::kBoth,
    .uses_tensor_cores = true,
    .takes_8_bit = true,
    .promotes = true,
    .fuses = {.prologue = true, .channel_norm = true, .statistics = true, .derivative = true},
    .refusal = refusal,
    .variants = variants};

}  // namespace kiln::conv
