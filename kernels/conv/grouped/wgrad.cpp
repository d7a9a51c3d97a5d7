#include <fmt/format.h>

#include "conv/cost/finalists.h"
#include "conv/grouped/tiling.h"
#include "conv/launch/split_k.h"
#include "conv/problem/layout.h"

namespace kiln::conv::narrow {
namespace {

using device::Shape;
using device::grouped::Cover;
using Config = device::grouped::WgradConfig;

constexpr int kMostFragments = 48;  // of four registers
constexpr int kFragmentBytes = 16 * 8 * sizeof(float);

struct Choice {
  Config config;
  bool splits_k;
};

void choose_vectors(Config& config, const Request& request) {
  config.x.access = access_to(request, true, config.cta.packed);
  config.y.access = access_to(request, false, config.cta.packed);
  // In TF32, a lane's two columns of accumulators aren't neighbouring channels.
  config.cta.store_vector = std::min(output_vector(request), request.tf32 ? 1 : 2);
}

// No more than it takes for the busiest CTA to have fewest tiles.
SplitK split_k_for(const Config& config, const Request& request, bool splits_k) {
  const int tiles = Cover(request.shape, config.cta.tile).tiles();
  const int most = ctas_per_slab(request, config.cta, config.slabs(request.shape));
  return {request, splits_k ? ceil_div(tiles, ceil_div(tiles, most)) : 0};
}

// Of x, that a warp reads in a tile.
int rows_read(const Config& config, const Shape& shape) {
  return std::min(config.x_patch(shape).strip_rows(), config.cta.tile.rows * shape.axes[1].filter);
}

device::Box x_box(const Config& config, const Shape& shape) {
  return config.x_patch(shape).box(config.x.access, config.element_bytes);
}

Footprint footprint_of(const Config& config, const Request& request) {
  const Shape& shape = request.shape;
  const int window_rows = std::min(rows_read(config, shape), walk_of(shape, 1).reach + 1);
  const int window = window_rows * config.tap_columns(shape) * config.x.blocks;
  const int spare = 48 + (request.runtime_shapes ? 16 : 0) + (request.tf32 ? 16 : 0);
  const int operands =
      std::max({4 * (window + config.y.blocks), reads_rows(request) ? kRowRegisters : 0,
                prologue_registers(request, x_box(config, shape))});
  return {.warps = config.warps(),
          .registers = 4 * config.fragments(shape) + operands + spare,
          .stage_bytes = config.x_patch(shape).bytes() + config.y_patch().bytes(),
          .kept_bytes = device::kLineBytes,
          .final_bytes = i64{config.warps()} * config.fragments(shape) * kFragmentBytes};
}

std::optional<Steps> build(Choice choice, const Request& original) {
  Config& config = choice.config;
  const SplitK slices = split_k_for(config, original, choice.splits_k);
  const Request request = slices.request();
  choose_vectors(config, request);
  const KernelTemplate kernel{"narrow_wgrad", "conv/grouped/wgrad.cuh", initialiser(config)};
  const i64 ctas = i64{config.slabs(request.shape)} * slices.count();
  return slices.finish(make_step(
      kernel, request, geometry_of(request, config.cta, footprint_of(config, request), ctas),
      slices.params()));
}

// Completes a choice that has its channels, tile and residency.
std::optional<Cost> fit_and_estimate(Choice& choice, const Request& request) {
  const Shape& shape = request.shape;
  Config& config = choice.config;
  CtaConfig& cta = config.cta;
  const SplitK slices = split_k_for(config, request, choice.splits_k);
  const int steps = ceil_div(Cover(shape, cta.tile).tiles(), slices.count());
  const Footprint footprint = footprint_of(config, request);
  if (choice.splits_k != slices.uses_workspace() || !fit(cta, request, footprint, steps))
    return std::nullopt;
  cta.staggered = cta.resident == 1 && config.warps() > 4 && cta.stages > 2;

  const auto scatter = [&](const Config::Side& side, const Patch& patch, int channels) {
    return side.access.along == 0
               ? row_scatter_of(request, cta.tile, patch.columns())
               : scatter_of(request, cta.bundles * config.bytes_of(side), channels);
  };
  const Patch x = config.x_patch(shape), y = config.y_patch();
  const int x_loads = rows_read(config, shape) * config.tap_columns(shape) * config.x.blocks;
  const double passes = request.tf32 ? 2 : 1;
  return slices.cost() +
         estimate(
             request, cta,
             {.warps = config.warps(),
              .ctas = i64{config.slabs(shape)} * slices.count(),
              .steps = steps,
              .mmas = passes * cta.tile.rows * config.fragments(shape),
              .matrix_loads = passes * (x_loads + cta.tile.rows * config.y.blocks),
              .loads = loads_of(request, x, config.x.access, config.warps()) +
                       loads_of(request, y, config.y.access, config.warps()),
              .fused = prologue_work(request, x_box(config, shape), 32 * config.warps()),
              .once_bytes = static_cast<double>(footprint.final_bytes),
              .read_scatter = (scatter(config.x, x, shape.c) + scatter(config.y, y, shape.k)) / 2});
}

std::vector<Config::Side> sides_for(int channels, int block_bytes) {
  const int count = ceil_div(channels, Config::kBlock);
  std::vector<Config::Side> sides;
  for (int blocks = 1; blocks <= 2; ++blocks) {
    for (int parts = 1; parts * blocks <= std::min(count, kMostSlotBytes / block_bytes); ++parts) {
      if (count % (parts * blocks) == 0) sides.push_back({blocks, parts});
    }
  }
  return sides;
}

// The ways to share out a plane of the filter among a CTA's warps.
std::vector<Config> filter_splits(const Request& request) {
  const Shape& shape = request.shape;
  const int block_bytes = Config::kBlock * request.element_bytes();
  const int packed = groups_to_pack(request, {shape.c, shape.k}, block_bytes);
  std::vector<Config> splits;
  for (const Config::Side& x : sides_for(packed * shape.c, block_bytes)) {
    for (const Config::Side& y : sides_for(packed * shape.k, block_bytes)) {
      Config config{
          .cta = {.packed = packed}, .x = x, .y = y, .element_bytes = request.element_bytes()};
      // By the accumulators, and a fragment of x for each tap.
      const auto crowded = [&] {
        return config.fragments(shape) + config.fragments(shape) / (2 * y.blocks) > kMostFragments;
      };
      while (crowded() && config.tap_columns(shape) > 1) ++config.tap_parts;
      if (crowded()) continue;
      choose_vectors(config, request);
      const bool whole = config.x_blocks(shape) * config.y_blocks(shape) == 1;
      const int most_bundles =
          std::min(whole ? ceil_div(shape.groups, packed) : 1,
                   kMostSlotBytes / std::max(config.bytes_of(x), config.bytes_of(y)));
      for (; config.cta.bundles <= most_bundles && config.roles() <= kMostWarps;
           config.cta.bundles *= 2) {
        splits.push_back(config);
      }
    }
  }
  return splits;
}

}  // namespace

std::vector<Variant> wgrad_variants(const Request& request) {
  constexpr int kMostRows = 16, kMostMmas = 320;  // that are unrolled
  Finalists<Choice> finalists;
  for (const Config& split : filter_splits(request)) {
    const int rows = std::min(kMostRows, kMostMmas / split.fragments(request.shape));
    const std::vector<Tile> tiles = tiles_for(request, split.roles(), rows);
    for (int resident = 1; resident <= kMostResident; ++resident) {
      for (const Tile& tile : tiles) {
        for (const bool splits_k : {false, true}) {
          Choice choice{split, splits_k};
          choice.config.cta.tile = tile;
          choice.config.cta.resident = resident;
          if (const auto cost = fit_and_estimate(choice, request)) finalists.offer(*cost, choice);
        }
      }
      finalists.end_arrangement();
    }
  }

  std::vector<Variant> all;
  for (const auto& [cost, choice] : finalists.take()) {
    const Config& c = choice.config;
    all.push_back(
        {fmt::format("{}x{}x{}/warp{}x{}/{}{}", c.cta.bundles, c.y.channels(), c.x.channels(),
                     c.y.blocks * Config::kBlock, c.x.blocks * Config::kBlock, name_of(c.cta),
                     choice.splits_k ? "/split_k" : ""),
         cost, split_k_for(c, request, choice.splits_k).workspace(),
         std::bind_front(build, choice)});
  }
  return all;
}

}  // namespace kiln::conv::narrow
