#include "conv/depthwise/stencil/design.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "conv/cost/instructions.h"

namespace kiln::conv::depthwise {
namespace {

using device::Shape;
using device::unravel;
using device::depthwise::Reach;

// Device memory has to read a sector that is written in parts, and turn round for it.
constexpr double kPiecesForASharedSector = 90;

// Of a run along one axis: the pairs of an output and a tap that meet, and the sources in them.
struct Meetings {
  int pairs = 0;
  int sources = 0;
};

Meetings count_meetings(const Request& request, const Config& config, int axis) {
  Meetings meetings;
  config.for_each_meeting(request.shape, axis, config.run[axis], !request.runtime_shapes,
                          [&](const device::depthwise::Meeting& meeting) {
                            ++meetings.pairs;
                            meetings.sources += meeting.is_first ? 1 : 0;
                          });
  return meetings;
}

class Designer {
 public:
  Designer(const Request& request, const Sketch& sketch, const RunCost& cost)
      : request_(request),
        shape_(request.shape),
        sketch_(sketch),
        cost_(cost),
        config_(start_config(request, sketch.section, sketch.run, sketch.by_row)) {
    config_.tiling.size = sketch.tile;
    config_.tiling.stages = sketch.stages;
    runs_ = config_.runs(shape_);
  }

  std::optional<Design> finish() {
    if (!assign_threads() || !make_boxes()) return std::nullopt;
    // A second stage is of use only to copies that nothing waits for.
    if (sketch_.stages > 1 && !config_.source.is_async(config_.element_bytes)) return std::nullopt;
    // Sections need the accumulators to stay, and statistics are of results in registers.
    if (sections_in_turn() > 1 && (rounds_ > 1 || sketch_.persistent)) return std::nullopt;
    if (request_.statistics && config_.dest.size.product() != 0) return std::nullopt;
    const Work tile = tile_work();
    const int table = request_.statistics ? config_.moments_table(shape_).bytes() : 0;
    Schedule schedule{config_.tiling, config_.shared_bytes(shape_) + table, sketch_.persistent,
                      loads_async(request_, config_.source, config_.dest)};
    if (!schedule.fit(request_, count_registers())) return std::nullopt;
    config_.tiling = schedule.tiling;
    return Design{config_, schedule, schedule.estimate(request_, tile, once_work())};
  }

 private:
  [[nodiscard]] int threads() const { return config_.tiling.threads; }
  [[nodiscard]] int parts() const {
    return static_cast<int>(config_.tiling.taps(shape_).product() / config_.unrolled_taps(shape_));
  }
  [[nodiscard]] i64 sections_in_turn() const {
    return request_.is_fprop() ? config_.tiling.sections(shape_).product() : 1;
  }

  bool assign_threads() {
    constexpr int kMostRounds = 16, kMostThreads = 512;
    i64 busy = 0;
    if (request_.is_fprop()) {
      rounds_ = ceil_div<i64>(runs_.product(), sketch_.most_threads);
      busy = ceil_div(runs_.product(), rounds_);
    } else {
      const i64 accumulators = i64{runs_[kChannel]} * parts(),
                runs = runs_.product() / runs_[kChannel];
      rounds_ = ceil_div(runs, std::max<i64>(sketch_.most_threads / accumulators, 1));
      config_.slots = static_cast<int>(ceil_div(runs, rounds_));
      busy = accumulators * config_.slots;
    }
    config_.tiling.threads = static_cast<int>(round_up<i64>(busy, 32));
    return rounds_ <= kMostRounds && busy <= kMostThreads;
  }

  bool make_boxes() {
    Config& c = config_;
    const int columns = c.run[0], channels = c.run[kChannel];
    c.source = source_box(request_, c.tiling, source_access(request_));
    c.source.size[0] = round_up(c.source.size[0], source_vector());
    c.dest = tiled_box(request_, c.tiling, tiled_access(request_));
    if (request_.is_fprop()) {
      c.filter.size = c.tiling.taps(shape_).with(kChannel, c.tiling.size[kChannel] * shape_.k);
      // Threads store their own results if a warp's then lie side by side.
      if (c.dest.along == c.innermost &&
          (c.innermost == kChannel || c.dest.vector % columns == 0)) {
        c.store_vector = c.innermost == kChannel ? std::min(channels, c.dest.vector) : columns;
        c.dest = {};
      }
    }
    for (Box* box : {&c.source, &c.dest, &c.filter}) {
      if (box->size.product() == 0) continue;
      if (!is_movable(*box, threads())) return false;
      lay_out(*box, c.innermost);
    }
    // The filter comes in a tap at a time, so an odd pitch spreads that over the banks.
    const int lanes = c.filter.size[kChannel] / channels;
    lay_out(c.filter, kChannel, {lanes % 2 == 0 ? channels : 0});
    return true;
  }

  [[nodiscard]] int source_vector() const {
    return config_.read_vector(config_.tiling.reach(shape_, 0).advance(config_.run[0]));
  }

  // The first run of a thread of the first warp.
  [[nodiscard]] Index first_run(int thread) const {
    if (request_.is_fprop() || config_.innermost == kChannel)
      return unravel(thread % runs_.product(), runs_, config_.innermost) * config_.run;
    const Index run = unravel(thread % config_.slots, runs_.with(kChannel, 1), 0);
    return run.with(kChannel, thread / config_.slots % runs_[kChannel]) * config_.run;
  }

  [[nodiscard]] Index first_source(int thread) const {
    Index at = first_run(thread);
    for (int axis = 0; axis < device::kAxes; ++axis)
      at[axis] = config_.tiling.reach(shape_, axis).advance(at[axis]);
    return at.with(kChannel, at[kChannel] * shape_.source_channels() / shape_.dest_channels());
  }

  // The wavefronts of each access to a box, which gets padding here if the sketch asks for it.
  int spread(Box& box, int element_bytes, int vector,
             const std::function<Index(int)>& place) const {
    const int bytes = vector * element_bytes;
    if (sketch_.banks == Banks::kIgnored) return ceil_div(bytes, 4);
    int least = count_wavefronts(box, element_bytes, bytes, place);
    if (sketch_.banks == Banks::kCounted) return least;
    const int unit = std::max(vector, box.pitch[box.along] == 1 ? box.vector : 1);
    Index best;
    for (const int dim : {config_.innermost == 0 ? 1 : 0, config_.innermost == 0 ? kChannel : 1}) {
      for (int padding = unit; padding * element_bytes < 128; padding += unit) {
        lay_out(box, config_.innermost, best.with(dim, padding));
        const int wavefronts = count_wavefronts(box, element_bytes, bytes, place);
        if (wavefronts < least) best[dim] = padding;
        least = std::min(least, wavefronts);
      }
    }
    lay_out(box, config_.innermost, best);
    return least;
  }

  Work tile_work() {
    Config& c = config_;
    const int bytes = c.element_bytes, channels = c.run[kChannel];
    const i64 pitch = tiled_pitch(request_);
    const auto outputs = static_cast<double>(c.run.product());
    const double runs = 1.0 * rounds_ * threads() / 32;
    const double passes = request_.is_fprop()
                              ? static_cast<double>(shape_.taps()) / c.unrolled_taps(shape_) *
                                    shape_.source_channels() / c.tiling.reach(shape_, 2).down
                              : 1;
    const int source_read = spread(c.source, bytes, source_vector() * channels,
                                   [&](int thread) { return first_source(thread); });
    const auto own = [&](int thread) { return first_run(thread); };
    // Unrolled code that outgrows the nearest instruction cache is fetched more slowly.
    const double fetch = 1 + std::max(cost_.instructions - 1700, 0) * 2e-4;
    Work work = source_work(request_, c.source, threads()) +
                Work{runs * (45 + passes * cost_.instructions * fetch) + threads(),
                     runs * passes * cost_.reads * source_read};
    if (!request_.is_fprop()) {
      const int vector = c.read_vector(c.run[0]) * channels;
      work.wavefronts += runs * outputs / vector * spread(c.dest, bytes, vector, own);
      work.instructions += runs * edge_instructions();
      return work + load_work(c.dest, threads(), bytes, pitch);
    }
    work.wavefronts += runs * passes * c.unrolled_taps(shape_) * channels;
    work.instructions +=
        runs * outputs * activation_instructions(request_.epilogue.activation, request_);
    if (sections_in_turn() > 1) {
      const Work turn = source_work(request_, c.source, threads()) +
                        load_work(c.filter, threads(), bytes) + Work{.round_trips = 1};
      work = work + turn * static_cast<double>(sections_in_turn() - 1);
    }
    work.pieces += shared_sectors() * kPiecesForASharedSector;
    if (c.dest.size.product() != 0) {
      const int vector = c.innermost == 0 ? std::gcd(c.run[0], 4) : channels;
      return work + store_work(c.dest, threads(), bytes, pitch) +
             Work{runs * outputs * (1 + 1.0 / vector),
                  runs * outputs / vector * spread(c.dest, 4, vector, own)};
    }
    const Box tile{.size = runs_ * c.run, .along = c.innermost, .vector = c.store_vector};
    work.instructions += runs * outputs * (1.5 + 0.5 / c.store_vector);
    return work + touch_work(tile, bytes, pitch, runs * outputs / c.store_vector) +
           moments_work(request_, c.moments_table(shape_), tile.size.product());
  }

  // Of a tile's channels-first results, the sectors that the next tile along the row completes.
  // Those count only in an output that the L2 can't keep.
  [[nodiscard]] double shared_sectors() const {
    const Index tile = runs_ * config_.run;
    const auto bytes = static_cast<i64>(size_of(request_.out.view.type));
    const i64 width = shape_.dest_size(0);
    if (tiled_access(request_).along != 0 ||
        request_.out.view.shape.product() * bytes < kKeptInL2Bytes)
      return 0;
    const i64 alignment = std::gcd(std::gcd<i64>(tile[0], width) * bytes, device::kSectorBytes);
    const auto rows = static_cast<double>(tile.with(0, 1).product());
    const auto across = static_cast<double>(ceil_div<i64>(width, tile[0]));
    return rows * (1 - 1 / across) * (1 - static_cast<double>(alignment) / device::kSectorBytes);
  }

  // For each run. A filter gradient takes the outputs of one that sticks out singly, while the
  // rest of its warp waits, and at the next barrier its CTA.
  [[nodiscard]] double edge_instructions() const {
    double whole = 1;
    for (int axis = 0; axis < 2; ++axis) {
      const i64 size = ceil_div<i64>(shape_.dest_size(axis), config_.tiling.spacing[axis]);
      if (shape_.dest_size(axis) % (config_.run[axis] * config_.tiling.spacing[axis]) != 0)
        whole *= 1 - 1 / static_cast<double>(ceil_div<i64>(size, config_.tiling.size[axis]));
    }
    const double each = 12 + config_.unrolled_taps(shape_) * (1.0 + 2 * config_.run[kChannel]);
    return (1 - whole) * config_.run[0] * config_.run[1] * each / 2 /
           std::sqrt(static_cast<double>(rounds_));
  }

  [[nodiscard]] Work once_work() const {
    if (request_.is_fprop()) {
      return Work{.instructions = 1.0 * threads()} +
             load_work(config_.filter, threads(), config_.element_bytes);
    }
    const double accumulators =
        1.0 * config_.unrolled_taps(shape_) * config_.run[kChannel] * threads() / 32;
    const double stores = std::ceil(accumulators / config_.slots);
    return {accumulators + stores * (40 + 2 * config_.slots), accumulators + stores * config_.slots,
            0, stores * 128};
  }

  [[nodiscard]] int count_registers() const {
    // Loads that pass through registers meet the accumulators there, if those are kept.
    int loading = std::max(40, 24 + prologue_registers(request_, config_.source));
    for (const Box* box : {&config_.source, &config_.dest, &config_.filter}) {
      if (box->size.product() == 0 || box->is_async(config_.element_bytes)) continue;
      const i64 words = box->steps(threads()).product() * ceil_div(box->vector, 2);
      loading = std::max(loading, 40 + std::min<int>(words, device::kBatchRegisters));
    }
    if (!request_.is_fprop()) loading += config_.unrolled_taps(shape_) * config_.run[kChannel];
    // With run-time strides, each step of a large box has an address of its own.
    if (request_.runtime_shapes && config_.tiling.sections(shape_).product() > 1)
      loading += 2 * static_cast<int>(config_.source.steps(threads()).product());
    if (sections_in_turn() > 1) loading += static_cast<int>(config_.run.product());
    const bool has_totals = sections_in_turn() > 1 && request_.type == DataType::kI8;
    return std::max(cost_.registers, loading) +
           (has_totals ? static_cast<int>(config_.run.product()) : 0) +
           (request_.runtime_shapes ? 32 : 0);
  }

  const Request& request_;
  const Shape& shape_;
  const Sketch& sketch_;
  const RunCost& cost_;
  Config config_;
  Index runs_;
  i64 rounds_ = 1;  // runs of each thread in a tile
};

}  // namespace

Config start_config(const Request& request, const Index& section, const Index& run, bool by_row) {
  Config config{.tiling = {.section = section},
                .run = run,
                .innermost = source_access(request).along,
                .by_row = by_row,
                .element_bytes = request.element_bytes()};
  for (int axis = 0; axis < device::kAxes; ++axis) {
    const device::Axis& a = request.shape.axes[axis];
    if (a.stride == 1 && axis != config.innermost) config.tiling.spacing[axis] = a.dilation;
  }
  return config;
}

RunCost run_cost(const Request& request, const Config& config) {
  const Shape& shape = request.shape;
  const int columns = config.run[0], rows = config.run[1], channels = config.run[kChannel];
  const Reach across = config.tiling.reach(shape, 0), down = config.tiling.reach(shape, 1);
  const Meetings wide = count_meetings(request, config, 0);
  const int looped = rows / down.down;
  const Meetings high =
      config.by_row ? Meetings{looped, looped} : count_meetings(request, config, 1);
  const int vector = config.read_vector(across.advance(columns));
  const int taps = config.unrolled_taps(shape), outputs = columns * rows * channels;
  const int widenings = request.is_8_bit() ? 2 : request.type != DataType::kF32 ? 1 : 0;

  RunCost cost{.fmas = wide.pairs * high.pairs * channels,
               .reads = high.sources * std::min(wide.sources, across.span(columns) / vector + 2)};
  cost.instructions =
      8 + cost.fmas + cost.reads + widenings * wide.sources * high.sources * channels;
  // The factors that aren't accumulators are live from the first source row that they meet to the
  // last.
  const int window = std::min(across.span(columns), columns * across.taps) * channels;
  if (request.is_fprop()) {
    cost.instructions += taps;
    const int live = std::min(config.unrolled_rows(shape), (rows - 1) * down.up + down.down);
    cost.registers = outputs + live * across.taps * channels;
  } else {
    cost.instructions += widenings * outputs + rows * columns / config.read_vector(columns);
    cost.registers = taps * channels + outputs;
  }
  cost.registers += 32 + std::min(window / 2, 16);
  return cost;
}

std::optional<Design> design(const Request& request, const Sketch& sketch, const RunCost& cost) {
  return Designer(request, sketch, cost).finish();
}

}  // namespace kiln::conv::depthwise
