#include <fmt/format.h>

#include <numeric>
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
using device::wgrad::Form;
using hopper::Activations;
using hopper::Tiling;
using hopper::WindowStream;

std::string refusal(const Request& request) {
  const device::Shape& shape = request.shape;
  if (shape.pass != device::Pass::kBackwardFilter) return "serves the filter gradient";
  if (std::string why = hopper::refusal(request); !why.empty()) return why;
  const bool has_vectors = (shape.c | shape.k) * request.element_bytes() % kVectorBytes == 0;
  if (shape.groups > 1 && !has_vectors && !request.promotes)
    return "TMA needs each group to start on a multiple of 16 bytes";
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
Config config_of(const Request& request, const Tiling& tiling = {}) {
  return {.tiling = tiling,
          .form = request.shape.extents.x_strides.channel != 1 ? Form::kPlanes
                  : request.promotes                           ? Form::kParts
                  : request.element().transposes               ? Form::kPixels
                                                               : Form::kSquares,
          .element_bytes = request.element_bytes()};
}

i64 count_steps(const Request& request) { return config_of(request).steps(request.shape); }

std::vector<Tiling> arrangements(const Request& request) {
  constexpr int kTransposingRegisters = 80;
  constexpr int kPromotedSteps = 3;  // of twelve MMAs each
  std::vector<Tiling> all =
      hopper::arrangements(request, device::wgrad::count_row_blocks(request.shape), 1);
  std::erase_if(all, std::mem_fn(&Tiling::pingpong));  // a CTA rarely has a second tile
  const Form form = config_of(request).form;
  if (form == Form::kSquares) hopper::add_transformers(all, kTransposingRegisters);
  if (form == Form::kParts) {
    for (Tiling& tiling : all) tiling.run = kPromotedSteps;
  }
  return all;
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

std::optional<Steps> build(const Tiling& tiling, int waves, const Request& original) {
  Config config = config_of(original, tiling);
  const SplitK slices = split_k_for(original, config.tiling, waves);
  const Request request = slices.request();
  if (!fit(config, request, slices.count())) return std::nullopt;
  const WindowStream x = WindowStream::of_source(request), dy = WindowStream::of_y(request);
  config.flat_x = x.is_flat();
  config.flat_y = dy.is_flat();
  const auto map_of = [&](const WindowStream& stream, const Activations& tensor) {
    if (config.form == Form::kPlanes) return hopper::planes_map(request, tensor);
    TensorMapRecipe map = stream.map(device::hopper::kSwizzleBytes, config.depth());
    if (const int groups = request.shape.groups; config.form == Form::kParts)
      map.sizes[0] = i64{groups} * device::kParts * device::part_pitch(tensor.channels / groups);
    return map;
  };
  const hopper::Maps maps{*request.x, map_of(x, Activations::x(request.shape)), *request.y,
                          map_of(dy, Activations::y(request.shape))};
  return slices.finish(hopper::make_step(
      {"wgrad", "conv/gemm_tma/sm90_wgrad/kernel.cuh", initialiser(config)}, request, config.tiling,
      count_tiles(request.shape, config.tiling, slices.count()), maps, slices.params()));
}

// A box's rows start wherever a pixel's or a plane's do, and there at any group and part.
double straddling_bytes(const Request& request, const Config& config) {
  const device::Shape& shape = request.shape;
  const auto share = [&](const device::Strides& strides, int channels) {
    i64 pitch = config.form == Form::kPlanes ? strides.channel : strides.spatial[0];
    if (config.form == Form::kParts) {
      pitch = std::gcd(pitch, device::part_pitch(channels));
    } else if (shape.groups > 1) {
      pitch = std::gcd(pitch, channels);
    }
    return hopper::straddling_share(device::hopper::kSwizzleBytes, pitch * config.element_bytes);
  };
  return config.block_bytes() *
         (config.tiling.tile_blocks() * share(shape.extents.x_strides, shape.c) +
          config.column_blocks() * share(shape.extents.y_strides, shape.k));
}

std::optional<Cost> fit_and_estimate(const Request& request, Config config, const SplitK& slices) {
  const Tiling& tiling = config.tiling;
  const auto tiles = count_tiles(request.shape, tiling, slices.count());
  const bool odd_blocks =
      tiling.multicast == hopper::Multicast::kColumns && config.column_blocks() % 2 != 0;
  if (odd_blocks || !hopper::is_viable(tiling, tiles, count_steps(request))) return std::nullopt;
  if (!fit(config, slices.request(), slices.count())) return std::nullopt;
  // The model ties mirror images. The one that shares the wider tensor measures faster.
  const bool x_is_wider = request.shape.c > request.shape.k;
  const bool shares_wider =
      tiling.multicast == (x_is_wider ? hopper::Multicast::kRows : hopper::Multicast::kColumns);
  const hopper::Work work{
      .tiles = tiles,
      .steps = static_cast<double>(ceil_div<i64>(count_steps(request), slices.count())),
      .depth = config.form == Form::kParts ? 12.0 : 4.0,
      .row_bytes = 1.0 * tiling.tile_blocks() * config.block_bytes(),
      .column_bytes = 1.0 * config.column_blocks() * config.block_bytes(),
      .straddling_bytes = straddling_bytes(request, config),
      .scale = shares_wider ? 0.995 : 1};
  return hopper::estimate(request, tiling, work) + slices.cost();
}

// Each is the most that some number of blocks holds, or less if that cuts the channels evenly.
std::set<int> columns_for(int channels) {
  std::set<int> all;
  for (int most = 64; most <= 256; most += 64)
    all.insert(round_up(ceil_div(channels, ceil_div(channels, most)), channels > most ? 16 : 8));
  return all;
}

std::string split_k_name(int waves) {
  return waves == 0 ? "" : waves == 1 ? "/split_k" : fmt::format("/split_k/waves{}", waves);
}

// Where the tiles alone fill the GPU, two or three slices may make the last wave a fuller one.
std::set<int> waves_for(const Request& request, const Tiling& tiling) {
  if (tiling.split > 1) return {0, 1};
  std::set<int> all{0, 1, 2, 3};
  for (const int slices : {2, 3}) {
    const auto tiles = count_tiles(request.shape, tiling, slices);
    all.insert(static_cast<int>(hopper::rounds(tiling, tiles, request.device)));
  }
  return all;
}

std::vector<Variant> variants(const Request& request) {
  struct Choice {
    Tiling tiling;
    int waves;
  };
  Finalists<Choice> finalists;
  const std::set<int> widths = columns_for(request.shape.k);
  for (Tiling tiling : arrangements(request)) {
    for (const int columns : widths) {
      tiling.columns = columns;
      int fewer = 0;
      for (const int waves : waves_for(request, tiling)) {
        const SplitK slices = split_k_for(request, tiling, waves);
        if (waves > 0 && (!slices.uses_workspace() || slices.count() == fewer)) continue;
        if (waves > 0) fewer = slices.count();
        if (const auto cost = fit_and_estimate(request, config_of(request, tiling), slices))
          finalists.offer(*cost, {tiling, waves});
      }
      finalists.end_arrangement();
    }
  }

  std::vector<Variant> all;
  for (const auto& [cost, choice] : finalists.take()) {
    all.push_back({hopper::name_of(choice.tiling) + split_k_name(choice.waves), cost,
                   split_k_for(request, choice.tiling, choice.waves).workspace(),
                   std::bind_front(build, choice.tiling, choice.waves)});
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
