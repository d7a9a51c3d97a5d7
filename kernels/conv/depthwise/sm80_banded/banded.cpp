#include <fmt/format.h>

#include <algorithm>

#include "conv/depthwise/sm80_banded/config.h"
#include "conv/depthwise/tiles.h"
#include "conv/launch/algorithm.h"
#include "conv/problem/refusals.h"

namespace kiln::conv {
namespace {

using depthwise::Box;
using depthwise::Index;
using depthwise::kChannel;
using depthwise::Work;
using device::Shape;
using device::banded::Config;
using device::banded::kHalf;
using device::banded::kSide;

constexpr int kMostWarps = 16, kMostAccumulators = 128;
// An H100's SM starts an mma.sync about this often at best.
constexpr double kClocksPerMma = 1.6;

std::string refusal(const Request& request) {
  constexpr int kLeastColumns = 5, kMostColumns = 64;
  if (std::string why = depthwise::refusal(request); !why.empty()) return why;
  const Shape& shape = request.shape;
  if (std::string why = sm80_refusal(request); !why.empty()) return why;
  if (!request.element().transposes)
    return fmt::format("needs f16 or bf16, not {}", to_string(request.type));
  if (shape.rank == 1) return "multiplies 16 rows at a time, so doesn't serve 1-D convolutions";
  for (const device::Axis& axis : shape.axes) {
    if (axis.stride != 1) return fmt::format("needs stride 1, not {}", axis.stride);
  }
  if (const int columns = shape.axes[0].filter; columns < kLeastColumns || columns > kMostColumns) {
    return fmt::format("takes filters {} to {} wide, not {}", kLeastColumns, kMostColumns, columns);
  }
  return {};
}

// What is searched for.
struct Sketch {
  Index piece;
  Index tile;
  int filter_rows = 1;
  int slots = 1;
  int stages = 1;
};

struct Design {
  Sketch sketch;
  Config config;
  depthwise::Schedule schedule;
  Cost cost;
};

// Rows that are an odd number of vectors apart are in different banks, for ldmatrix and for a
// warp's pairs of floats.
void lay_out_planes(Box& box) {
  depthwise::lay_out(box, 0, {0, box.size[0] % kSide == 0 ? kHalf : 0});
}

bool make_boxes(const Request& request, Config& c) {
  const Shape& shape = request.shape;
  c.source = depthwise::source_box(request, c.tiling, depthwise::source_access(request));
  const int last = request.is_fprop() ? c.piece[0] : kSide;
  c.source.size[0] = c.tiling.size[0] - last + c.source_blocks(shape, last) * kSide;
  c.dest = depthwise::tiled_box(request, c.tiling, depthwise::tiled_access(request));
  lay_out_planes(c.source);
  lay_out_planes(c.dest);
  if (request.is_fprop()) {
    c.filter.size = {c.diagonals(shape) * kHalf + kHalf - 2, shape.axes[1].filter,
                     shape.axes[2].filter, c.tiling.size[kChannel] * shape.k, 1};
    depthwise::lay_out(c.filter, 0, {1});
  }
  const auto movable = [&](const Box& box) { return depthwise::is_movable(box, c.tiling.threads); };
  return movable(c.source) && movable(c.dest) && (!request.is_fprop() || movable(c.filter));
}

// Of a warp's inner loop, `times` over.
Work loop_work(double times, int mmas, int matrix_loads, int other_loads) {
  return {times * (8 + mmas + matrix_loads + 2 * other_loads),
          times * (4 * matrix_loads + other_loads), times * mmas * kClocksPerMma};
}

struct CtaWork {
  Work tile;
  Work once;
  int accumulators;
};

CtaWork fprop_work(const Request& request, const Config& c) {
  const Shape& shape = request.shape;
  const int threads = c.tiling.threads, diagonals = c.diagonals(shape);
  const int high = c.piece[1] / kSide, wide = c.piece[0] / kHalf;
  const int mmas = high * (wide * (diagonals + 1) / 2), accumulators = 4 * high * wide;
  const double warps = threads / 32.0;
  const double rows = 1.0 * shape.source_channels() * shape.axes[1].filter * shape.axes[2].filter;
  const Work half_table = depthwise::load_work(c.filter, threads, 2);
  return {loop_work(warps * rows, mmas, high * c.source_blocks(shape, c.piece[0]), diagonals) +
              Work{warps * (80 + 2.5 * accumulators), warps * accumulators} +
              depthwise::store_work(c.dest, threads, 2, depthwise::tiled_pitch(request)),
          half_table + half_table, accumulators};
}

CtaWork wgrad_work(const Request& request, const Config& c) {
  const Shape& shape = request.shape;
  const int threads = c.tiling.threads, wide = c.piece[0] / kSide;
  const int halves = c.diagonals(shape) + 1, accumulators = 4 * c.filter_rows * halves;
  const double warps = threads / 32.0;
  const auto rounds =
      static_cast<double>(ceil_div<i64>(c.pieces(shape).with(kChannel, 1).product(), c.slots));
  const int loads = wide + c.filter_rows * (wide - 1 + c.source_blocks(shape, kSide));
  return {loop_work(warps * rounds, c.filter_rows * wide * halves, loads, 0) +
              Work{warps * (40 + 20 * rounds)} +
              depthwise::load_work(c.dest, threads, 2, depthwise::tiled_pitch(request)),
          {warps * (accumulators + 100 * c.filter_rows),
           warps * (accumulators + kSide * c.filter_rows)},
          accumulators};
}

i64 count_warps(const Request& request, const Config& c) {
  const Shape& shape = request.shape;
  if (request.is_fprop()) return c.pieces(shape).product();
  return i64{c.slots} * ceil_div(shape.axes[1].filter, c.filter_rows) * shape.axes[2].filter *
         c.pieces(shape)[kChannel];
}

Index spacing_of(const Shape& shape) {
  return {shape.axes[0].dilation, shape.axes[1].dilation, shape.axes[2].dilation, 1, 1};
}

std::optional<Design> design(const Request& request, const Sketch& sketch) {
  Config c{.tiling = {.size = sketch.tile,
                      .spacing = spacing_of(request.shape),
                      .stages = sketch.stages},
           .piece = sketch.piece,
           .filter_rows = sketch.filter_rows,
           .slots = sketch.slots};
  const i64 warps = count_warps(request, c);
  if (warps > kMostWarps) return std::nullopt;
  c.tiling.threads = static_cast<int>(32 * warps);
  if (!make_boxes(request, c)) return std::nullopt;
  const CtaWork work = request.is_fprop() ? fprop_work(request, c) : wgrad_work(request, c);
  const bool is_async = depthwise::loads_async(request, c.source, c.dest);
  // Loads that pass through registers meet a filter gradient's accumulators there.
  const bool crowded = !request.is_fprop() && !is_async;
  const int registers =
      std::max(work.accumulators + (crowded ? 88 : 64), 96) + (request.runtime_shapes ? 32 : 0);
  depthwise::Schedule schedule{
      .tiling = c.tiling, .shared_bytes = c.shared_bytes(request.shape), .is_async = is_async};
  if (work.accumulators > kMostAccumulators || (sketch.stages > 1 && !c.source.is_async(2)) ||
      !schedule.fit(request, registers)) {
    return std::nullopt;
  }
  c.tiling = schedule.tiling;
  const Work tile = work.tile + depthwise::source_work(request, c.source, c.tiling.threads);
  return Design{sketch, c, schedule, schedule.estimate(request, tile, work.once)};
}

// The best tile for a warp's piece.
std::optional<Design> search(const Request& request, Sketch sketch) {
  const Index spacing = spacing_of(request.shape);
  const Index count = depthwise::Tiling{sketch.piece, spacing}.count(request.shape).over(spacing);
  std::optional<Design> best;
  for (const Index& pieces :
       depthwise::cut_evenly(count, {request.is_fprop() ? 4 : 1, 8, 2, 16, 16})) {
    sketch.tile = pieces * sketch.piece;
    const i64 strips = request.is_fprop() ? 1 : pieces.with(kChannel, 1).product();
    for (const int slots : depthwise::even_parts(strips, 8)) {
      sketch.slots = slots;
      const std::optional<Design> found = design(request, sketch);
      if (found && (!best || found->cost.us() < best->cost.us())) best = found;
    }
  }
  return best;
}

std::optional<Steps> build(const Sketch& sketch, const Request& request) {
  const std::optional<Design> found = design(request, sketch);
  if (!found) return std::nullopt;

  return found->schedule.steps(
      request, {"banded", "conv/depthwise/sm80_banded/kernel.cuh", initialiser(found->config)});
}

std::vector<int> largest_parts(i64 count, int most) {
  constexpr std::ptrdiff_t kKept = 3;
  std::vector<int> parts = depthwise::even_parts(count, most);
  parts.erase(parts.begin(), parts.end() - std::min(std::ssize(parts), kKept));
  return parts;
}

std::vector<Sketch> choose_pieces(const Request& request) {
  const Shape& shape = request.shape;
  const auto blocks = [&](int axis, int unit) {
    return ceil_div<i64>(shape.dest_size(axis), i64{unit} * shape.axes[axis].dilation);
  };
  const int unit = request.is_fprop() ? kHalf : kSide;
  std::vector<Sketch> sketches;
  for (const int wide : largest_parts(blocks(0, unit), 64 / unit)) {
    if (request.is_fprop()) {
      for (const int high : largest_parts(blocks(1, kSide), 4))
        sketches.push_back({{wide * unit, high * kSide, 1, 1, 1}});
    } else {
      for (const int rows : largest_parts(shape.axes[1].filter, 8))
        sketches.push_back({.piece = {wide * unit, kSide, 1, 1, 1}, .filter_rows = rows});
    }
  }
  return sketches;
}

std::vector<Variant> variants(const Request& request) {
  std::vector<Variant> all;
  for (Sketch sketch : choose_pieces(request)) {
    for (sketch.stages = 1; sketch.stages <= 2; ++sketch.stages) {
      const std::optional<Design> found = search(request, sketch);
      if (!found) continue;
      const std::string warp = request.is_fprop()
                                   ? fmt::format("warp{}x{}", sketch.piece[1], sketch.piece[0])
                                   : fmt::format("rows{}", sketch.filter_rows);
      all.push_back({fmt::format("{}/{}", warp, found->schedule.name()), found->cost,
                     found->schedule.workspace(request), std::bind_front(build, found->sketch),
                     /*repairs=*/true});
    }
  }
  return all;
}

}  // namespace

extern const Algorithm kBanded{.name = "banded",
                               .uses_tensor_cores = true,
                               .quantizes = true,
                               .fuses = {.prologue = true},
                               .refusal = refusal,
                               .variants = variants};

}  // namespace kiln::conv
