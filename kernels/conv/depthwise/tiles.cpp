#include "conv/depthwise/tiles.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "conv/cost/model.h"
#include "conv/launch/occupancy.h"
#include "conv/launch/split_k.h"
#include "conv/problem/refusals.h"

namespace kiln::conv::depthwise {
namespace {

using device::Shape;

// The tiles of one block of groups, or in a filter gradient of each of its sections, are dealt to
// `slices` CTAs.
struct Grid {
  i64 blocks;
  i64 tiles;
  i64 slices;
};

// That have CTAs of their own.
i64 count_sections(const Request& request, const Tiling& tiling) {
  return request.is_fprop() ? 1 : tiling.sections(request.shape).product();
}

Grid grid_of(const Request& request, const Schedule& schedule) {
  const Index count = schedule.tiling.count(request.shape);
  Grid grid{.blocks = count[kChannel] * count_sections(request, schedule.tiling),
            .tiles = count.with(kChannel, 1).product()};
  grid.slices = grid.tiles;
  if (!schedule.persistent) return grid;
  // One wave of CTAs, unless the blocks divide so badly among the SMs that more waves are shorter.
  const i64 sms = request.device.sm_count;
  double least = HUGE_VAL;
  for (int waves = 1; waves <= 4; ++waves) {
    const i64 room = std::max<i64>(waves * sms * schedule.tiling.resident / grid.blocks, 1);
    const i64 each = ceil_div(grid.tiles, room), slices = ceil_div(grid.tiles, each);
    const double length =
        static_cast<double>(ceil_div(grid.blocks * slices, sms) * (each + 1)) * (1 + 0.04 * waves);
    if (length < least) grid.slices = slices;
    least = std::min(least, length);
  }
  return grid;
}

MomentSlots slots_of(const Request& request, const Schedule& schedule) {
  return box_slots(request, schedule.tiling.count(request.shape),
                   request.statistics ? grid_of(request, schedule).slices : 0);
}

// A short kernel gains less by an even spread than by leaving room for the next to start.
i64 even_shared_bytes(const Request& request, i64 ctas) {
  constexpr double kLeastBytes = 4e6;
  if (ctas <= request.device.sm_count || request.bytes_moved() < kLeastBytes) return 0;
  return shared_to_spread(request.device, ctas);
}

// With `warps` on the SM. Few of them leave gaps, and the fullest scheduler sets the pace.
double clocks_of(const Work& work, double warps) {
  const double most = std::ceil(warps / kSchedulers);
  const double slowdown = (most + 0.4) * kSchedulers / warps;
  return overlapped<2>(
      {work.instructions / kSchedulers * slowdown, work.tensor_clocks * slowdown, work.wavefronts});
}

}  // namespace

std::string refusal(const Request& request) {
  const Shape& shape = request.shape;
  if (shape.pass == device::Pass::kBackwardBias) return "doesn't serve the bias gradient";
  if (shape.c != 1) return fmt::format("needs one input channel in each group, not {}", shape.c);
  if (request.real_type() != DataType::kF32)
    return fmt::format("accumulates in f32, so doesn't take {}", to_string(request.type));
  // The sums of a longer filter's sections are added exactly, but the total leaves as an f32.
  if (std::string why = f32_sums_refusal(request);
      !why.empty() && request.out.view.type == DataType::kI32)
    return why;
  if (shape.extents.batch == 0) return "the batch is empty";
  constexpr i64 kMostStep = 1 << 10;
  for (int axis = 0; axis < device::kAxes; ++axis) {
    const device::Axis& a = shape.axes[axis];
    if (std::max(a.stride, a.dilation) > kMostStep)
      return fmt::format("takes strides and dilations up to {}", kMostStep);
    if (std::max(
            {shape.extents.x[axis], shape.extents.y[axis] * a.stride, i64{a.filter} * a.dilation}) +
            a.pad >
        1 << 29)
      return "takes padded sizes up to 2^29";
  }
  return shape.extents.batch > 1 << 30 ? "takes batches up to 2^30" : "";
}

std::vector<int> even_parts(i64 count, int most) {
  std::vector<int> parts;
  for (i64 limit = 1; limit <= most && limit < 2 * count; limit *= 2)
    parts.push_back(static_cast<int>(ceil_div(count, ceil_div(count, limit))));
  return parts;
}

std::vector<Index> cut_evenly(const Index& count, const Index& most) {
  std::vector<Index> parts{device::ones()};
  for (int dim = 0; dim < device::kDims; ++dim) {
    const std::size_t before = parts.size();
    for (const int size : even_parts(count[dim], most[dim])) {
      for (std::size_t i = 0; i < before && size > 1; ++i) {
        if (dim != kImage || (parts[i][0] == count[0] && parts[i][1] == count[1]))
          parts.push_back(parts[i].with(dim, size));
      }
    }
  }
  return parts;
}

bool Schedule::fit(const Request& request, int registers) {
  constexpr int kMostResident = 12;
  if (tiling.count(request.shape).product() >= (i64{1} << 31) / count_sections(request, tiling))
    return false;
  tiling.resident = std::min(
      kMostResident, count_resident(request.device, tiling.threads, registers, shared_bytes));
  return tiling.resident > 0 && slots_of(request, *this).fits();
}

std::string Schedule::name() const {
  const Index& size = tiling.size;
  return fmt::format("tile{}x{}x{}x{}x{}/threads{}/{}", size[kImage], size[kChannel], size[2],
                     size[1], size[0], tiling.threads,
                     persistent ? fmt::format("stages{}", tiling.stages) : "once");
}

std::size_t Schedule::workspace(const Request& request) const {
  return request.is_fprop() ? slots_of(request, *this).workspace()
                            : SplitK(request, grid_of(request, *this).slices).workspace();
}

// The constants are an H100's.
Cost Schedule::estimate(const Request& request, const Work& tile, const Work& once) const {
  constexpr double kLatency = 1400, kL2BytesPerClock = 28;
  const double dram_rate = rates_of(request.device).dram_bytes_per_clock();
  Grid grid = grid_of(request, *this);
  const MomentSlots slots = slots_of(request, *this);
  Cost reduction = slots.cost();
  if (!request.is_fprop()) {
    const SplitK slices(request, grid.slices);
    grid.slices = slices.count();
    reduction = slices.cost();
  }
  const auto per_sm =
      static_cast<double>(ceil_div<i64>(grid.blocks * grid.slices, request.device.sm_count));
  const auto tiles = static_cast<double>(ceil_div(grid.tiles, grid.slices));
  const double live = std::min(per_sm, 1.0 * tiling.resident), warps = tiling.threads / 32.0;

  // Device memory is slower on short pieces. Loads into registers also need room in the L1, which
  // is what shared memory leaves.
  const double full = live * shared_bytes / static_cast<double>(request.device.shared_per_sm);
  const double crowding = is_async ? 0 : std::max(full - 0.7, 0.0);
  const double memory = (request.bytes_moved() + static_cast<double>(slots.workspace())) /
                        dram_rate * (1 + 6 * tile.pieces / tile.l2_bytes + crowding);
  const double l2 = per_sm * (tiles * tile.l2_bytes + once.l2_bytes) / kL2BytesPerClock;
  // Only whole sets of warps are sure to spread evenly over the schedulers.
  const double busy = per_sm *
                      (tiles * clocks_of(tile, live * warps) + clocks_of(once, live * warps)) *
                      (tiling.threads % (32 * kSchedulers) == 0 ? 1 : 1.03);
  // What a CTA would take with the SM to itself.
  const double alone = clocks_of(tile, warps);
  const double wait = std::max(tile.round_trips, 1.0) * kLatency;
  const double period = tiling.stages == 2 && is_async ? std::max(wait, alone) : wait + alone;
  const double chain = std::ceil(per_sm / live) *
                       (tiles * period + clocks_of(once, warps) + once.round_trips * kLatency / 2);
  // Nothing is computed until the first tiles arrive, nor loaded during the last.
  const double ramp = kLatency + memory / (per_sm * tiles) * std::sqrt(live) / 2;
  return reduction +
         Cost(request.device, {KernelKind::kDepthwise, overlapped<2>({ramp + busy, chain, l2}),
                               (memory + alone) * dram_rate});
}

std::optional<Steps> Schedule::steps(const Request& request, const KernelTemplate& kernel) const {
  const Grid grid = grid_of(request, *this);
  const auto step = [&](const Request& own, const device::Params& params) {
    const i64 ctas = grid.blocks * params.slices;
    const i64 shared = std::max<i64>(shared_bytes, is_async ? even_shared_bytes(request, ctas) : 0);
    return make_step(kernel, own, {.grid = {ctas}, .block = {tiling.threads}, .shared = shared},
                     params);
  };
  if (request.is_fprop()) {
    return slots_of(request, *this)
        .finish({step(
            request, {.extents = request.shape.extents, .slices = static_cast<int>(grid.slices)})});
  }
  const SplitK slices(request, grid.slices);
  return slices.finish(step(slices.request(), slices.params()));
}

}  // namespace kiln::conv::depthwise
