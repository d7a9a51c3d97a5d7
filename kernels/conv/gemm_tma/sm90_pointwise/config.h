#pragma once

#include "device/core/sm90_tiling.h"

namespace kiln::device::pointwise {

struct Config {
  hopper::Tiling tiling;
  int chunk = 64;  // of the source's channels, in each step
  bool filter_transposed = false;
  KILN_FIELDS(tiling, chunk, filter_transposed);

  // A box has a row of 128 bytes for each channel of the chunk.
  [[nodiscard]] KILN_CONSTEXPR int box_bytes() const { return chunk * hopper::kSwizzleBytes; }
  [[nodiscard]] KILN_CONSTEXPR int pixel_bytes() const {
    return tiling.tile_blocks() * box_bytes();
  }
  [[nodiscard]] KILN_CONSTEXPR int filter_bytes() const {
    return round_up(tiling.columns, filter_transposed ? hopper::kBlockRows : 1) * box_bytes() /
           hopper::kBlockRows;
  }
  [[nodiscard]] KILN_CONSTEXPR int stage_bytes() const {
    return round_up(pixel_bytes() + filter_bytes(), hopper::kTileAlignment);
  }
};

KILN_CONSTEXPR int plane_pixels(const Shape& shape) {
  return static_cast<int>(shape.extents.y[0] * shape.extents.y[1] * shape.extents.y[2]);
}

// A row block is 64 pixels of one image.
KILN_CONSTEXPR int count_row_blocks(const Shape& shape) {
  return static_cast<int>(shape.extents.batch) * ceil_div(plane_pixels(shape), hopper::kBlockRows);
}

KILN_CONSTEXPR hopper::TileCounts count_tiles(const Shape& shape, const hopper::Tiling& tiling) {
  return {ceil_div(count_row_blocks(shape), tiling.tile_blocks()),
          ceil_div(shape.dest_channels(), tiling.columns), 1};
}

}  // namespace kiln::device::pointwise
