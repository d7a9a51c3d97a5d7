#include <numeric>
#include <set>

#include "conv/cost/finalists.h"
#include "conv/gemm_tma/cost.h"
#include "conv/gemm_tma/sm90_pointwise/config.h"
#include "conv/launch/tensor_maps.h"
#include "conv/problem/layout.h"

namespace kiln::conv {
namespace {

using device::pointwise::Config;
using device::pointwise::count_tiles;
using hopper::Activations;
using hopper::FilterRoute;
using hopper::Tiling;

bool has_planes_of_vectors(const Request& request, const device::Strides& strides) {
  const device::Shape& shape = request.shape;
  const i64 bits = device::pointwise::plane_pixels(shape) | strides.channel | strides.outer;
  return has_contiguous_planes(strides, shape.extents.y) &&
         bits * request.element_bytes() % kVectorBytes == 0;
}

std::string refusal(const Request& request) {
  const device::Shape& shape = request.shape;
  if (!request.is_fprop()) return "serves the forward pass and the data gradient";
  if (std::string why = hopper::pointwise_refusal(request); !why.empty()) return why;
  if (!request.element().transposes) return "wgmma transposes only f16 and bf16 operands";
  if (std::string why = hopper::planes_refusal(request, Activations::source(shape)); !why.empty())
    return why;
  if (!has_planes_of_vectors(request, shape.dest_strides()) ||
      !has_planes_of_vectors(request, shape.extents.z_strides))
    return "needs the output and any residual channels-first, with planes of whole 16-byte vectors";
  return FilterRoute(request).refusal(request);
}

constexpr int kMostColumnsWithTwoTerms = 192;

i64 count_steps(const Request& request, const Config& config) {
  return ceil_div(request.shape.source_channels(), config.chunk);
}

// Completes a config that has its arrangement and columns.
bool fit(Config& config, const Request& request, const FilterRoute& filter) {
  Tiling& tiling = config.tiling;
  tiling.pixel_rows = true;
  // ptxas loads the terms of many columns at once, and two for each can spill.
  if (request.epilogue.bias && request.epilogue.scale && tiling.columns > kMostColumnsWithTwoTerms)
    return false;
  config.chunk = hopper::chunk_bytes(request) / request.element_bytes();
  config.filter_transposed = filter.transposed;
  const auto tiles = count_tiles(request.shape, tiling);
  const i64 steps = count_steps(request, config);
  return hopper::is_viable(tiling, tiles, steps) &&
         hopper::fit(
             tiling, request, config.stage_bytes(), 0,
             ceil_div<i64>(steps, tiling.split) * hopper::rounds(tiling, tiles, request.device));
}

std::optional<Steps> build(Config config, const Request& original) {
  const FilterRoute filter(original);
  if (!fit(config, original, filter)) return std::nullopt;
  Steps steps;
  const Request request = filter.prepare(original, steps);
  const device::Shape& shape = request.shape;
  const Tiling& tiling = config.tiling;

  hopper::Maps maps{shape.transposed() ? *request.y : *request.x,
                    hopper::planes_map(request, Activations::source(shape)), *request.w,
                    filter.map(request, hopper::chunk_bytes(request))};
  maps.rows.box[1] = config.chunk;
  maps.columns.box[2] = (filter.transposed ? config.chunk : tiling.columns) /
                        (tiling.multicast == hopper::Multicast::kColumns ? 2 : 1);
  steps.push_back(hopper::make_step(
      {"pointwise", "conv/gemm_tma/sm90_pointwise/kernel.cuh", initialiser(config)}, request,
      tiling, count_tiles(shape, tiling), maps, {.extents = shape.extents}));
  return steps;
}

// A transposed filter's rows start wherever a tile's channels do.
double straddling_bytes(const Request& request, const Config& config) {
  const device::Shape& shape = request.shape;
  const i64 row = config.filter_transposed ? device::hopper::kBlockRows : config.chunk;
  const i64 pitch = config.filter_transposed
                        ? std::gcd(shape.w_source_stride(), config.tiling.columns)
                        : shape.w_dest_stride();
  const int bytes = request.element_bytes();
  return hopper::straddling_share(row * bytes, pitch * bytes) * config.filter_bytes();
}

// Equal cuts of the channels.
std::set<int> columns_for(int channels) {
  std::set<int> all;
  for (int most = 32; most <= 256; most += 16)
    all.insert(round_up(ceil_div(channels, ceil_div(channels, most)), channels > most ? 16 : 8));
  return all;
}

std::vector<Variant> variants(const Request& request) {
  const FilterRoute filter(request);
  const std::set<int> widths = columns_for(request.shape.dest_channels());
  Finalists<Config> finalists;
  for (Tiling tiling :
       hopper::arrangements(request, device::pointwise::count_row_blocks(request.shape), 1)) {
    for (const int columns : widths) {
      tiling.columns = columns;
      Config config{tiling};
      if (!fit(config, request, filter)) continue;
      const hopper::Work work{.tiles = count_tiles(request.shape, tiling),
                              .steps = static_cast<double>(count_steps(request, config)),
                              .depth = config.chunk / 16.0,
                              .row_bytes = 1.0 * config.pixel_bytes(),
                              .column_bytes = 1.0 * config.filter_bytes(),
                              .straddling_bytes = straddling_bytes(request, config)};
      finalists.offer(hopper::estimate(request, config.tiling, work), config);
    }
    finalists.end_arrangement();
  }

  std::vector<Variant> all;
  for (const auto& [cost, config] : finalists.take()) {
    all.push_back({hopper::name_of(config.tiling), cost + filter.cost, filter.workspace,
                   std::bind_front(build, config)});
  }
  return all;
}

}  // namespace

extern const Algorithm kPointwise{
    .name = "pointwise", .uses_tensor_cores = true, .refusal = refusal, .variants = variants};

}  // namespace kiln::conv
