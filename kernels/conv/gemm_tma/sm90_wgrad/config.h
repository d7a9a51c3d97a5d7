#pragma once

#include "device/core/parts.h"
#include "device/core/sm90_tiling.h"

namespace kiln::device::wgrad {

// How a step's pixels of 64 channels, a block, lie in a stage. Each row has 128 bytes.
enum class Form {
  kPixels,   // one box, with a row for each of 64 pixels
  kPlanes,   // one box, with a row for each channel of a channels-first image
  kSquares,  // TF32: two boxes of 32 pixels by 32 channels, which the transformers transpose
  kParts,    // split f32: a box of 32 pixels for each part
};

struct Config {
  hopper::Tiling tiling;
  Form form = Form::kPixels;
  int element_bytes = 2;
  // Pixels lie at one stride, in the order of the reduction, so they need no coordinates.
  bool flat_x = false;
  bool flat_y = false;
  KILN_FIELDS(tiling, form, element_bytes, flat_x, flat_y);

  // Pixels in each step of the reduction.
  [[nodiscard]] KILN_CONSTEXPR int depth() const {
    return form == Form::kParts ? 32 : hopper::kSwizzleBytes / element_bytes;
  }
  [[nodiscard]] KILN_CONSTEXPR int boxes() const {
    return form == Form::kParts ? kParts : form == Form::kSquares ? 2 : 1;
  }
  [[nodiscard]] KILN_CONSTEXPR int box_bytes() const {
    return (form == Form::kPlanes ? hopper::kBlockRows : depth()) * hopper::kSwizzleBytes;
  }
  [[nodiscard]] KILN_CONSTEXPR int block_bytes() const { return boxes() * box_bytes(); }
  [[nodiscard]] KILN_CONSTEXPR int column_blocks() const {
    return ceil_div(tiling.columns, hopper::kBlockRows);
  }
  [[nodiscard]] KILN_CONSTEXPR int stage_bytes() const {
    return (tiling.tile_blocks() + column_blocks()) * block_bytes();
  }

  [[nodiscard]] KILN_CONSTEXPR int steps_per_image(const Shape& shape) const {
    return ceil_div(static_cast<int>(shape.extents.y[0] * shape.extents.y[1] * shape.extents.y[2]),
                    depth());
  }
  [[nodiscard]] KILN_CONSTEXPR int steps(const Shape& shape) const {
    return form == Form::kPlanes ? static_cast<int>(shape.extents.batch) * steps_per_image(shape)
                                 : ceil_div(static_cast<int>(shape.y_pixels()), depth());
  }
};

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
