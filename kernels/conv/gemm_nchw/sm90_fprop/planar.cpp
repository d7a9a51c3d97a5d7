#include <fmt/format.h>

#include <cmath>
#include <numeric>

#include "conv/cost/finalists.h"
#include "conv/cost/model.h"
#include "conv/gemm_nchw/patches.h"
#include "conv/gemm_nchw/sm90_fprop/filter.h"
#include "conv/launch/algorithm.h"
#include "conv/problem/layout.h"
#include "conv/problem/refusals.h"

namespace kiln::conv {
namespace {

using device::Shape;
using device::nchw::kStepBytes;
using device::planar::Config;
using device::planar::kLoaders;
using planar::FilterMatrix;

constexpr int kMaxColumns = 256;
constexpr int kMaxPhases = 64;

// One step of the tensor cores would be mostly padding if it took a single tap.
bool folds(const Shape& shape) {
  return shape.source_channels() < kFewChannels && count_phases(shape) == 1;
}

std::string refusal(const Request& request) {
  if (!request.is_fprop()) return "serves the forward pass and the data gradient";
  if (std::string why = sm90_refusal(request); !why.empty()) return why;
  if (request.out.view.type == DataType::kI32) return "stores no i32";
  if (count_phases(request.shape) > kMaxPhases)
    return fmt::format("the strides make over {} phases", kMaxPhases);
  if (std::string why = nchw::refusal(request); !why.empty()) return why;
  const bool packed = nchw::is_packed(request.shape);
  return packed && !folds(request.shape) ? "a strided data gradient needs dy channels-first" : "";
}

i64 count_items(const Shape& shape, const Config& config) {
  return count_tiles(shape, config.tile) * ceil_div(shape.dest_channels(), config.columns);
}

// For one tile, in all its phases.
struct Reduction {
  i64 patches;
  i64 stages;
};
Reduction reduction_of(const Shape& shape, const Config& config, const FilterMatrix& filter) {
  const int chunks = ceil_div(filter.slots(), config.chunk());
  const int outer = outer_taps(shape, config.tile);
  if (config.folded) return {outer, i64{outer} * chunks};
  const auto phases_on = [&](int axis) {
    return shape.transposed() ? std::min(shape.axes[axis].stride, shape.axes[axis].filter) : 1;
  };
  return {i64{outer} * chunks * phases_on(0) * (config.tile.tall ? phases_on(1) : 1),
          shape.taps() * chunks};
}

// The most neighbouring pixels, up to `most`, that one access to the output and to z can cover.
int pixel_vector(const Request& request, i64 strip, int most = 4) {
  const Shape& shape = request.shape;
  const auto vector_of = [&](device::Strides strides) {
    if (shape.dest_channels() == 1) strides.channel = 0;
    return strides.spatial[0] == 1 ? row_vector(request, strides, shape.dest_size(0), strip, most)
                                   : 1;
  };
  return std::min(vector_of(shape.dest_strides()), vector_of(shape.extents.z_strides));
}

bool can_join_phases(const Request& request) {
  return device::walk_of(request.shape, 0).phases == 2 && output_vector(request) == 1 &&
         pixel_vector(request, 0) > 1;
}

// Staged results include those of pixels that don't exist, which amax must not see.
bool can_stage(const Request& request) {
  return output_vector(request) == 1 && request.shape.dest_strides().spatial[0] == 1 &&
         request.out.view.type == request.type && !request.epilogue.amax;
}

// Alone, each phase would store single elements with gaps between them.
bool can_interleave(const Request& request) {
  return device::walk_of(request.shape, 0).phases > 1 && can_stage(request);
}

// Runs of pixels are stored as they lie in registers, but a warp then reads the patch with gaps.
// Where those would cost bank conflicts, the accumulators are transposed in shared memory instead.
void choose_stores(Config& config, const Request& request) {
  const device::Walk across = device::walk_of(request.shape, 0);
  config.channel_vector = std::min(output_vector(request), kVectorBytes / 2);
  while (config.channel_vector > 2 && config.columns % (4 * config.channel_vector) != 0)
    config.channel_vector /= 2;
  config.run = 1;
  config.reads_runs = false;
  config.staged_columns = config.interleaved_phases > 1 ? config.columns : 0;
  // Four lanes or more share each channel's pixels.
  const int most_staged = std::min(kVectorBytes / config.element_bytes,
                                   config.interleaved_phases > 1 ? 8 : 4 * config.blocks);
  config.staged_vector = pixel_vector(request, config.tile.width * across.phases, most_staged);
  if (config.channel_vector > 1 || across.phases != config.phases_together) return;

  const int vector = pixel_vector(request, config.tile.width * across.phases) / across.phases;
  const nchw::Patch& patch = config.patch;
  if (vector > 1 && across.stride == 1 && !config.folded) {
    const int aligned = across.reach > 0 || patch.ragged ? 1 : std::gcd(patch.vector, patch.lead);
    config.reads_runs = aligned > 1;
    config.run = config.reads_runs ? std::min({vector, aligned, 2 * config.blocks})
                                   : 4 / config.element_bytes;
  }
  const bool pays = vector == 4 || (vector == 2 && config.element_bytes == 2);
  if (config.run == 1 && across.phases == 1 && pays && can_stage(request))
    config.staged_columns = 32 / config.blocks;
}

// Shares out the memory: a filter that fits stays, and otherwise each ring gets what it needs to
// hide a load's latency before either gets more.
bool fit_rings(Config& config, const Request& request, const Reduction& steps) {
  const auto fits = [&] {
    return config.shared_bytes() <= static_cast<i64>(request.device.shared_per_block);
  };
  const auto grow = [&](int& count, int most) {
    while (count < most) {
      ++count;
      if (!fits()) return void(--count);
    }
  };
  config.patches = 2;
  config.keeps_filter = request.shape.dest_channels() <= config.columns &&
                        steps.stages <= device::planar::kMostStages;
  if (config.keeps_filter) {
    config.stages = static_cast<int>(steps.stages);
    config.patches = steps.stages > steps.patches ? 2 : 4;
    config.keeps_filter = fits();
  }
  if (!config.keeps_filter) {
    config.patches = 2;
    config.stages = 3;
    if (!fits()) return false;
    const auto each = static_cast<int>(ceil_div(steps.stages, steps.patches));
    for (int patches = 2; patches <= device::planar::kMostPatches; ++patches) {
      grow(config.patches, patches);
      grow(config.stages, std::min(std::max(patches * each, 3), 4 * patches));
    }
  }
  grow(config.patches, device::planar::kMostPatches);
  return true;
}

// Completes a config that has its arrangement, tile, columns, chunk and kind of patch.
bool fit(Config& config, const Request& request) {
  constexpr i64 kMostPatchBytes = 112 << 10;
  const Shape& shape = request.shape;
  if (!nchw::is_countable(shape, config.tile)) return false;
  if (config.phases_together > 1 && !can_join_phases(request)) return false;
  if (config.interleaved_phases > 1 && !can_interleave(request)) return false;
  config.folded = folds(shape);
  if (config.patch.ragged && (config.folded || !nchw::suits_ragged(request, config.tile)))
    return false;
  config.patch =
      nchw::make_patch(request, config.tile,
                       {.channels = config.folded ? shape.source_channels() : config.chunk(),
                        .threads = kLoaders,
                        .skew = 8 * config.element_bytes,
                        .ragged = config.patch.ragged});
  choose_stores(config, request);
  const nchw::Patch& patch = config.patch;
  if (i64{patch.rows} * patch.pitch * patch.planes * config.element_bytes > kMostPatchBytes)
    return false;
  const FilterMatrix filter(request, config);
  if (config.folded && filter.slots() > kMostPatchBytes / 4) return false;
  config.table_bytes = config.folded ? 4 * round_up(filter.slots(), config.chunk()) : 0;
  return filter.workspace() <= request.workspace_limit && count_items(shape, config) < 1 << 30 &&
         fit_rings(config, request, reduction_of(shape, config, filter));
}

// From the H100's rates for each SM and clock, adjusted to timings.
Cost estimate(const Request& request, const Config& config) {
  const double l2_rate = rates_of(request.device).l2_bytes_per_clock;
  const Shape& shape = request.shape;
  const FilterMatrix filter(request, config);
  const Reduction steps = reduction_of(shape, config, filter);
  const auto stages = static_cast<double>(steps.stages),
             patches = static_cast<double>(steps.patches);
  const nchw::CopyCost patch = nchw::cost_of(request, config.patch, kLoaders);
  const auto items = static_cast<double>(count_items(shape, config));
  const double rounds = std::ceil(items / request.device.sm_count);
  const double busy = std::min(1.0, items / request.device.sm_count);

  const double mmas = stages * config.consumers * config.blocks * config.chunk_bytes / kStepBytes;
  const int conflicts = std::min(device::walk_of(shape, 0).stride * config.element_bytes / 4, 4);
  const double gathers =
      84.0 / (config.reads_runs ? 4 : config.element_bytes) * std::max(conflicts, 1);
  const double filter_bytes =
      stages * config.columns * config.chunk_bytes / (config.keeps_filter ? rounds : 1);
  // Each group of MMAs leaves its consumer idle for a moment, which the others can fill.
  const double alone = mmas / config.consumers * config.columns / 2 + stages * 100;
  const double loop = overlapped<3>(
      {mmas * config.columns / 2, alone,
       mmas * (gathers + config.columns / 4.0) + patches * patch.wavefronts + filter_bytes / 128,
       (patches * patch.bytes + filter_bytes) * busy / l2_rate, patches * patch.latency});
  const bool in_vectors =
      config.staged_columns > 0 || config.channel_vector * config.run * config.phases_together > 1;
  // Phases share their sectors, but are stored far apart in time.
  const int phases = device::walk_of(shape, 0).phases;
  const double scalar_rate = phases > 1 ? 3.2 / phases : 8;
  const double rate = config.interleaved_phases > 1 ? (config.staged_vector > 1 ? 7 : 5)
                      : in_vectors                  ? 12
                                                    : scalar_rate;
  const double accumulators =
      static_cast<double>(count_phases(shape)) * config.rows() * config.columns;
  const double end = 300 + accumulators / rate;
  // Few taps hide neither the start of each phase nor the work on a ragged patch. Each phase along
  // H or D also starts on patches of its own.
  const double starts = count_phases(shape) > phases ? 1.3 : phases > 1 ? 1.1 : 1;
  const double exposed = starts * (config.patch.ragged && shape.taps() == 1 ? 1.3 : 1);
  return filter.cost() +
         Cost(request.device,
              {KernelKind::kNchwFprop, rounds * (loop + end) * exposed, request.bytes_moved()});
}

std::optional<Steps> build(Config config, const Request& original) {
  using device::planar::Params;
  Request request = nchw::flattened(original);
  if (!fit(config, request)) return std::nullopt;
  Steps steps;
  const FilterMatrix filter(request, config);
  const TensorMapRecipe map = filter.map(config.chunk_bytes, config.columns);
  request.w = filter.prepare(steps);

  const KernelTemplate kernel{"planar",
                              "conv/gemm_nchw/sm90_fprop/kernel.cuh",
                              initialiser(config),
                              {},
                              define_register_wgmma(config.columns)};
  const Geometry geometry{
      .grid = {std::min<i64>(count_items(request.shape, config), request.device.sm_count)},
      .block = {config.threads()},
      .shared = config.shared_bytes()};
  steps.push_back(make_step(kernel, request, geometry, Params{{.extents = request.shape.extents}}));
  steps.back().bind(*request.w, offsetof(Params, filter_map), map);
  return steps;
}

// Equal cuts of the channels, from the widest that the registers hold down.
std::vector<int> columns_for(const Request& request, const Config& config) {
  // ptxas wants one instruction's accumulators to fit the registers that the kernel starts with.
  const int at_start = std::min(255, 512 / (config.consumers + 1) / 8 * 8);
  const int spare = 24 * config.blocks + (request.runtime_shapes ? 56 : 32);
  const int most = std::min(
      {kMaxColumns,
       2 * (config.consumer_registers() - spare) / (config.blocks * config.phases_together),
       2 * (at_start - 40)});
  const int channels = request.shape.dest_channels();
  const int grain = channels < 32 ? 8 : request.shape.dest_strides().channel == 1 ? 32 : 16;
  // A folded layer's time goes into its gathers, which each further cut repeats.
  const int least = std::min(folds(request.shape) ? 64 : 32, most / grain * grain);
  std::vector<int> all;
  for (int limit = most / grain * grain; limit >= least; limit -= 32) {
    const int columns = round_up(ceil_div(channels, ceil_div(channels, limit)), grain);
    if (all.empty() || all.back() != columns) all.push_back(columns);
  }
  return all;
}

std::vector<Config> arrangements(const Request& request) {
  std::vector<Config> all;
  for (const auto& [consumers, blocks] : {std::pair{1, 1}, {2, 1}, {3, 1}, {2, 2}, {3, 2}}) {
    Config config{.element_bytes = request.element_bytes(),
                  .consumers = consumers,
                  .blocks = blocks,
                  .phases_together = can_join_phases(request) ? 2 : 1};
    all.push_back(config);
    if (!can_interleave(request)) continue;
    config.phases_together = 1;
    config.interleaved_phases = device::walk_of(request.shape, 0).phases;
    all.push_back(config);
  }
  return all;
}

std::vector<Variant> variants(const Request& original) {
  const Request request = nchw::flattened(original);
  Finalists<Config> finalists;
  for (Config config : arrangements(request)) {
    const std::vector<nchw::Tile> tiles = nchw::best_tiles(request, config.rows(), config.rows());
    for (const int columns : columns_for(request, config)) {
      config.columns = columns;
      for (const nchw::Tile& tile : tiles) {
        config.tile = tile;
        for (const int chunk_bytes : {128, 64, 32}) {
          config.chunk_bytes = chunk_bytes;
          for (const bool ragged : {false, true}) {
            config.patch.ragged = ragged;
            if (fit(config, request)) finalists.offer(estimate(request, config), config);
          }
        }
      }
    }
    finalists.end_arrangement();
  }

  std::vector<Variant> all;
  for (const auto& [cost, config] : finalists.take()) {
    all.push_back({fmt::format("{}x{}x{}/wg{}/{}{}{}", config.rows(), config.columns,
                               config.chunk(), config.consumers, nchw::name_of(config.tile),
                               config.patch.ragged ? "/ragged" : "",
                               config.interleaved_phases > 1 ? "/interleaved" : ""),
                   cost, FilterMatrix(request, config).workspace(),
                   std::bind_front(build, config)});
  }
  return all;
}

}  // namespace

extern const Algorithm kPlanar{.name = "planar",
                               .uses_tensor_cores = true,
                               .quantizes = true,
                               .refusal = refusal,
                               .variants = variants};

}  // namespace kiln::conv
