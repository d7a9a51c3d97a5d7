#include "conv/gemm_nchw/patches.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <optional>

#include "conv/problem/layout.h"
#include "conv/problem/refusals.h"

namespace kiln::conv::nchw {
namespace {

using device::kAxes;
using device::kSectorBytes;
using device::positions_on;
using device::Shape;
using device::Strides;
using device::Walk;
using device::walk_of;

constexpr int kMostReach = 4096;
constexpr double kLoadLatency = 800;

int count_packed(const Shape& shape) { return is_packed(shape) ? shape.source_channels() : 1; }

int count_rows(const Shape& shape, const Tile& tile) {
  if (!tile.tall) return tile.height;
  const Walk down = walk_of(shape, 1);
  const int lines = lines_per_strip(shape, tile);
  const int crossings = !tile.wraps                ? 0
                        : tile.height % lines == 0 ? tile.height / lines - 1
                                                   : ceil_div(tile.height - 1, lines);
  return (tile.height - 1) * down.stride + down.reach + 1 +
         crossings * (down.reach + 1 - down.stride);
}

// All but how its planes lie and who copies them.
Patch outline(const Request& request, const Tile& tile, bool ragged = false) {
  const Shape& shape = request.shape;
  const Walk across = walk_of(shape, 0);
  Patch patch{.packed = count_packed(shape),
              .rows = count_rows(shape, tile),
              .vector = kVectorBytes / request.element_bytes(),
              .ragged = ragged};
  if (!ragged) {
    Strides strides = shape.source_strides();
    if (patch.packed == shape.source_channels()) strides.channel = 0;
    const i64 strip = count_strips(shape, tile) == 1 ? 0 : i64{tile.width} * across.stride;
    patch.vector = row_vector(request, strides, shape.source_size(0) * patch.packed,
                              strip * patch.packed, patch.vector);
    patch.lead = across.lower * patch.packed & (patch.vector - 1);
  }
  const int pixels = (tile.width - 1) * across.stride + across.reach + 1;
  patch.row_vectors =
      ceil_div((ragged ? patch.vector - 1 : patch.lead) + pixels * patch.packed, patch.vector);
  patch.pitch = patch.row_vectors * patch.vector;
  return patch;
}

// Fewest iterations for the busiest thread. Finding a vector costs as much as many copies of it.
int choose_lanes(const Patch& patch, int threads) {
  constexpr int kCopiesPerFind = 16;
  const int vectors = patch.rows * patch.row_vectors;
  int best = threads, least = std::numeric_limits<int>::max();
  for (int groups = 1; groups <= std::min(patch.planes, threads / 8); ++groups) {
    const int lanes = threads / groups / 8 * 8;
    const int rounds =
        ceil_div(vectors, lanes) * (kCopiesPerFind + ceil_div(patch.planes, threads / lanes));
    if (rounds < least) std::tie(least, best) = std::pair{rounds, lanes};
  }
  return best;
}

std::vector<int> widths_for(const Request& request, int capacity) {
  const i64 row = positions_on(request.shape, 0);
  if (request.runtime_shapes)
    return request.shape.rank == 1 ? std::vector{capacity} : std::vector{16, 32};
  std::vector<int> widths;
  if (row <= capacity) widths.push_back(static_cast<int>(row));
  for (int width = static_cast<int>(std::min<i64>(capacity, row - 1)); width >= 4; --width) {
    const bool is_even_cut = ceil_div(row, ceil_div<i64>(row, width)) == width;
    if (width % 4 == 0 || is_even_cut) widths.push_back(width);
  }
  return widths;
}

// For one channel. A position at a tap costs about as much as an element's way to shared memory.
double rough_cost(const Request& request, const Tile& tile, int grain) {
  const Shape& shape = request.shape;
  const Patch patch = outline(request, tile);
  const int vector_bytes = patch.vector * request.element_bytes();
  const bool rows_adjoin = count_strips(shape, tile) == 1 || shape.rank == 1;
  const double row = patch.pitch * (1 + 2.0 / vector_bytes) +
                     (rows_adjoin ? 0.1 : 1) * kSectorBytes / request.element_bytes();
  const double mmas = 1.0 * round_up(tile.positions(), grain) * inner_taps(shape, tile);
  return static_cast<double>(count_tiles(shape, tile)) * outer_taps(shape, tile) *
         (mmas + patch.rows * row / patch.packed);
}

}  // namespace

std::string refusal(const Request& request) {
  const Shape& shape = request.shape;
  if (std::string why = tensor_type_refusal(request); !why.empty()) return why;
  if (shape.groups != 1) return fmt::format("needs one group, not {}", shape.groups);
  if (shape.y_pixels() == 0 || positions_of(shape) == 0) return "the batch is empty";
  if (shape.source_strides().spatial[0] != count_packed(shape)) {
    return fmt::format(
        "needs contiguous rows: channels-first, or channels-last with under {} channels",
        kFewChannels);
  }
  for (int axis = 0; axis < kAxes; ++axis) {
    const Walk walk = walk_of(shape, axis);
    if (std::max({walk.reach, walk.stride, std::abs(walk.lower)}) > kMostReach)
      return fmt::format("takes filters, strides and padding that span up to {}", kMostReach);
  }
  constexpr i64 kLimit = i64{1} << 31;
  std::vector<Operand> operands = request.inputs();
  operands.push_back(request.out);
  for (const Operand& operand : operands) {
    const BufferView& view = operand.view;
    if (Tensor{view.type, view.shape, view.strides}.span_bytes() / request.element_bytes() >=
        kLimit)
      return fmt::format("addresses {} in 31 bits", view.name);
  }
  const i64 most =
      std::max({positions_of(shape), shape.extents.x[0] * shape.extents.x[1] * shape.extents.x[2],
                shape.taps() * shape.c * shape.k});
  return most < kLimit / 2 ? "" : "counts pixels, and a filter's elements, in 30 bits";
}

bool is_countable(const Shape& shape, const Tile& tile) {
  return count_tiles(shape, tile) * tile.height < i64{1} << 31;
}

bool is_packed(const Shape& shape) {
  const int channels = shape.source_channels();
  return shape.source_strides().channel == 1 && channels > 1 && channels < kFewChannels;
}

Request flattened(Request request) {
  Shape& shape = request.shape;
  device::Extents& extents = shape.extents;
  if (!is_pointwise(shape) || !has_contiguous_planes(extents.x_strides, extents.x) ||
      !has_contiguous_planes(extents.y_strides, extents.x) ||
      (request.is_fprop() && !has_contiguous_planes(extents.z_strides, extents.x))) {
    return request;
  }
  const i64 pixels = extents.x[0] * extents.x[1] * extents.x[2];
  shape.rank = 1;
  for (int axis = 0; axis < kAxes; ++axis)
    extents.x[axis] = extents.y[axis] = axis == 0 ? pixels : 1;
  for (Strides* strides : {&extents.x_strides, &extents.y_strides, &extents.z_strides}) {
    if (strides != &extents.z_strides || request.is_fprop())
      strides->spatial[1] = strides->spatial[2] = pixels;
  }
  return request;
}

std::vector<Tile> best_tiles(const Request& request, int capacity, int grain, bool even_width) {
  const Shape& shape = request.shape;
  const Walk down = walk_of(shape, 1);
  std::vector<Tile> tiles;
  for (const bool tall : {false, true}) {
    if (tall && down.reach < down.stride) continue;  // no row is read twice
    std::optional<std::pair<double, Tile>> best;
    for (const int least : widths_for(request, capacity)) {
      const int width = round_up(least, even_width ? 2 : 1);
      for (const bool wraps : {false, true}) {
        const Tile tile{width, capacity / width, tall, wraps};
        // The rows that crossings add to a patch depend on the image's height.
        if (tall ? wraps && request.runtime_shapes : !wraps) continue;
        const double cost = rough_cost(request, tile, grain);
        if (!best || cost < best->first) best = {cost, tile};
      }
    }
    if (best) tiles.push_back(best->second);
  }
  return tiles;
}

bool suits_ragged(const Request& request, const Tile& tile) {
  const int vector = outline(request, tile).vector;
  return request.aligned && vector * request.element_bytes() <= 4;
}

Patch make_patch(const Request& request, const Tile& tile, const PatchUse& use) {
  const Shape& shape = request.shape;
  Patch patch = outline(request, tile, use.ragged);
  // Lanes that run on into the next line then keep to the banks that they would have had.
  const int skew = use.skew / request.element_bytes();
  const int line = tile.width * walk_of(shape, 0).stride * patch.packed;
  if (tile.width % 8 != 0 && line % patch.vector == 0 && walk_of(shape, 1).stride == 1)
    patch.pitch += (line - patch.pitch) & (skew - 1);
  patch.planes = use.channels / patch.packed;
  patch.plane_pitch = round_up(patch.rows * patch.pitch + skew, 2 * skew) - skew;
  patch.lanes = use.ragged ? use.threads : choose_lanes(patch, use.threads);
  return patch;
}

CopyCost cost_of(double copies, int vector_bytes, int threads) {
  constexpr double kInFlight = 16;
  return {.copies = copies,
          .bytes = copies * vector_bytes,
          .wavefronts = copies / 32 * (2 + vector_bytes / 4.0),
          .latency = vector_bytes < 4 ? copies / threads / kInFlight * kLoadLatency : 0};
}

CopyCost cost_of(const Request& request, const Patch& patch, int threads) {
  CopyCost cost = cost_of(1.0 * patch.planes * patch.rows * patch.row_vectors,
                          patch.vector * request.element_bytes(), threads);
  if (patch.ragged) {
    // Padded rows are wiped in a second round. In 1-D few tiles have any.
    const bool wipes = request.shape.rank > 1 && walk_of(request.shape, 0).lower < 0;
    const double round = ceil_div(patch.vector * patch.rows * patch.row_vectors, threads) *
                         (260.0 + 26.0 * patch.planes / patch.vector);
    cost.latency = wipes ? 2 * round + kLoadLatency : round;
  }
  return cost;
}

std::string name_of(const Tile& tile) {
  return fmt::format("{}{}x{}", tile.tall ? "patch" : "lines", tile.height, tile.width);
}

}  // namespace kiln::conv::nchw
