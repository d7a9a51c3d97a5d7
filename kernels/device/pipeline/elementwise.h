#pragma once

#include "device/core/shape.h"

// How a pass over one tensor shares it out. Shared by host and device.
//
// A block takes some channels of one slice of one image's pixels, and a thread keeps to its
// channels. So coefficients and sums stay in registers.
namespace kiln::device::elementwise {

struct Mapping {
  // Which way vectors and neighbouring threads run: along the channels, or else along the pixels.
  bool along_channels = true;
  int vector = 1;
  int width = 1;      // threads, across channels
  int height = 256;   // and across pixels
  bool flat = false;  // an image's pixels lie at one stride, in every tensor
  KILN_FIELDS(along_channels, vector, width, height, flat);

  [[nodiscard]] KILN_CONSTEXPR int threads() const { return width * height; }
  [[nodiscard]] KILN_CONSTEXPR int own_channels() const { return along_channels ? vector : 1; }
  [[nodiscard]] KILN_CONSTEXPR int own_pixels() const { return along_channels ? 1 : vector; }
  // The pixels that a block takes at a time.
  [[nodiscard]] KILN_CONSTEXPR int step() const { return height * own_pixels(); }
  [[nodiscard]] KILN_CONSTEXPR int channel_blocks(int channels) const {
    return ceil_div(channels, width * own_channels());
  }
};

// Loads that a thread has in flight.
constexpr int kBatch = 4;

}  // namespace kiln::device::elementwise
