#pragma once

#include "device/core/phases.h"
#include "device/core/sm90_tiling.h"

namespace kiln::device::im2col {

struct Config {
  hopper::Tiling tiling;
  int chunk_bytes = 128;  // of the source's channels, in each step
  bool filter_transposed = false;
  // Pixels lie at one stride, in the order of the columns, so they need no coordinates.
  bool flat_source = false;
  bool flat_dest = false;
  bool by_image = false;  // no tile runs on into the next image
  KILN_FIELDS(tiling, chunk_bytes, filter_transposed, flat_source, flat_dest, by_image);

  [[nodiscard]] KILN_CONSTEXPR int stage_bytes() const {
    return round_up((tiling.rows() + tiling.columns) * chunk_bytes, hopper::kTileAlignment);
  }
};

KILN_CONSTEXPR int image_positions(const Shape& shape) {
  return static_cast<int>(positions_on(shape, 0) * positions_on(shape, 1) * positions_on(shape, 2));
}

// A layer is one phase of one group.
KILN_CONSTEXPR hopper::TileCounts count_tiles(const Shape& shape, const Config& config) {
  const hopper::Tiling& tiling = config.tiling;
  return {ceil_div(shape.dest_channels(), tiling.rows()),
          config.by_image ? static_cast<int>(shape.extents.batch) *
                                ceil_div(image_positions(shape), tiling.columns)
                          : ceil_div(static_cast<int>(positions_of(shape)), tiling.columns),
          shape.groups * (shape.transposed()
                              ? shape.axes[0].stride * shape.axes[1].stride * shape.axes[2].stride
                              : 1)};
}

}  // namespace kiln::device::im2col
