#include <fmt/format.h>

#include <set>

#include "conv/cost/finalists.h"
#include "conv/gemm_tma/cost.h"
#include "conv/gemm_tma/sm90_wgrad/config.h"
#include "conv/launch/split_k.h"
#include "conv/launch/tensor_maps.h"
#include "conv/problem/layout.h"

namespace kiln::conv {
namespace {

using device::wgrad::Config;
using device::wgrad::count_tiles;
using device::wgrad::kBoxBytes;
using device::wgrad::kDepth;
using hopper::Activations;
using hopper::Tiling;
using hopper::WindowStream;

std::string refusal(const Request& request) {
  const device::Shape& shape = request.shape;
  if (shape.pass != device::Pass::kBackwardFilter) return "serves the filter gradient";
  if (std::string why = hopper::refusal(request); !why.empty()) return why;
  if (shape.groups > 1 && (shape.c | shape.k) * request.element_bytes() % kVectorBytes != 0)
    return "TMA needs each group to start on a multiple of 16 bytes";
  if (!request.element().transposes) return "wgmma transposes only f16 and bf16 operands";
  if (std::string why = WindowStream::of_source(request).refusal(); !why.empty()) return why;
  return WindowStream::of_y(request).refusal();
}

// Both operands then have their pixels along the rows, which is how wgmma takes TF32 too.
std::string pointwise_refusal(const Request& request) {
  const device::Shape& shape = request.shape;
  if (shape.pass != device::Pass::kBackwardFilter) return "serves the filter gradient";
  if (std::string why = hopper::pointwise_refusal(request); !why.empty()) return why;
  if (std::string why = hopper::planes_refusal(request, Activations::x(shape)); !why.empty())
    return why;
  return hopper::planes_refusal(request, Activations::y(shape));
}

// Of a request that one of the two refusals let through.
bool is_channels_first(const Request& request) {
  return request.shape.extents.x_strides.channel != 1;
}

i64 count_steps(const Request& request) {
  return device::wgrad::count_steps(request.shape, is_channels_first(request),
                                    request.element_bytes());
}

// Enough to fill the GPU `waves` times. With none, the kernel finishes alone.
SplitK split_k_for(const Request& request, const Tiling& tiling, int waves) {
  const i64 ctas =
      count_tiles(request.shape, tiling, 1).paired(tiling.multicast).total() * tiling.cluster();
  const i64 wanted = std::min(i64{waves} * hopper::capacity(tiling, request.device) / ctas,
                              count_steps(request) / tiling.split);
  return {request, waves > 0 ? std::max<i64>(wanted, 1) : 0};
}

bool fit(Config& config, const Request& partial, int slices) {
  Tiling& tiling = config.tiling;
  const i64 steps = ceil_div<i64>(count_steps(partial), slices * tiling.split);
  const i64 rounds =
      hopper::rounds(tiling, count_tiles(partial.shape, tiling, slices), partial.device);
  return hopper::fit(tiling, partial, config.stage_bytes(), 0, steps * rounds);
}

std::optional<Steps> build(Config config, int waves, const Request& original) {
  const SplitK slices = split_k_for(original, config.tiling, waves);
  const Request request = slices.request();
  if (!fit(config, request, slices.count())) return std::nullopt;
  const WindowStream x = WindowStream::of_source(request), dy = WindowStream::of_y(request);
  config.flat_x = x.is_flat();
  config.flat_y = dy.is_flat();
  config.channels_first = is_channels_first(request);
  const auto map_of = [&](const WindowStream& stream, const Activations& tensor) {
    return config.channels_first ? hopper::planes_map(request, tensor)
                                 : stream.map(device::hopper::kSwizzleBytes, kDepth);
  };
  const hopper::Maps maps{*request.x, map_of(x, Activations::x(request.shape)), *request.y,
                          map_of(dy, Activations::y(request.shape))};
  return slices.finish(hopper::make_step(
      {"wgrad", "conv/gemm_tma/sm90_wgrad/kernel.cuh", initialiser(config)}, request, config.tiling,
      count_tiles(request.shape, config.tiling, slices.count()), maps, slices.params()));
}

std::optional<Cost> fit_and_estimate(const Request& request, Config config, const SplitK& slices) {
  const Tiling& tiling = config.tiling;
  const auto tiles = count_tiles(request.shape, tiling, slices.count());
  const bool odd_boxes =
      tiling.multicast == hopper::Multicast::kColumns && config.column_boxes() % 2 != 0;
  if (odd_boxes || !hopper::is_viable(tiling, tiles, count_steps(request))) return std::nullopt;
  if (!fit(config, slices.request(), slices.count())) return std::nullopt;
  // The model ties mirror images. The one that shares the wider tensor measures faster.
  const bool x_is_wider = request.shape.c > request.shape.k;
  const bool shares_wider =
      tiling.multicast == (x_is_wider ? hopper::Multicast::kRows : hopper::Multicast::kColumns);
  const hopper::Work work{
      .tiles = tiles,
      .steps = static_cast<double>(ceil_div<i64>(count_steps(request), slices.count())),
      .depth = kDepth / 16.0,
      .row_bytes = 1.0 * tiling.tile_blocks() * kBoxBytes,
      .column_bytes = 1.0 * config.column_boxes() * kBoxBytes,
      .scale = shares_wider ? 0.995 : 1};
  return hopper::estimate(request, tiling, work) + slices.cost();
}

// Each is the most that some number of boxes holds, or less if that cuts the channels evenly.
std::set<int> columns_for(int channels) {
  std::set<int> all;
  for (int most = 64; most <= 256; most += 64)
    all.insert(round_up(ceil_div(channels, ceil_div(channels, most)), channels > most ? 16 : 8));
  return all;
}

std::string split_k_name(int waves) {
  return waves == 0 ? "" : waves == 1 ? "/split_k" : fmt::format("/split_k/waves{}", waves);
}

std::vector<Variant> variants(const Request& request) {
  constexpr int kMostWaves = 3;
  struct Choice {
    Config config;
    int waves;
  };
  Finalists<Choice> finalists;
  const std::set<int> widths = columns_for(request.shape.k);
  for (Tiling tiling :
       hopper::arrangements(request, device::wgrad::count_row_blocks(request.shape), 1)) {
    if (tiling.pingpong) continue;  // a CTA rarely has a second tile
    for (const int columns : widths) {
      tiling.columns = columns;
      int fewer = 0;
      for (int waves = 0; waves <= (tiling.split > 1 ? 1 : kMostWaves); ++waves) {
        const SplitK slices = split_k_for(request, tiling, waves);
        if (waves > 0 && (!slices.uses_workspace() || slices.count() == fewer)) continue;
        if (waves > 0) fewer = slices.count();
        if (const auto cost = fit_and_estimate(request, {tiling}, slices))
          finalists.offer(*cost, {{tiling}, waves});
      }
      finalists.end_arrangement();
    }
  }

  std::vector<Variant> all;
  for (const auto& [cost, choice] : finalists.take()) {
    all.push_back({hopper::name_of(choice.config.tiling) + split_k_name(choice.waves), cost,
                   split_k_for(request, choice.config.tiling, choice.waves).workspace(),
                   std::bind_front(build, choice.config, choice.waves)});
  }
  return all;
}

}  // namespace

extern const Algorithm kWgrad{.name = "wgrad",
                              .uses_tensor_cores = true,
                              .promotes = true,
                              .refusal = refusal,
                              .variants = variants};
extern const Algorithm kPointwiseWgrad{.name = "pointwise_wgrad",
                                       .uses_tensor_cores = true,
                                       .refusal = pointwise_refusal,
                                       .variants = variants};

}  // namespace kiln::conv
