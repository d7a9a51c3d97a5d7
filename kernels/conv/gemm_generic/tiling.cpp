#include "conv/gemm_generic/tiling.h"

#include <fmt/format.h>

#include <algorithm>

#include <cmath>

#include "conv/cost/model.h"
#include "conv/gemm_generic/config.h"
#include "conv/launch/occupancy.h"
#include "conv/launch/split_k.h"
#include "conv/problem/layout.h"
#include "conv/problem/refusals.h"

namespace kiln::conv::tiled {
namespace {

using device::kAxes;
using device::Shape;
using device::Strides;
using device::tiled::Access;
using device::tiled::Config;

constexpr int kMaxStages = 4;
// A thread that took more sums at a time would meet others in the banks.
constexpr int kMostStored = 8;
// A thread's loads are unrolled, and those of one or two bytes pass through registers.
constexpr int kMaxLoadsPerThread = 32;

// Whether a window is one pixel, the one under its output.
bool is_pointwise(const Shape& shape, int axis) {
  const device::Axis& a = shape.axes[axis];
  return a.filter == 1 && a.stride == 1 && a.pad == 0 &&
         shape.extents.x[axis] == shape.extents.y[axis];
}

// The widest vector of consecutive pixels: a divisor of the run that lies together in memory.
int pixel_vector(const Request& request, const Strides& strides, const i64 (&sizes)[kAxes],
                 bool windowed) {
  if (!request.aligned || request.runtime_shapes) return 1;
  i64 run = 1;
  int axis = 0;
  while (axis < kAxes && strides.spatial[axis] == run &&
         (!windowed || is_pointwise(request.shape, axis)))
    run *= sizes[axis++];
  i64 bits = run | strides.outer | strides.channel | kVectorBytes / request.element_bytes();
  for (; axis < kAxes; ++axis) bits |= strides.spatial[axis];
  return static_cast<int>(bits & -bits);
}

bool pixels_are_closer(const Request& request, const Strides& strides) {
  return !request.any_strides && strides.spatial[0] < strides.channel;
}

Access activation_access(const Request& request, bool of_x) {
  const Shape& shape = request.shape;
  const Strides& strides = of_x ? shape.extents.x_strides : shape.extents.y_strides;
  const bool pixels_are_depth = !request.is_fprop();
  if (!pixels_are_closer(request, strides)) {
    return {!pixels_are_depth,
            channel_vector(request, strides, of_x ? shape.c : shape.k, request.type)};
  }
  return {pixels_are_depth, pixel_vector(request, strides, of_x ? shape.extents.x : shape.extents.y,
                                         of_x || request.is_fprop())};
}

Access filter_access(const Request& request) {
  const Shape& shape = request.shape;
  const bool along_k = shape.w_strides.outer < shape.w_strides.channel;
  Strides strides = shape.w_strides;
  if (along_k) std::swap(strides.outer, strides.channel);
  return {along_k == shape.transposed(),
          channel_vector(request, strides, along_k ? shape.k : shape.c, request.type)};
}

// Terms are added before they are checked, so the padding and the filter's reach count too.
bool needs_wide_offsets(const Request& request) {
  const Shape& shape = request.shape;
  const auto reach = [&](const Strides& strides, i64 outer, i64 channels, const auto& size) {
    double sum = 1.0 * strides.outer * outer + 1.0 * strides.channel * channels;
    for (int axis = 0; axis < shape.rank; ++axis) {
      const device::Axis& a = shape.axes[axis];
      sum += 1.0 * strides.spatial[axis] * (size(axis) + a.pad + i64{a.filter} * a.dilation);
    }
    return sum;
  };
  const device::Extents& e = shape.extents;
  return std::max({reach(e.x_strides, e.batch, shape.c, [&](int axis) { return e.x[axis]; }),
                   reach(e.y_strides, e.batch, shape.k, [&](int axis) { return e.y[axis]; }),
                   reach(shape.w_strides, shape.k, shape.c, [](int) { return 0; })}) >= 0x1p31;
}

i64 count_tiles(const Shape& shape, int rows, int columns) {
  const auto sizes = gemm_sizes(shape);
  return ceil_div<i64>(sizes.rows, rows) * ceil_div<i64>(sizes.columns, columns) * shape.groups;
}

// Of all layers together.
i64 count_steps(const Request& request, int depth) {
  return ceil_div<i64>(gemm_sizes(request.shape).depth, depth);
}

int loads_per_thread(const Config& c) {
  return (c.rows / c.a.vector + c.columns / c.b.vector) * c.depth / c.threads();
}

// Threads keep their place along a line, and must cover whole lines.
bool divides_among_threads(const Config& c) {
  const auto divides = [&](const Access& access, int extent) {
    const int per_line = (access.along_depth ? c.depth : extent) / access.vector;
    const int vectors = extent * c.depth / access.vector;
    return c.threads() % per_line == 0 && (vectors % c.threads() == 0 || vectors < c.threads());
  };
  const int stored_per_line = (c.store_along_rows ? c.rows : c.columns) / c.store_vector;
  return divides(c.a, c.rows) && divides(c.b, c.columns) && c.threads() % stored_per_line == 0 &&
         loads_per_thread(c) <= kMaxLoadsPerThread;
}

std::optional<Config> configure(const Request& request, const Math& math, const Tile& tile,
                                int taken_bytes = 0) {
  const bool is_fprop = request.is_fprop();
  Config config{
      .rows = tile.rows,
      .columns = tile.columns,
      .depth = tile.depth_bytes / request.element_bytes(),
      .warp_rows = tile.warp_rows,
      .warp_columns = tile.warp_columns,
      .resident = tile.resident,
      .a = activation_access(request, is_fprop && !request.shape.transposed()),
      .b = is_fprop ? filter_access(request) : activation_access(request, true),
      .store_along_rows = is_fprop && pixels_are_closer(request, request.shape.dest_strides()),
      .wide = request.any_strides || needs_wide_offsets(request),
      .element_bytes = request.element_bytes()};
  config.store_vector = config.store_along_rows ? 1 : std::min(output_vector(request), kMostStored);
  config.flat_dest = has_flat_dest(request);
  for (Access* access : {&config.a, &config.b}) {
    access->swizzled = math.uses_ldmatrix && (access->along_depth || request.element_bytes() <= 2);
  }
  if (!divides_among_threads(config)) return std::nullopt;
  // Each load of an element holds an address, which leaves no room beside the largest accumulators.
  const bool crowded =
      tile.warp_rows * tile.warp_columns * size_of(request.element().accumulator) >= 48 * 64 * 4;
  if (crowded && std::min(config.a.vector, config.b.vector) * config.element_bytes < kVectorBytes)
    return std::nullopt;

  // Cards with less shared memory give up stages first, then residency.
  const DeviceInfo& device = request.device;
  const i64 useful = is_fprop ? count_steps(request, config.depth) + 1 : kMaxStages;
  for (int resident = tile.resident; resident > 0; --resident) {
    const std::size_t budget = shared_budget(device, resident);
    for (config.stages = static_cast<int>(std::min<i64>(kMaxStages, useful)); config.stages >= 2;
         --config.stages) {
      if (config.shared_bytes() + taken_bytes <= static_cast<int>(budget)) return config;
    }
  }
  return std::nullopt;
}

SplitK split_k_for(const Request& request, const Tile& tile, bool splits_k) {
  constexpr int kLeastSteps = 4;
  const i64 fill = i64{request.device.sm_count} * tile.resident /
                   count_tiles(request.shape, tile.rows, tile.columns);
  const i64 steps = count_steps(request, tile.depth_bytes / request.element_bytes());
  return {request, splits_k ? std::max<i64>(std::min(fill, steps / kLeastSteps), 1) : 0};
}

// Both convolutions have one tile shape, and the tensor between them lies past all else of theirs.
struct PairConfig {
  Config first;
  Config second;
  int shared_bytes;
};

std::optional<PairConfig> configure_pair(const Request& request, const Math& math,
                                         const Tile& tile) {
  const Request last = request.second_half();
  const int middle = tile.rows * round_up(last.shape.c * last.element_bytes(), tile.depth_bytes);
  const std::optional<Config> first = configure(request, math, tile, middle);
  std::optional<Config> second = configure(last, math, tile, middle);
  if (!first || !second) return std::nullopt;
  second->a = {
      .along_depth = true, .vector = kVectorBytes / last.element_bytes(), .swizzled = true};
  second->reads_middle = true;
  second->middle_offset = round_up(std::max(first->shared_bytes(), second->shared_bytes()), 128);
  return PairConfig{*first, *second, second->middle_offset + middle};
}

std::optional<Steps> build_pair(const Math& math, const Tile& tile, const Request& request) {
  const std::optional<PairConfig> pair = configure_pair(request, math, tile);
  if (!pair) return std::nullopt;
  return Steps{make_chain_step<device::Params>(
      {math.name, math.header, initialiser(pair->first), initialiser(pair->second)}, request,
      {.grid = {ceil_div<i64>(request.shape.y_pixels(), tile.rows)},
       .block = {pair->first.threads()},
       .shared = pair->shared_bytes},
      {.extents = request.shape.extents}, {.extents = request.second->shape.extents})};
}

// How many CTAs may share a tile. Clusters pay only while the GPU isn't full several times over.
std::vector<int> splits_for(const Request& request, const Config& config) {
  constexpr int kLeastSteps = 2;
  std::vector<int> all{1};
  if (request.runtime_shapes || request.real_type() != DataType::kF32 ||
      !sm90_refusal(request).empty())
    return all;
  const i64 phases = count_phases(request.shape);
  const i64 tiles = count_tiles(request.shape, config.rows, config.columns) * phases;
  const i64 most = std::min(i64{3} * request.device.sm_count * config.resident / tiles,
                            count_steps(request, config.depth) / phases / kLeastSteps);
  for (int split = 2; split <= std::min<i64>(most, 8); split *= 2) all.push_back(split);
  return all;
}

// Of a warp, for the loads of one step.
double load_clocks(const Request& request, const Config& config) {
  constexpr double kEach = 14, kWithPhases = 20, kWithTaps = 6, kFewLoads = 16;
  double each = kEach;
  // Phases divide by their numbers of taps, and a load along the pixels finds its own tap.
  if (count_phases(request.shape) > 1) each += kWithPhases;
  if (request.is_fprop() && !config.a.along_depth && request.shape.taps() > 1) each += kWithTaps;
  // Where many CTAs share the registers, the addresses of many loads don't stay in them.
  const double loads = loads_per_thread(config);
  return loads * each * (config.resident > 2 ? std::max(1.0, loads / kFewLoads) : 1);
}

// The L1's further clocks for one step, where a filter's channels lie its taps apart and a warp's
// load so touches several lines.
double scattered_filter_clocks(const Request& request, const Config& config) {
  const Strides& strides = request.shape.w_strides;
  const i64 apart = request.is_fprop() ? std::min(strides.outer, strides.channel) : 1;
  const i64 lines = std::clamp<i64>(apart * 32 * config.element_bytes / device::kLineBytes, 1, 32);
  return config.columns * config.depth / 32.0 * static_cast<double>(lines - 1);
}

double sm_clocks(const Request& request, const Math& math, const Config& config, int slices) {
  constexpr double kBytesPerClock = 36, kStepLatency = 700;
  constexpr double kExchangeLatency = 1600, kExchangedSums = 4, kWarpsToFillAScheduler = 1.5;
  const DeviceInfo& device = request.device;
  const auto layers = static_cast<double>(count_phases(request.shape) * slices * config.split);
  const double ctas =
      static_cast<double>(count_tiles(request.shape, config.rows, config.columns)) * layers;
  const double steps = std::ceil(static_cast<double>(count_steps(request, config.depth)) / layers);
  // A cluster lies within one GPC, so large ones leave SMs over.
  const double per_sm = std::ceil(ctas / (device.sm_count * (config.split > 2 ? 0.915 : 1)));
  const double resident = std::min(
      {per_sm, 1.0 * config.resident,
       std::floor(1.0 * device.shared_per_sm / (config.shared_bytes() + kReservedShared))});

  // Small warp tiles read shared memory more for each MMA.
  const double reuse =
      1.0 * config.warp_rows * config.warp_columns / (config.warp_rows + config.warp_columns);
  const double mmas =
      1.0 * config.rows * config.columns * config.depth / math.macs_per_clock * (1 + 6 / reuse);
  const double issue = load_clocks(request, config) * config.threads() / 128 +
                       scattered_filter_clocks(request, config);
  const double transfer =
      1.0 * (config.rows + config.columns) * config.depth * config.element_bytes / kBytesPerClock;
  // A warp that has a scheduler to itself leaves it idle while it waits.
  const double warps = resident * config.threads() / 128;
  const double idle = std::max(1.0, kWarpsToFillAScheduler / warps);
  const double step =
      std::max({(mmas + issue) * idle, transfer, kStepLatency / (config.stages - 1) / resident});
  const double sums = 1.0 * config.rows * config.columns;
  const double exchange =
      config.split > 1 ? kExchangeLatency / resident + sums / kExchangedSums : 0;
  const double stores = sums / config.store_vector / config.split;
  const double ends = (1500 + 0.6 * stores) / resident + 0.1 * stores;
  // A filter with no vectors is written in parts of sectors: all of it, if it is channels-first.
  const bool scatters = !request.is_fprop() && slices == 1 && config.store_vector == 1;
  const double partial = request.shape.w_strides.channel != 1 ? 1 : 8.0 / config.columns;
  const double scatter = scatters ? partial * sums / config.split : 0;
  // Phases differ in their taps, and the busiest SM has one of the longest.
  const Shape& shape = request.shape;
  const double longest = device::Phases(shape, device::Walks(shape), 0).taps() /
                         (static_cast<double>(shape.taps()) / count_phases(shape));
  const double tail = std::max(longest - 1, 0.0) * steps * step;
  return per_sm * (steps * step + exchange + ends + scatter) + tail;
}

// A short kernel gains less by an even spread than by leaving room for the next to start.
i64 shared_bytes(const DeviceInfo& device, const Config& config, i64 ctas, double clocks) {
  constexpr double kLeastClocks = 12'000;
  const bool may_pile_up = device.arch.major >= 9 && config.split == 1 &&
                           2 * ctas > device.sm_count &&
                           ctas <= i64{device.sm_count} * config.resident;
  if (!may_pile_up || clocks < kLeastClocks) return config.shared_bytes();
  return std::max<i64>(config.shared_bytes(), shared_to_spread(device, ctas));
}

std::optional<Steps> build(const Math& math, const Tile& tile, bool splits_k, int split,
                           const Request& original) {
  const SplitK slices = split_k_for(original, tile, splits_k);
  const Request request = slices.request();
  std::optional<Config> config = configure(request, math, tile);
  if (!config) return std::nullopt;
  config->split = split;
  const i64 ctas = count_tiles(request.shape, tile.rows, tile.columns) *
                   count_phases(request.shape) * slices.count() * split;
  const double clocks = sm_clocks(original, math, *config, slices.count());
  return slices.finish(make_step({math.name, math.header, initialiser(*config)}, request,
                                 {.grid = {ctas},
                                  .block = {config->threads()},
                                  .shared = shared_bytes(request.device, *config, ctas, clocks),
                                  .cluster = {split}},
                                 slices.params()));
}

Cost estimate(const Request& request, const Math& math, double clocks) {
  return {request.device, {math.kind, clocks, request.bytes_moved()}};
}

std::string name_of(const Config& c) {
  return fmt::format("{}x{}x{}/warp{}x{}{}", c.rows, c.columns, c.depth, c.warp_rows,
                     c.warp_columns, c.split > 1 ? fmt::format("/split{}", c.split) : "");
}

std::vector<Variant> pair_variants(const Request& request, const Math& math) {
  std::vector<Variant> all;
  for (const Tile& tile : math.tiles) {
    const std::optional<PairConfig> pair = configure_pair(request, math, tile);
    if (!pair) continue;
    // A CTA goes through all the columns itself, so few rows leave SMs idle.
    const auto ctas = static_cast<double>(ceil_div<i64>(request.shape.y_pixels(), tile.rows));
    const double idle = std::ceil(ctas / request.device.sm_count) * request.device.sm_count / ctas;
    const double clocks = sm_clocks(request, math, pair->first, 1) +
                          sm_clocks(request.second_half(), math, pair->second, 1);
    all.push_back({name_of(pair->first), estimate(request, math, clocks * std::min(idle, 4.0)), 0,
                   std::bind_front(build_pair, math, tile)});
  }
  return all;
}

}  // namespace

std::vector<Variant> variants(const Request& request, const Math& math) {
  if (request.second) return pair_variants(request, math);
  std::vector<Variant> all;
  for (const Tile& tile : math.tiles) {
    for (const bool splits_k : {false, true}) {
      if (splits_k && request.is_fprop()) continue;
      const SplitK slices = split_k_for(request, tile, splits_k);
      std::optional<Config> config = configure(slices.request(), math, tile);
      if (!config || splits_k != slices.uses_workspace()) continue;
      for (const int split : splits_k ? std::vector{1} : splits_for(request, *config)) {
        config->split = split;
        all.push_back({name_of(*config) + (splits_k ? "/split_k" : ""),
                       estimate(request, math, sm_clocks(request, math, *config, slices.count())) +
                           slices.cost(),
                       slices.workspace(), std::bind_front(build, math, tile, splits_k, split)});
      }
    }
  }
  return all;
}

}  // namespace kiln::conv::tiled
