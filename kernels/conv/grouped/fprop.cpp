#include <fmt/format.h>

#include <numeric>

#include "conv/cost/finalists.h"
#include "conv/cost/instructions.h"
#include "conv/grouped/tiling.h"
#include "conv/problem/layout.h"

namespace kiln::conv::narrow {
namespace {

using device::Shape;
using device::grouped::Cover;
using device::grouped::Staging;
using Config = device::grouped::FpropConfig;

// The widths of the accesses, which follow the tensors' strides and alignment.
void choose_vectors(Config& config, const Request& request) {
  const Shape& shape = request.shape;
  const CtaConfig& cta = config.cta;
  config.source = access_to(request, !shape.transposed(), cta.packed);

  const int channels = shape.dest_channels() * std::gcd(cta.packed, shape.groups);
  const DataType out = request.out.view.type;
  const int along_out = channel_vector(request, shape.dest_strides(), channels, out);
  const int along_z = channel_vector(request, shape.extents.z_strides, channels, out);
  config.cta.store_vector = std::gcd(2 * config.fragments, std::min(along_out, along_z));
  const bool stages = config.staging == Staging::kRows
                          ? shape.dest_strides().channel != 1
                          : along_out * config.element_bytes == kVectorBytes;
  if (!stages || size_of(out) != size_of(request.type)) config.staging = Staging::kNone;
  config.staged_vector = kVectorBytes / config.element_bytes;
  if (config.staging == Staging::kRows)
    config.staged_vector = tensor_row_vector(request, shape.transposed(), config.staged_vector);

  // ldmatrix transposes 16-bit elements, and a lane's columns are neighbours only in pairs.
  const int along_c = channel_vector(request, shape.w_strides, shape.c, request.type);
  config.filter_transposed = shape.transposed() && request.element().transposes && along_c > 1;
  config.filter_vector = config.filter_transposed ? 2 : shape.transposed() ? 1 : along_c;
}

int count_accumulators(const Config& config, const Shape& shape) {
  return config.pixels_per_lane(shape) * config.fragments * 4;
}

i64 filter_bytes(const Config& config, const Shape& shape) {
  return shape.taps() * config.tap_bytes(shape);
}

device::Box source_box(const Config& config, const Shape& shape) {
  return config.patch(shape).box(config.source, config.element_bytes);
}

MomentSlots slots_of(const Config& config, const Request& request) {
  return box_slots(request, Cover(request.shape, config.cta.tile).count,
                   ctas_per_slab(request, config.cta, config.slabs(request.shape)));
}

Footprint footprint_of(const Config& config, const Request& request) {
  const Shape& shape = request.shape;
  const int column = shape.axes[1].filter * config.fragments * 2;
  const int spare = 44 + (request.runtime_shapes ? 24 : 0) + (request.tf32 ? 8 : 0);
  const int loading = std::max(config.source.along == 0 ? kRowRegisters : 24,
                               prologue_registers(request, source_box(config, shape)));
  const int gathering = request.statistics ? 4 * config.fragments : 0;
  const int table = request.statistics ? config.moments_table().bytes() : 0;
  return {.warps = config.warps(),
          .registers =
              count_accumulators(config, shape) + std::max(column, loading) + gathering + spare,
          .stage_bytes = config.patch(shape).bytes(),
          .kept_bytes = filter_bytes(config, shape) + config.staging_bytes(shape) + table};
}

std::optional<Steps> build(Config config, const Request& request) {
  choose_vectors(config, request);
  const int slabs = config.slabs(request.shape);
  const KernelTemplate kernel{"narrow_fprop", "conv/grouped/fprop.cuh", initialiser(config)};
  const i64 ctas = i64{slabs} * ctas_per_slab(request, config.cta, slabs);
  const MomentSlots slots = slots_of(config, request);
  return slots.finish({make_step(
      kernel, request, geometry_of(request, config.cta, footprint_of(config, request), ctas),
      device::Params{.extents = request.shape.extents})});
}

// What a warp's stores cost for each tile.
struct Stores {
  double clocks;
  double scatter;
};

// The sectors that one store touches in each pixel. Where a lane's channels take several stores,
// each leaves gaps, and spans the warp's whole part of the pixel.
double sectors_of_store(const Config& config, const Request& request) {
  const Shape& shape = request.shape;
  const int own = 2 * config.fragments, span = 4 * own;
  const bool pixels_adjoin = shape.groups * shape.dest_channels() <= span;
  if (shape.dest_strides().channel != 1 || config.cta.store_vector == own || pixels_adjoin)
    return 1;
  return 1 + 1.0 * span * size_of(request.out.view.type) / device::kSectorBytes;
}

Stores stores_of(const Config& config, const Request& request) {
  const Shape& shape = request.shape;
  const CtaConfig& cta = config.cta;
  const int accumulators = count_accumulators(config, shape);
  const double words = 1.0 * accumulators * config.element_bytes / 4;
  const auto scatter = [&](int run) { return scatter_of(request, run, shape.dest_channels()); };
  switch (config.staging) {
    // Results pass the load and store unit three times.
    case Staging::kLines: return {3 * words, scatter(config.roles() * config.role_bytes())};
    // The first time, they go one by one.
    case Staging::kRows:
      return {accumulators + std::max(2 * words, 3.0 * accumulators / config.staged_vector),
              row_scatter_of(request, cta.tile, cta.tile.width() * walk_of(shape, 0).phases)};
    // A store takes a clock for each of its sectors.
    default:
      return {8.0 * accumulators / cta.store_vector * sectors_of_store(config, request),
              scatter(4 * cta.store_vector * config.element_bytes)};
  }
}

// Completes a config that has its channels, tile and residency.
std::optional<Cost> fit_and_estimate(Config& config, const Request& request) {
  const Shape& shape = request.shape;
  CtaConfig& cta = config.cta;
  const int slabs = config.slabs(shape), sharers = ctas_per_slab(request, cta, slabs);
  const i64 steps = i64{ceil_div(Cover(shape, cta.tile).tiles(), sharers)} * config.steps(shape);
  const Footprint footprint = footprint_of(config, request);
  const MomentSlots slots = slots_of(config, request);
  if (!slots.fits() || !fit(cta, request, footprint, steps)) return std::nullopt;
  cta.staggered =
      cta.resident == 1 && config.warps() > 4 && shape.axes[0].filter > 1 && config.fragments > 2;

  const Patch patch = config.patch(shape);
  const double busy = 1.0 / walk_of(shape, 2).phases;  // of the steps
  const int taps = shape.axes[1].filter;
  const double columns = busy * shape.axes[0].filter * config.depth;
  const int rows = std::min(patch.strip_rows(), cta.tile.rows * taps);
  const Stores stores = stores_of(config, request);
  const double read_scatter =
      config.source.along == 0
          ? row_scatter_of(request, cta.tile, patch.columns())
          : scatter_of(request, cta.bundles * patch.run_bytes, shape.source_channels());
  // A filter with no vectors comes an element at a time, and 16-bit ones through registers.
  const double filter_drag = config.filter_vector > 1 ? 1 : config.element_bytes < 4 ? 5 : 2.5;
  const bool staged = config.staging != Staging::kNone;
  const int threads = 32 * config.warps(), accumulators = count_accumulators(config, shape);
  FusionWork finishing = moments_work(request, config.moments_table(), i64{threads} * accumulators);
  finishing.instructions +=
      config.warps() * accumulators * activation_instructions(request.epilogue.activation, request);
  const Work work{
      .warps = config.warps(),
      .ctas = i64{slabs} * sharers,
      .steps = steps,
      .mmas = columns * taps * cta.tile.rows * config.fragments,
      .matrix_loads = columns * (rows + ceil_div(taps * config.fragments, 2)),
      .store_clocks = stores.clocks / config.steps(shape),
      .barriers = 1 + (staged || request.statistics ? 1.0 / config.steps(shape) : 0),
      .loads = loads_of(request, patch, config.source, config.warps()) * busy,
      .fused = prologue_work(request, source_box(config, shape), threads) * busy +
               finishing * (1.0 / config.steps(shape)),
      .once_bytes = filter_drag * static_cast<double>(filter_bytes(config, shape)),
      .read_scatter = read_scatter,
      .write_scatter = stores.scatter,
      .splits_sectors = config.staging == Staging::kRows &&
                        stores.scatter > 1.0 * device::kLineBytes / device::kSectorBytes - 1};
  return estimate(request, cta, work) + slots.cost();
}

// Adds a split for each depth of a patch, and for each way to store.
void add_splits(std::vector<Config>& splits, Config config, const Request& request) {
  const CtaConfig& cta = config.cta;
  const int mmas =
      ceil_div(cta.packed * request.shape.source_channels() * config.element_bytes, kDepthBytes);
  for (config.depth = cta.bundles > 1 ? mmas : 1; config.depth <= mmas; ++config.depth) {
    if (cta.bundles * config.depth * kDepthBytes > kMostSlotBytes) break;
    if (mmas % config.depth != 0) continue;
    const bool splits_lines =
        config.roles() > 1 && config.role_bytes() < 64 && config.staged_slot_bytes() >= 64;
    for (const Staging staging : {Staging::kNone, Staging::kLines, Staging::kRows}) {
      if (staging == Staging::kLines && !splits_lines) continue;
      config.staging = staging;
      choose_vectors(config, request);
      if (config.staging == staging) splits.push_back(config);
    }
  }
}

// The ways to share out the channels among a CTA's warps and steps.
std::vector<Config> channel_splits(const Request& request) {
  constexpr int kMostFragments = 4;
  const Shape& shape = request.shape;
  const int packed = groups_to_pack(request, {shape.source_channels()}, kDepthBytes);
  const int total = ceil_div(packed * shape.dest_channels(), 8);
  std::vector<Config> splits;
  for (int fragments = 1; fragments <= kMostFragments; ++fragments) {
    const int all_parts = ceil_div(total, fragments);
    if (ceil_div(total, all_parts) < fragments) continue;
    for (int parts = 1; parts <= std::min(all_parts, kMostWarps); ++parts) {
      if (all_parts % parts != 0) continue;
      // More bundles lengthen the runs of channels-last memory that a CTA reads and writes, and
      // give all warps work on a small image.
      const int most =
          std::min(parts < all_parts ? 1 : ceil_div(shape.groups, packed), kMostWarps / parts);
      for (int bundles = 1; bundles <= most; bundles *= 2) {
        add_splits(splits,
                   {.cta = {.packed = packed, .bundles = bundles},
                    .parts = parts,
                    .fragments = fragments,
                    .element_bytes = request.element_bytes()},
                   request);
      }
    }
  }
  return splits;
}

}  // namespace

std::vector<Variant> fprop_variants(const Request& request) {
  constexpr int kMostRows = 8;
  // The epilogue is unrolled over every sum.
  const int most_accumulators =
      request.epilogue.activation <= device::Activation::kLeakyRelu ? 128 : 64;
  Finalists<Config> finalists;
  for (Config config : channel_splits(request)) {
    config.cta.tile.rows = 1;
    const int rows =
        std::min(kMostRows, most_accumulators / count_accumulators(config, request.shape));
    const std::vector<Tile> tiles = tiles_for(request, config.roles(), rows);
    for (config.cta.resident = 1; config.cta.resident <= kMostResident; ++config.cta.resident) {
      for (const Tile& tile : tiles) {
        config.cta.tile = tile;
        if (const auto cost = fit_and_estimate(config, request)) finalists.offer(*cost, config);
      }
      finalists.end_arrangement();
    }
  }

  std::vector<Variant> all;
  for (const auto& [cost, c] : finalists.take()) {
    all.push_back({fmt::format("{}x{}x{}/warp{}/{}{}", c.cta.bundles, c.parts * c.fragments * 8,
                               c.depth * kDepthBytes / c.element_bytes, c.fragments * 8,
                               name_of(c.cta), c.staging == Staging::kNone ? "" : "/staged"),
                   cost, slots_of(c, request).workspace(), std::bind_front(build, c),
                   c.cta.packed > 1});
  }
  return all;
}

}  // namespace kiln::conv::narrow
