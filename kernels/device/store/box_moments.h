#pragma once

#include "device/load/box.h"

// What the host knows of device/store/box_moments.cuh.
namespace kiln::device {

// A tile's outputs are cut into parts, each of one image, whose sums meet in shared memory:
//
//   | image 0: part 0, part 1, ... | image 1: ... | each image's moments of earlier tiles |
//
// Each of those has an entry for every channel of the tile.
struct MomentsTable {
  static constexpr int kEntryBytes = 16;

  int images = 0;
  int parts = 0;  // of each
  int channels = 0;

  [[nodiscard]] KILN_CONSTEXPR int entries() const { return images * parts * channels; }
  [[nodiscard]] KILN_CONSTEXPR int bytes() const {
    return round_up((entries() + images * channels) * kEntryBytes, kLineBytes);
  }
};

// Tiles are numbered with the image slowest, and a CTA takes every `stride`th. Of a series, whose
// statistics are merged in the end, each CTA's tiles go into one slot.
struct Series {
  u32 tiles;
  u32 stride;

  // `count` is of the tiles along each dimension.
  KILN_CONSTEXPR Series(const Index& count, bool per_image, u32 stride)
      : tiles(static_cast<u32>(
            count.with(kChannel, 1).with(kImage, per_image ? 1 : count[kImage]).product())),
        stride(stride) {}

  [[nodiscard]] KILN_CONSTEXPR u32 slots() const { return smaller(tiles, stride); }
};

}  // namespace kiln::device
