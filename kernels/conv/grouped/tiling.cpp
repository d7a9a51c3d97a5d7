#include "conv/grouped/tiling.h"

#include <fmt/format.h>

#include <cmath>
#include <numeric>

#include "conv/cost/model.h"
#include "conv/launch/occupancy.h"
#include "conv/problem/layout.h"

namespace kiln::conv::narrow {
namespace {

using device::kLineBytes;
using device::kSectorBytes;
using device::Shape;
using device::grouped::Cover;

// An H100's, in clocks.
constexpr double kLoadLatency = 1600;
constexpr double kBarrierClocks = 200;
constexpr double kCopyStartClocks = 300;
constexpr double kClocksPerFusedInstruction = 1.25;

const device::Strides& strides_of(const Shape& shape, bool of_x) {
  return of_x ? shape.extents.x_strides : shape.extents.y_strides;
}

// Whether a tile's rows are whole rows of the image, and so lie end to end if it is channels-first.
bool has_whole_rows(const Shape& shape, const Tile& tile) {
  return tile.folded || tile.width() >= positions_on(shape, 0);
}

// The pixels that a patch's row brings with it, in the sectors at its ends.
int row_excess(const Request& request, const Tile& tile) {
  return has_whole_rows(request.shape, tile) ? 0 : kSectorBytes / request.element_bytes();
}

// The pixels that all tiles read. Other things being equal, a wide tile reads longer runs.
double pixels_read(const Request& request, const Tile& tile) {
  const Shape& shape = request.shape;
  const Patch patch{tile, walk_of(shape, 0), walk_of(shape, 1)};
  const Cover cover(shape, tile);
  const int excess = reads_rows(request) ? row_excess(request, tile) / patch.along_w.stride : 0;
  return 1.0 * cover.tiles() * tile.images * patch.rows() * (patch.slot_count() + excess + 0.5);
}

double scatter_of_run(int bytes) { return std::clamp(1.0 * kLineBytes / bytes - 1, 0.0, 7.0); }

std::optional<Tile> best_tile(const Request& request, int strips, int rows) {
  const Shape& shape = request.shape;
  if (shape.rank == 1 && (request.runtime_shapes || positions_on(shape, 0) >= 8 * strips * rows))
    return Tile{.rows = rows, .across = strips, .folded = true};
  std::optional<Tile> best;
  for (int across = 1; across <= strips; ++across) {
    for (int down = 1; across * down <= strips; ++down) {
      const Tile tile{rows, across, down, strips / (across * down), shape.rank == 1};
      if (strips % (across * down) != 0 || (request.runtime_shapes && tile.images > 1)) continue;
      // The filter gradient leaves out rows past the edge for both of a warp's strips at once.
      if (!request.is_fprop() && tile.abreast() % 2 != 0) continue;
      if (!best || pixels_read(request, tile) < pixels_read(request, *best)) best = tile;
    }
  }
  return best;
}

}  // namespace

int groups_to_pack(const Request& request, std::initializer_list<int> channels, int least_bytes) {
  constexpr int kMostChannels = 64;
  const int vector = kVectorBytes / request.element_bytes(), least = std::min(channels);
  int packed = 1;
  for (const int count : channels) packed = std::max(packed, vector / std::gcd(vector, count));
  if (i64{packed} * least > kMostChannels) return 1;
  while (packed * least * request.element_bytes() < least_bytes) packed *= 2;
  return std::min(packed, request.shape.groups);
}

bool reads_rows(const Request& request) {
  const device::Extents& extents = request.shape.extents;
  return (request.x && extents.x_strides.channel != 1) ||
         (request.y && extents.y_strides.channel != 1);
}

int tensor_row_vector(const Request& request, bool of_x, int most) {
  const device::Extents& extents = request.shape.extents;
  const device::Strides& strides = strides_of(request.shape, of_x);
  if (strides.spatial[0] != 1) return 1;
  return row_vector(request, strides, of_x ? extents.x[0] : extents.y[0], 0, most);
}

Access access_to(const Request& request, bool of_x, int packed) {
  constexpr int kMostPixels = 4;  // more would mostly widen the halo
  const Shape& shape = request.shape;
  const device::Strides& strides = strides_of(shape, of_x);
  if (strides.channel != 1)
    return {.along = 0, .vector = tensor_row_vector(request, of_x, kMostPixels)};
  const int channels = (of_x ? shape.c : shape.k) * std::gcd(packed, shape.groups);
  const int vector = channel_vector(request, strides, channels, request.type);
  return {device::kChannel, vector * request.element_bytes() == kVectorBytes ? vector : 1};
}

std::vector<Tile> tiles_for(const Request& request, int roles, int most_rows) {
  const Shape& shape = request.shape;
  const i64 height =
      shape.rank == 1 ? ceil_div<i64>(positions_on(shape, 0), 8) : positions_on(shape, 1);
  std::vector<Tile> tiles;
  for (int rows = 1; rows <= most_rows; ++rows) {
    // Fewer rows would cover the image in as many strips.
    const bool wasteful = ceil_div(height, ceil_div<i64>(height, rows)) < rows;
    const bool general = request.runtime_shapes || (shape.rank == 1 && height > most_rows);
    if (general ? (rows & (rows - 1)) != 0 : wasteful) continue;
    // A channels-first image is best taken in whole rows, and those come in any number of strips.
    for (int pairs = kMostWarps / roles; pairs > 0 && pairs * roles >= 3;
         pairs = reads_rows(request) ? pairs - 1 : pairs / 2) {
      if (const auto tile = best_tile(request, 2 * pairs, rows)) tiles.push_back(*tile);
    }
  }
  return tiles;
}

bool fit(CtaConfig& cta, const Request& request, const Footprint& footprint, i64 steps) {
  // Only asynchronous copies gain from being further ahead.
  const int most_stages = reads_rows(request) ? 2 : 4;
  if (footprint.registers > kMostRegisters) return false;
  const auto resident = [&] {
    return count_resident(request.device, 32 * footprint.warps, footprint.registers,
                          footprint.shared_bytes(cta.stages));
  };
  cta.stages = request.runtime_shapes ? most_stages
                                      : static_cast<int>(std::clamp<i64>(steps, 2, most_stages));
  while (cta.stages >= 2 && resident() < cta.resident) --cta.stages;
  return cta.stages >= 2;
}

int ctas_per_slab(const Request& request, const CtaConfig& cta, int slabs) {
  return std::clamp(request.device.sm_count * cta.resident / slabs, 1,
                    Cover(request.shape, cta.tile).tiles());
}

Geometry geometry_of(const Request& request, const CtaConfig& cta, const Footprint& footprint,
                     i64 ctas) {
  const DeviceInfo& device = request.device;
  return {
      .grid = {ctas},
      .block = {32 * footprint.warps},
      .shared = std::max(footprint.shared_bytes(cta.stages),
                         2 * ctas > device.sm_count ? shared_to_limit(device, cta.resident) : 0)};
}

Loads loads_of(const Request& request, const Patch& patch, const Access& access, int warps) {
  const int pixel_bytes = patch.bundles * patch.run_bytes;
  if (access.along != 0) {
    const double bytes = 1.0 * patch.bytes() * pixel_bytes / patch.slots().bytes;
    return {.bytes = access.vector > 1 ? bytes : 2 * bytes, .by_element = access.vector == 1};
  }
  const device::Blocks blocks(patch.box(access, request.element_bytes()), request.element_bytes());
  const int columns = blocks.count[0] * access.vector + row_excess(request, patch.tile);
  // The load and store unit spends as long on two bytes as on four.
  const int weight = access.vector * request.element_bytes() < 4 ? 2 : 1;
  return {.bytes = 1.0 * weight * patch.tile.images * patch.rows() * columns * pixel_bytes,
          .waits = 1.0 * ceil_div<i64>(blocks.count.product(), 32 * warps * blocks.batch)};
}

double scatter_of(const Request& request, int run_bytes, int channels) {
  if (run_bytes >= i64{request.shape.groups} * channels * request.element_bytes()) return 0;
  return scatter_of_run(run_bytes);
}

double row_scatter_of(const Request& request, const Tile& tile, int pixels) {
  const bool joined = pixels >= tile.width() && has_whole_rows(request.shape, tile);
  return scatter_of_run(pixels * request.element_bytes() * (joined ? tile.height() : 1));
}

Cost estimate(const Request& request, const CtaConfig& cta, const Work& work) {
  const Rates rates = rates_of(request.device);
  const auto on_sm = static_cast<double>(ceil_div<i64>(work.ctas, request.device.sm_count));
  const int resident = static_cast<int>(std::min<double>(on_sm, cta.resident));
  const int warps = work.warps * resident;
  const double arriving = work.loads.bytes * (1 + work.read_scatter / 4) / rates.l2_bytes_per_clock;

  // A warp alone on its tensor core leaves it idle whenever it waits.
  const double mmas =
      work.mmas * rates.clocks_per_mma * round_up(warps, 4) / resident * (warps <= 4 ? 1.25 : 1);
  const double wavefronts =
      work.warps * (4 * work.matrix_loads + work.store_clocks) + work.loads.bytes / kLineBytes;
  // All of a CTA's warps do the fused work at once, between barriers, so little of it is hidden.
  const double fused = work.fused.instructions / kSchedulers * kClocksPerFusedInstruction;
  const double busy = overlapped<2>({mmas + fused, wavefronts + work.fused.wavefronts + fused / 2});
  // A CTA multiplies nothing meanwhile, so only another can hide it.
  const double copying =
      (kCopyStartClocks + work.loads.bytes / kLineBytes) * (cta.staggered ? 0.25 : 1);
  const double idle = kBarrierClocks * work.barriers + copying + work.warps * work.store_clocks;
  const double waiting = work.loads.waits > 0
                             ? (work.loads.waits * kLoadLatency + arriving + busy) / resident
                             : (kLoadLatency + arriving) / ((cta.stages - 1) * resident);
  const double step = overlapped<2>({busy + idle / (resident * resident), arriving, waiting});
  const auto steps = static_cast<double>(work.steps);
  const double chip = on_sm * steps * step;
  // Memory reads a sector before it writes a part of it.
  constexpr double kSplitSectors = 5;
  const double written = 1.0 * request.out.view.shape.product() * size_of(request.out.view.type);
  const double bytes = request.bytes_moved() * (1 + (work.read_scatter + work.write_scatter) / 40) +
                       (work.splits_sectors ? kSplitSectors * written : 0);
  const double memory = bytes / rates.dram_bytes_per_clock();
  // The first patch hides behind no MMAs, and the last MMAs behind no patch.
  const double ends =
      std::min(chip, memory) / (steps + 1) + on_sm * work.once_bytes / rates.l2_bytes_per_clock;
  const KernelKind kind =
      work.loads.by_element ? KernelKind::kGroupedByElement : KernelKind::kGrouped;
  return {request.device, {kind, chip, bytes, ends}};
}

std::string name_of(const CtaConfig& cta) {
  const Tile& tile = cta.tile;
  return fmt::format("rows{}/patch{}x{}x{}/resident{}", tile.rows, tile.images, tile.height(),
                     tile.width(), cta.resident);
}

}  // namespace kiln::conv::narrow
