#pragma once

#include "device/core/params.h"
#include "device/core/parts.h"

// How a tensor lies in the workspace. Shared by host and device.
namespace kiln::device::packed {

constexpr int kThreads = 256;

// A spatial axis, cut into windows that may overlap. The default leaves nothing to cut.
struct Cut {
  int windows = 1;
  int step = 1;
  int taps = 1;
  int dilation = 1;
  int pad = 0;
  KILN_FIELDS(windows, step, taps, dilation, pad);

  // The most windows that hold one place. With dilation, each tap is tried.
  [[nodiscard]] KILN_CONSTEXPR int overlap() const {
    return dilation == 1 ? ceil_div(taps, step) : taps;
  }
};

// A copy has eight axes: a window and a tap for each spatial axis, and the tensor's other two.
constexpr int kWindow = 0, kTap = kAxes, kChannel = 2 * kAxes, kOuter = kChannel + 1;
constexpr int kCopyAxes = kOuter + 1;

// An activation or a filter, and its copy. Each spatial axis obeys
//
//   place in the tensor = window * step + tap * dilation - pad
//
// and the copy has zeros where that is outside. It is a matrix whose rows may be padded.
struct Packing {
  int outer = 0;
  int channels = 1;
  int sizes[kAxes] = {1, 1, 1};
  Strides strides;
  bool flip = false;  // places count from the end

  Cut cuts[kAxes];
  int order[kCopyAxes] = {};  // innermost first
  int row_axes = 1;           // how many of those lie along a row
  int groups = 1;             // equal runs of a row's columns, each padded apart
  int width = 1;              // of a run with its padding
  i64 pitch = 1;              // of rows; a run of split values has its parts `width` apart

  // A CTA's threads along a row. The rest lie down the rows.
  int lanes = 1;
  KILN_FIELDS(outer, channels, sizes, strides, flip, cuts, order, row_axes, groups, width, pitch,
              lanes);

  [[nodiscard]] KILN_CONSTEXPR int size(int axis) const {
    if (axis >= kChannel) return axis == kChannel ? channels : outer;
    return axis < kTap ? cuts[axis].windows : cuts[axis - kTap].taps;
  }
  // Of the axes from order[begin] to order[end - 1] together.
  [[nodiscard]] KILN_CONSTEXPR i64 size(int begin, int end) const {
    i64 product = 1;
    for (int i = begin; i < end; ++i) product *= size(order[i]);
    return product;
  }
  [[nodiscard]] KILN_CONSTEXPR i64 columns() const { return size(0, row_axes); }
  [[nodiscard]] KILN_CONSTEXPR i64 rows() const { return size(row_axes, kCopyAxes); }
  [[nodiscard]] KILN_CONSTEXPR i64 stride(int axis) const {
    int i = 0;
    while (order[i] != axis) ++i;
    return i < row_axes ? size(0, i) : pitch * size(row_axes, i);
  }
  // The first of those axes that is longer than 1, or else the last.
  [[nodiscard]] KILN_CONSTEXPR int innermost(int begin, int end) const {
    while (begin + 1 < end && size(order[begin]) == 1) ++begin;
    return order[begin];
  }
};

// A matrix with a thread on each element, in tiles of kThreads.
struct Grid {
  i64 rows;
  int across;
  int lanes;

  [[nodiscard]] KILN_CONSTEXPR int tiles_across() const { return ceil_div(across, lanes); }
  [[nodiscard]] KILN_CONSTEXPR i64 tiles() const {
    return ceil_div<i64>(rows, kThreads / lanes) * tiles_across();
  }
  [[nodiscard]] KILN_CONSTEXPR u32 row(u32 tile, u32 thread) const {
    return tile / tiles_across() * (kThreads / lanes) + thread / lanes;
  }
  [[nodiscard]] KILN_CONSTEXPR u32 column(u32 tile, u32 thread) const {
    return tile % tiles_across() * lanes + thread % lanes;
  }
};

// Six of the nine products of two values' parts reach f32's last bit, so for an fprop each value is
// written six times. Scaling by kSplitScale first keeps the last bit of even
// a subnormal value within bf16's range.
constexpr int kProducts = 6;
constexpr float kSplitScale = 0x1p16F;

}  // namespace kiln::device::packed

namespace kiln::device::pack {

struct Config {
  packed::Packing source;
  packed::Packing other;  // the filter, or dy in a filter gradient
  KILN_FIELDS(source, other);
};

struct Params {
  device::Params common;
  void* source_copy = nullptr;
  void* other_copy = nullptr;
};

// A thread writes `vector` elements of the copy.
KILN_CONSTEXPR packed::Grid grid_of(const packed::Packing& packing, int vector) {
  return {packing.rows(), packing.groups * packing.width / vector, packing.lanes};
}

}  // namespace kiln::device::pack

namespace kiln::device::unpack {

// A thread finishes this many channels of one pixel, or of one tap of a filter.
constexpr int kOwn = 4;

struct Config {
  packed::Packing sums;
  bool stores_vectors = false;
  bool is_split = false;
  bool repairs = false;
  KILN_FIELDS(sums, stores_vectors, is_split, repairs);
};

struct Params {
  device::Params common;
  const void* sums = nullptr;
};

KILN_CONSTEXPR packed::Grid grid_of(const packed::Packing& packing) {
  return {i64{packing.outer} * packing.sizes[0] * packing.sizes[1] * packing.sizes[2],
          ceil_div(packing.channels, +kOwn), packing.lanes};
}

}  // namespace kiln::device::unpack
