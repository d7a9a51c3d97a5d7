#include <fmt/format.h>

#include <cmath>

#include "conv/cost/finalists.h"
#include "conv/cost/model.h"
#include "conv/gemm_nchw/patches.h"
#include "conv/gemm_nchw/wgrad/config.h"
#include "conv/launch/algorithm.h"
#include "conv/launch/occupancy.h"
#include "conv/launch/split_k.h"
#include "conv/problem/layout.h"
#include "conv/problem/refusals.h"

// `picked` is this family on wgmma, and `planar_wgrad` on mma.sync.
namespace kiln::conv {
namespace {

using device::Shape;
using device::nchw::kStepBytes;
using device::nchw_wgrad::Config;
using device::nchw_wgrad::kConsumers;

constexpr int kMostWarps = 12, kMostRowBlocks = 5;  // of mma.sync

bool is_dy_nhwc(const Request& request) {
  const Shape& shape = request.shape;
  return channel_vector(request, shape.extents.y_strides, shape.k, request.type) *
             request.element_bytes() ==
         kVectorBytes;
}

template <bool kWgmma>
std::string refusal(const Request& request) {
  const Shape& shape = request.shape;
  if (shape.pass != device::Pass::kBackwardFilter) return "serves the filter gradient";
  if (std::string why = (kWgmma ? sm90_refusal : sm80_refusal)(request); !why.empty()) return why;
  if (std::string why = nchw::refusal(request); !why.empty()) return why;
  const bool dy_is_nchw = shape.extents.y_strides.spatial[0] == 1;
  if (!kWgmma) {
    if (dy_is_nchw || is_dy_nhwc(request)) return {};
    return "needs dy channels-first, or channels-last in whole 16-byte vectors";
  }
  if (request.runtime_shapes) return "needs sizes that are compiled in";
  if (shape.c < kFewChannels || shape.k < kFewChannels)
    return fmt::format("needs {} channels or more", kFewChannels);
  return dy_is_nchw ? "" : "needs dy channels-first";
}

// Positions that lie together and aligned in dy. Whole rows of a plane run on into each other.
int dy_vector(const Request& request, const nchw::Tile& tile) {
  const device::Extents& extents = request.shape.extents;
  const int most = kVectorBytes / request.element_bytes();
  device::Strides strides = extents.y_strides;
  if (tile.width != extents.y[0] || strides.spatial[1] != extents.y[0])
    return row_vector(request, strides, extents.y[0], tile.width, most);
  strides.spatial[1] = 0;
  return row_vector(request, strides, extents.y[0] * extents.y[1], tile.positions(), most);
}

WgradWork work_of(const Shape& shape, const Config& config) {
  return {count_filter_tiles(shape, config), count_tiles(shape, config.tile)};
}

// Completes a config that has its warps, its tile and the channels of its patch.
bool fit(Config& config, const Request& request) {
  if (!nchw::is_countable(request.shape, config.tile)) return false;
  const i64 budget = shared_budget(request.device, config.resident);
  config.x = nchw::make_patch(request, config.tile, {config.x.channels(), config.loaders(), 16});
  if (i64{config.x.rows} * config.x.pitch * config.x.planes > budget) return false;
  config.dy_nhwc = !config.wgmma && is_dy_nhwc(request);
  config.dy_vector = config.dy_nhwc ? 1 : dy_vector(request, config.tile);
  config.stages = static_cast<int>(
      std::min<i64>(config.wgmma ? 6 : 4, (budget - config.first_stage()) / config.stage_bytes()));
  // A producer that holds dy takes registers from the consumers.
  if (config.wgmma && config.held_elements() > 0 && config.row_blocks * config.columns > 256)
    return false;
  return config.stages >= 2 && config.shared_bytes() <= budget &&
         count_filter_tiles(request.shape, config) < 1 << 30;
}

// What one stage asks of an SM.
struct StageWork {
  double fragments;  // of x, that all warps gather
  nchw::CopyCost x;
  nchw::CopyCost dy;
  double l2_clocks;
};

StageWork stage_work(const Request& request, const Config& config) {
  const int vector = config.dy_nhwc ? kVectorBytes / config.element_bytes : config.dy_vector;
  const int positions = config.wgmma ? config.depth() : config.tile.positions();
  StageWork work{.fragments = 1.0 * config.steps() * config.warps() * config.row_blocks,
                 .x = nchw::cost_of(request, config.x, config.loaders()),
                 .dy = nchw::cost_of(1.0 * positions * config.columns / vector,
                                     vector * config.element_bytes, config.loaders())};
  work.l2_clocks = (work.x.bytes + work.dy.bytes) / rates_of(request.device).l2_bytes_per_clock;
  return work;
}

// The MMAs, the gathers and the copies share the L1's data path. A strip's rows are scattered.
double wgmma_clocks(const Request& request, const Config& config, const StageWork& work) {
  constexpr double kPerCopy = 3.3 / 32, kPerByte = 1.0 / 64, kPerRow = 0.6;
  constexpr double kStageClocks = 50, kLatency = 750;
  const double x_rows = 1.0 * config.x.planes * config.x.rows;
  const double dy_rows = 1.0 * config.depth() * config.columns / config.tile.width;
  const bool in_strips = request.shape.rank > 1 && count_strips(request.shape, config.tile) > 1;
  const double copies = kPerCopy * (work.x.copies + work.dy.copies) +
                        kPerByte * (x_rows * config.x.pitch * config.element_bytes +
                                    (request.tf32 ? 2 : 1) * work.dy.bytes) +
                        (in_strips ? kPerRow * (x_rows + dy_rows) : 0);
  const double mmas = work.fragments / 4;
  // Pixels that lie a whole vector apart have bank conflicts.
  const bool conflicts = request.shape.axes[0].stride * i64{config.element_bytes} >= kVectorBytes;
  const double gathers =
      (config.x.planes % 8 == 0 ? 64.0 : 80.0) / config.element_bytes * (conflicts ? 2 : 1);
  const int held = config.held_elements();
  const double dy_rounds = held > 0 ? config.chunks() * ceil_div(config.columns / 2, held) : 0;
  // With two stages, one must have landed before the copies of the next can start.
  const double landing = config.stages == 2 ? copies + kLatency : kLatency;
  return kStageClocks +
         overlapped<2>({mmas * config.columns / 2, mmas * (config.columns / 4.0 + gathers) + copies,
                        work.l2_clocks, work.x.latency, dy_rounds * kLatency, landing});
}

// For one of the `together` CTAs on an SM, whose four schedulers each have their own tensor core.
double mma_sync_clocks(const Request& request, const Config& config, const StageWork& work,
                       double together) {
  constexpr double kClocksPerMma = 6.4, kFindingInstructions = 200, kLoadLatency = 1200;
  const double warps = config.warps(), steps = config.steps();
  const double column_blocks = config.own_columns() / 16.0;
  const double gathers = 16.0 * config.row_blocks / config.element_bytes;
  const double mmas = 2 * config.row_blocks * column_blocks;
  const double rounding = request.tf32 ? 4 * (config.row_blocks + column_blocks) : gathers / 2;
  const double scheduled = std::ceil(warps * together / 4) / together;
  const double stage = overlapped<2>(
      {scheduled * steps * mmas * kClocksPerMma,
       scheduled * (steps * (2 * gathers + rounding + mmas) + kFindingInstructions),
       warps * steps * (gathers + 4 * column_blocks + 2) + work.x.wavefronts + work.dy.wavefronts,
       work.l2_clocks, kLoadLatency / (config.stages - 1) / together});
  // Nothing hides the latencies of a warp that has its scheduler to itself, and little those of
  // warps that keep in step.
  const bool in_step = together < 2 && !config.staggered();
  const double lonely = warps * together < 8 ? stage / 3 : in_step ? stage / 6 : 0;
  const double loading = work.x.latency + work.dy.latency + 2 * kFindingInstructions;
  return stage + lonely + loading / (config.staggered() ? 1.3 : together);
}

Cost estimate(const Request& request, const Config& config, const SplitK& slices) {
  const auto [ctas, tiles] = work_of(request.shape, config);
  const auto on_sm =
      static_cast<double>(ceil_div<i64>(ctas * slices.count(), request.device.sm_count));
  const StageWork work = stage_work(request, config);
  const double stage = config.wgmma ? wgmma_clocks(request, config, work)
                                    : mma_sync_clocks(request, config, work,
                                                      std::min<double>(on_sm, config.resident));
  const double end =
      4.0 * config.rows() * config.columns / rates_of(request.device).l2_bytes_per_clock;
  const KernelKind kind = config.wgmma                     ? KernelKind::kNchwWgradGather
                          : nchw::is_packed(request.shape) ? KernelKind::kNchwWgradSm80FewChannels
                          : request.tf32                   ? KernelKind::kNchwWgradSm80Tf32
                                                           : KernelKind::kNchwWgradSm80;
  const auto stages = static_cast<double>(ceil_div<i64>(tiles, slices.count()));
  return slices.cost() +
         Cost(request.device, {kind, on_sm * (stages * stage + end), request.bytes_moved()});
}

std::optional<Steps> build(Config config, int waves, const Request& original) {
  const Request request = nchw::flattened(original);
  if (nchw::is_packed(request.shape) != (config.x.packed > 1)) return std::nullopt;
  if (!fit(config, request)) return std::nullopt;
  const WgradWork work = work_of(request.shape, config);
  const SplitK slices = work.slices(request, waves);
  KernelTemplate kernel{"planar_wgrad", "conv/gemm_nchw/wgrad/sm80_kernel.cuh",
                        initialiser(config)};
  if (config.wgmma) {
    kernel.name = "picked";
    kernel.header = "conv/gemm_nchw/wgrad/sm90_kernel.cuh";
    kernel.preamble = define_register_wgmma(config.columns);
  }
  const Geometry geometry{.grid = {work.shares, slices.count()},
                          .block = {config.threads()},
                          .shared = config.shared_bytes()};
  return slices.finish(make_step(kernel, slices.request(), geometry, slices.params()));
}

// The least multiple of `grain` that covers `count` in as few parts as `most` would.
int even_cut(int count, int most, int grain) {
  return round_up(ceil_div(count, ceil_div(count, most / grain * grain)), grain);
}

// Configs that differ little, of which only the best are worth timing.
using Arrangement = std::vector<Config>;

// The rows are fixed, so the channels are chosen to fill them. A fragment's rows read 8 channels
// without bank conflicts, but other counts may fit better.
std::vector<Arrangement> wgmma_arrangements(const Request& request, int taps) {
  const Shape& shape = request.shape;
  std::vector<Arrangement> all;
  // What fits a consumer's registers. ptxas also wants one MMA to fit those of the launch.
  for (const auto& [row_blocks, most_columns] : {std::pair{1, 176}, {2, 160}, {3, 96}}) {
    for (const int columns : {most_columns, 128, 96, 64}) {
      if (columns > most_columns) continue;
      Config config{.wgmma = true,
                    .element_bytes = request.element_bytes(),
                    .warp_rows = 4 * kConsumers,
                    .row_blocks = row_blocks,
                    .columns = even_cut(shape.k, columns, 16)};
      all.emplace_back();
      for (const int grain : {8, 1}) {
        if (config.rows() / taps < grain) continue;
        config.x.planes = std::min(shape.c, even_cut(shape.c, config.rows() / taps, grain));
        all.back().push_back(config);
      }
    }
  }
  return all;
}

// Every way to cover the channels' taps with warps whose accumulators fit their registers.
Arrangement warps_for(const Request& request, int channels, int taps) {
  const int k = request.shape.k, rows = channels * taps;
  Arrangement all;
  for (int row_blocks = 1; row_blocks <= kMostRowBlocks; ++row_blocks) {
    for (const auto& [column_blocks, warp_columns] :
         {std::pair{1, 1}, {2, 1}, {2, 2}, {4, 1}, {4, 2}, {4, 4}}) {
      Config config{.element_bytes = request.element_bytes(),
                    .warp_rows = ceil_div(rows, 16 * row_blocks),
                    .warp_columns = warp_columns,
                    .row_blocks = row_blocks,
                    .columns = 16 * column_blocks * warp_columns,
                    .x = {.planes = channels}};
      const bool too_wide = config.columns >= 2 * std::max(k, 16),
                 too_narrow = column_blocks == 1 && k > 16;
      if (config.warps() > kMostWarps || too_wide || too_narrow ||
          config.rows() - rows >= 16 * config.warp_rows)
        continue;
      const int registers = 8 * row_blocks * column_blocks + 6 * row_blocks + 4 * column_blocks +
                            (request.runtime_shapes ? 72 : 36);
      for (config.resident = 1; config.resident <= 4; ++config.resident) {
        if (registers <= std::min(255, 512 / ceil_div(config.warps() * config.resident, 4) / 8 * 8))
          all.push_back(config);
      }
    }
  }
  return all;
}

// The warps are chosen to cover the rows. A patch has all the channels of a packed source.
std::vector<Arrangement> mma_sync_arrangements(const Request& request, int taps) {
  if (nchw::is_packed(request.shape)) return {warps_for(request, request.shape.c, taps)};
  std::vector<Arrangement> all;
  int previous = 0;
  for (const int most : {256, 128, 64, 32, 16, 8, 4, 1}) {
    const int channels = std::min(request.shape.c, most);
    if (std::exchange(previous, channels) != channels && all.size() < 3 &&
        channels * taps <= 16 * kMostRowBlocks * kMostWarps)
      all.push_back(warps_for(request, channels, taps));
  }
  return all;
}

// Those of an even width may allow longer vectors.
std::vector<nchw::Tile> tiles_for(const Request& request, bool wgmma) {
  const int step = kStepBytes / request.element_bytes();
  std::vector<nchw::Tile> all;
  for (const int depth : wgmma ? std::array{4 * step, 8 * step, 12 * step, 16 * step}
                               : std::array{32, 64, 128, 256}) {
    for (const bool even_width : {false, true}) {
      for (const nchw::Tile& tile : nchw::best_tiles(request, depth, step, even_width)) {
        if (std::ranges::find(all, tile) == all.end()) all.push_back(tile);
      }
    }
  }
  return all;
}

std::string name_of(const Config& c, int waves) {
  const std::string warps = c.wgmma ? "" : fmt::format("/warps{}x{}", c.warp_rows, c.warp_columns);
  return fmt::format("{}x{}{}/c{}/{}/{}{}", c.rows(), c.columns, warps, c.x.channels(),
                     nchw::name_of(c.tile), c.wgmma ? "waves" : "resident", waves);
}

template <bool kWgmma>
std::vector<Variant> variants(const Request& original) {
  const Request request = nchw::flattened(original);
  Finalists<std::pair<Config, int>> finalists;
  for (const nchw::Tile& tile : tiles_for(request, kWgmma)) {
    const int taps = inner_taps(request.shape, tile);
    for (Arrangement& arrangement :
         (kWgmma ? wgmma_arrangements : mma_sync_arrangements)(request, taps)) {
      for (Config& config : arrangement) {
        config.tile = tile;
        if (!fit(config, request)) continue;
        const WgradWork work = work_of(request.shape, config);
        for (const int waves : kWgmma ? work.waves(request) : std::vector{config.resident}) {
          finalists.offer(estimate(request, config, work.slices(request, waves)), {config, waves});
        }
      }
      finalists.end_arrangement();
    }
  }

  std::vector<Variant> all;
  for (const auto& [cost, choice] : finalists.take()) {
    const auto& [config, waves] = choice;
    std::string name = name_of(config, waves);
    if (std::ranges::find(all, name, &Variant::config) != all.end()) continue;
    all.push_back({std::move(name), cost,
                   work_of(request.shape, config).slices(request, waves).workspace(),
                   std::bind_front(build, config, waves)});
  }
  return all;
}

}  // namespace

extern const Algorithm kPicked{.name = "picked",
                               .uses_tensor_cores = true,
                               .refusal = refusal<true>,
                               .variants = variants<true>};
extern const Algorithm kPlanarWgrad{.name = "planar_wgrad",
                                    .uses_tensor_cores = true,
                                    .refusal = refusal<false>,
                                    .variants = variants<false>};

}  // namespace kiln::conv
