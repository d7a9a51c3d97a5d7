#pragma once

#include "device/params.h"

namespace kiln::device::fft {

constexpr int kThreads = 256;

struct Config {
  int radix = 32;  // points of each thread
  int partitions = 1;
  int partition_taps = 1;
  bool makes_spectrum = false;  // this is the launch that transforms the filter

  [[nodiscard]] KILN_CONSTEXPR int size() const { return radix * kThreads; }
  // Of each block; the rest wrap around.
  [[nodiscard]] KILN_CONSTEXPR int outputs() const { return size() - partition_taps + 1; }
  // A thread needs about four registers for each point, and two more to add up partitions.
  [[nodiscard]] KILN_CONSTEXPR int resident() const {
    return partitions > 1 ? 1 : radix == 16 ? 3 : 2;
  }
  // Rows of 16 points are padded to 17, and one more row of 256 holds twiddle factors.
  [[nodiscard]] KILN_CONSTEXPR int shared_bytes() const { return (radix * 16 * 17 + 256) * 8; }
};

struct Params {
  device::Params common;
  void* spectra = nullptr;  // [channel][partition][size] complex numbers, in the kernel's own order
};

// Of one channel, over all images.
KILN_CONSTEXPR i64 count_blocks(const Shape& shape, const Config& config) {
  return shape.extents.batch * ceil_div<i64>(shape.dest_size(0), config.outputs());
}

}  // namespace kiln::device::fft
