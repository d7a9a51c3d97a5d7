#pragma once

#include "device/core/sm90_tiling.h"

namespace kiln::device::wgrad {

// Pixels in each step of the reduction, of channels-last tensors.
constexpr int kDepth = 64;
constexpr int kBoxBytes = kDepth * hopper::kSwizzleBytes;

struct Config {
  hopper::Tiling tiling;
  // Pixels lie at one stride, in the order of the reduction, so they need no coordinates.
  bool flat_x = false;
  bool flat_y = false;
  // Of a pointwise layer. A box is then 64 channels by 128 bytes of one image's pixels.
  bool channels_first = false;
  KILN_FIELDS(tiling, flat_x, flat_y, channels_first);

  [[nodiscard]] KILN_CONSTEXPR int column_boxes() const {
    return ceil_div(tiling.columns, hopper::kBlockRows);
  }
  [[nodiscard]] KILN_CONSTEXPR int stage_bytes() const {
    return (tiling.tile_blocks() + column_boxes()) * kBoxBytes;
  }
};

KILN_CONSTEXPR int steps_per_image(const Shape& shape, int element_bytes) {
  const int pixels = static_cast<int>(shape.extents.y[0] * shape.extents.y[1] * shape.extents.y[2]);
  return ceil_div(pixels, hopper::kSwizzleBytes / element_bytes);
}
KILN_CONSTEXPR int count_steps(const Shape& shape, bool channels_first, int element_bytes) {
  return channels_first
             ? static_cast<int>(shape.extents.batch) * steps_per_image(shape, element_bytes)
             : ceil_div(static_cast<int>(shape.y_pixels()), kDepth);
}

// A row block is 64 channels of x at one tap.
KILN_CONSTEXPR int count_row_blocks(const Shape& shape) {
  return static_cast<int>(shape.taps()) * ceil_div(shape.c, hopper::kBlockRows);
}

// A layer is one slice of one group.
KILN_CONSTEXPR hopper::TileCounts count_tiles(const Shape& shape, const hopper::Tiling& tiling,
                                              int slices) {
  return {ceil_div(count_row_blocks(shape), tiling.tile_blocks()),
          ceil_div(shape.k, tiling.columns), slices * shape.groups};
}

}  // namespace kiln::device::wgrad
