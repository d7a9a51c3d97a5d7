#pragma once

#include "device/core/phases.h"
#include "device/core/sm90_tiling.h"

namespace kiln::device::halo {

struct Config {
  hopper::Tiling tiling;  // its stages are the filter's
  int chunk_bytes = 128;  // of the source's channels, in each patch
  bool filter_transposed = false;
  int width = 8;  // of a tile of outputs
  int height = 8;
  int patch_width = 10;  // of the source that the tile reads
  int patch_height = 10;
  int patches = 2;
  bool keeps_filter = false;  // it has a stage for every step, and is loaded once
  KILN_FIELDS(tiling, chunk_bytes, filter_transposed, width, height, patch_width, patch_height,
              patches, keeps_filter);

  // Columns normally run on through the halo, whose share of them is thrown away. A tile 8 wide
  // wastes none, because wgmma takes any distance between groups of 8 columns.
  [[nodiscard]] KILN_CONSTEXPR int column_pitch() const { return width == 8 ? 8 : patch_width; }
  [[nodiscard]] KILN_CONSTEXPR int columns() const {
    return round_up((height - 1) * column_pitch() + width, 8);
  }
  // Rounding the columns up reads as many as 7 pixels past the patch.
  [[nodiscard]] KILN_CONSTEXPR int patch_bytes() const {
    const int pixels = patch_width * patch_height + (width == 8 ? 0 : 7);
    return round_up(pixels * chunk_bytes, hopper::kTileAlignment);
  }
  [[nodiscard]] KILN_CONSTEXPR int stage_bytes() const { return tiling.rows() * chunk_bytes; }
};

KILN_CONSTEXPR int tiles_on(const Shape& shape, const Config& config, int axis) {
  const int side = axis == 0 ? config.width : axis == 1 ? config.height : 1;
  return ceil_div(static_cast<int>(shape.dest_size(axis)), side);
}

// The taps in depth that meet the source rather than its padding, for one plane of outputs. There
// is always one, so that the tile is computed.
struct DepthTaps {
  int begin;
  int end;

  KILN_CONSTEXPR DepthTaps(const Shape& shape, const Walk& walk, const Phase& phase, int plane) {
    const int size = static_cast<int>(shape.source_size(2));
    const int step = larger(walk.offset_step, -walk.offset_step);
    const int first = plane + walk.lower + phase.offset;
    const int from = walk.offset_step > 0 ? first : size - 1 - first;
    begin = smaller(ceil_div(larger(-from, 0), step), phase.taps - 1);
    end = larger(smaller(ceil_div(larger(size - from, 0), step), phase.taps), begin + 1);
  }
};

KILN_CONSTEXPR hopper::TileCounts count_tiles(const Shape& shape, const Config& config) {
  return {ceil_div(shape.dest_channels(), config.tiling.rows()),
          static_cast<int>(shape.extents.batch) * tiles_on(shape, config, 0) *
              tiles_on(shape, config, 1) * tiles_on(shape, config, 2),
          1};
}

}  // namespace kiln::device::halo
