#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>

#include "conv/depthwise/stencil/design.h"
#include "conv/launch/algorithm.h"
#include "conv/problem/refusals.h"

namespace kiln::conv {
namespace {

using depthwise::Banks;
using depthwise::Config;
using depthwise::Design;
using depthwise::Index;
using depthwise::kChannel;
using depthwise::RunCost;
using depthwise::Sketch;
using device::Shape;

// The phases of a data gradient, which a run and a tile hold equal numbers of.
int phases_on(const Shape& shape, int axis) {
  return shape.transposed() ? shape.axes[axis].stride : 1;
}

struct Run {
  Config config;
  RunCost cost;
  Index count;        // in the whole problem
  double clocks = 0;  // of them all, to compare runs by
};

std::optional<Run> make_run(const Request& request, const Index& section, const Index& size,
                            bool by_row) {
  constexpr int kMostInstructions = 3400, kMostOutputs = 64;
  // The compiler sees a read of every source in the span, and then drops those between the taps.
  constexpr int kMostSpan = 1024 + kMostOutputs;
  const Shape& shape = request.shape;
  Run run{depthwise::start_config(request, section, size, by_row)};
  depthwise::Tiling tiling = run.config.tiling;
  if (size.product() > kMostOutputs || tiling.reach(shape, 0).span(size[0]) > kMostSpan ||
      (!by_row && tiling.reach(shape, 1).span(size[1]) > kMostSpan)) {
    return std::nullopt;
  }
  run.cost = depthwise::run_cost(request, run.config);
  if (run.cost.instructions > kMostInstructions) return std::nullopt;

  tiling.size = size;
  run.count = tiling.count(shape).over(tiling.spacing);
  const double passes = by_row ? tiling.taps(shape, 1) : 1;
  double each = 45 + passes * (run.cost.instructions + run.cost.reads) + 2.0 * size.product();
  if (run.config.innermost == 0) {
    // Lanes that are an even number of vectors apart meet in the banks, and results that aren't
    // one vector go through shared memory.
    const int bytes = request.element_bytes() * tiling.reach(shape, 0).advance(size[0]);
    if (bytes % 32 == 0) each += passes * run.cost.reads * 4 * bytes / 16;
    if (request.is_fprop() && depthwise::tiled_access(request).vector % size[0] != 0)
      each += 4.0 * size.product();
  }
  for (int axis = 0; axis < 2; ++axis) {
    // A filter gradient is slow on runs that stick out.
    if (!request.is_fprop() && shape.dest_size(axis) % (size[axis] * tiling.spacing[axis]) != 0)
      each *= 1 + 2.0 / run.count[axis];
  }
  run.clocks = each * static_cast<double>(run.count.product());
  return run;
}

// Larger runs take fewer instructions and leave room for fewer warps. These are the best in each
// of several budgets of registers.
std::vector<Run> choose_runs(const Request& request, const Index& section) {
  const Shape& shape = request.shape;
  const bool pairs =
      depthwise::source_access(request).along == kChannel && shape.k == 1 && shape.groups % 2 == 0;
  std::vector<Run> runs;
  for (int channels = pairs ? 2 : 1; channels > 0; --channels) {
    for (const int columns : {1, 2, 3, 4, 5, 6, 7, 8, 14, 16}) {
      for (const int rows : {1, 2, 3, 4, 5, 7, 8}) {
        const Index size{columns * phases_on(shape, 0), rows * phases_on(shape, 1), 1, channels, 1};
        if (rows > 1 && size[1] > shape.dest_size(1)) continue;
        for (const bool by_row : {false, true}) {
          if (by_row ? shape.axes[1].filter == 1 : section[1] != 0) continue;
          if (auto run = make_run(request, section, size, by_row)) runs.push_back(*run);
        }
      }
    }
  }
  std::ranges::stable_sort(runs, {}, &Run::clocks);
  constexpr std::array kBudgets = {64, 96, 128, 168, 208};
  const int quota = shape.rank == 1 ? 4 : 2;  // runs along a line all take few
  std::array<int, kBudgets.size()> taken{};
  std::erase_if(runs, [&](const Run& run) {
    const auto budget = std::ranges::lower_bound(kBudgets, run.cost.registers);
    return budget == kBudgets.end() || ++taken.at(budget - kBudgets.begin()) > quota;
  });
  return runs;
}

std::vector<Index> choose_tiles(const Request& request, const Run& run) {
  const Shape& shape = request.shape;
  const bool is_nchw = run.config.innermost == 0;
  Index unit = run.config.run.with(2, phases_on(shape, 2));
  // Channels-last tiles take whole vectors, unless a large filter needs the room.
  if (!is_nchw && shape.taps() < 256) {
    const int vector = ceil_div(kVectorBytes / request.element_bytes(), shape.k);
    unit[kChannel] = std::min(static_cast<int>(std::bit_ceil<unsigned>(vector)), shape.groups);
  }
  const Index count =
      run.count.with(kChannel, shape.groups).over({1, 1, unit[2], unit[kChannel], 1});
  std::vector<Index> tiles =
      depthwise::cut_evenly(count, {is_nchw ? 512 : 32, 32, 8, 256 / unit[kChannel], 16});
  for (Index& tile : tiles) tile = tile * unit;
  return tiles;
}

struct Found {
  Sketch sketch;
  Design design;
};

void keep_better(std::optional<Found>& best, const Request& request, const Sketch& sketch,
                 const RunCost& cost) {
  const std::optional<Design> design = depthwise::design(request, sketch, cost);
  if (design && (!best || design->cost.us() < best->design.cost.us())) best = {sketch, *design};
}

// The best of `tiles` for the rest of the sketch.
std::optional<Found> search(const Request& request, Sketch sketch, const RunCost& cost,
                            std::span<const Index> tiles) {
  std::optional<Found> rough, best;
  for (const Index& tile : tiles) {
    sketch.tile = tile;
    keep_better(rough, request, sketch, cost);
  }
  if (!rough) return std::nullopt;
  for (const Banks banks : {Banks::kCounted, Banks::kPadded}) {
    rough->sketch.banks = banks;
    keep_better(best, request, rough->sketch, cost);
  }
  return best;
}

std::optional<Steps> build(const Sketch& sketch, const RunCost& cost, const Request& request) {
  const std::optional<Design> design = depthwise::design(request, sketch, cost);
  // Other strides may call for the other layout, whose threads have no pairs of channels.
  if (!design || (design->config.innermost == 0 && sketch.run[kChannel] != 1)) return std::nullopt;

  return design->schedule.steps(
      request, {"depthwise", "conv/depthwise/stencil/kernel.cuh", initialiser(design->config)});
}

Variant variant_of(const Request& request, const Found& found, const RunCost& cost) {
  const auto& [sketch, design] = found;
  const Index taps = design.config.tiling.taps(request.shape);
  const std::string section = taps.product() == request.shape.taps()
                                  ? ""
                                  : fmt::format("taps{}x{}x{}/", taps[2], taps[1], taps[0]);
  return {fmt::format("{}run{}x{}x{}{}/{}", section, sketch.run[kChannel], sketch.run[1],
                      sketch.run[0], sketch.by_row ? "/by_row" : "", design.schedule.name()),
          design.cost, design.schedule.workspace(request), std::bind_front(build, sketch, cost)};
}

void add_variants(std::vector<Variant>& all, const Request& request, const Index& section) {
  const i64 taps = depthwise::Tiling{.section = section}.taps(request.shape).product();
  if (request.type == DataType::kI8 && taps * request.shape.source_channels() > kMostI8TermsInF32)
    return;
  for (const Run& run : choose_runs(request, section)) {
    const std::vector<Index> tiles = choose_tiles(request, run);
    for (const auto& [threads, stages] : {std::pair{128, 1}, {128, 2}, {256, 1}, {256, 2}}) {
      const Sketch sketch{.section = section,
                          .run = run.config.run,
                          .by_row = run.config.by_row,
                          .most_threads = threads,
                          .stages = stages,
                          .persistent = stages == 2 || !request.is_fprop()};
      const std::optional<Found> found = search(request, sketch, run.cost, tiles);
      if (!found) continue;
      Variant variant = variant_of(request, *found, run.cost);
      if (std::ranges::find(all, variant.config, &Variant::config) == all.end())
        all.push_back(std::move(variant));
    }
  }
}

// Nearly equal sections of about `most` taps along each axis. Along rows of memory they are whole
// vectors if they can be, which keeps the source's loads wide.
Index section_for(const Request& request, const Index& most) {
  const int vector = kVectorBytes / request.element_bytes();
  Index section;
  for (int axis = 0; axis < device::kAxes; ++axis) {
    const int taps = request.shape.axes[axis].filter;
    int unit = phases_on(request.shape, axis);
    if (axis == depthwise::source_access(request).along && unit * vector <= most[axis])
      unit *= vector;
    const int each = round_up(ceil_div(taps, ceil_div(taps, most[axis])), unit);
    section[axis] = each < taps ? each : 0;
  }
  return section;
}

std::vector<Variant> variants(const Request& request) {
  // A row of a section is unrolled, and lies in registers.
  constexpr int kMostColumns = 128;
  // With more, the halo may crowd out the tile.
  constexpr int kFewTaps = 2048;
  // If no tile takes a window this small, its size isn't the reason.
  constexpr int kSmallWindow = 128;
  const Shape& shape = request.shape;
  std::vector<Variant> all;
  if (shape.axes[0].filter <= kMostColumns && shape.taps() <= kMostColumns * kMostColumns)
    add_variants(all, request, {});
  double window = 1;
  for (const device::Axis& a : shape.axes) window *= (a.filter - 1.0) * a.dilation + 1;
  if (all.empty() ? window <= kSmallWindow : shape.taps() <= kFewTaps) return all;
  // Large strides and dilations leave room only for the smaller ones.
  const int columns = shape.rank == 1 ? kMostColumns : 32;
  for (const Index& most : {Index{columns, 32, 2}, Index{8, 8, 1}, Index{4, 4, 1}}) {
    const Index section = section_for(request, most);
    const std::size_t before = all.size();
    if (section.dot(device::ones()) > 0) add_variants(all, request, section);
    if (all.size() > before) break;
  }
  return all;
}

}  // namespace

extern const Algorithm kDepthwise{.name = "depthwise",
                                  .takes_8_bit = true,
                                  .fuses = {.prologue = true, .statistics = true},
                                  .refusal = depthwise::refusal,
                                  .variants = variants};

}  // namespace kiln::conv
