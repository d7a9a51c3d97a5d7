#pragma once

#include "device/core/params.h"
#include "device/store/box_moments.h"

// A depthwise CTA keeps a few groups and goes through tiles of their images. Shared by host and
// device.
namespace kiln::device::depthwise {

// What outputs read along one axis. With the taps in the order of the source, and both positions
// counted from a corner:
//
//   source * down = output * up + tap * dilation - phase
//
// `up` is the stride of a forward pass and `down` that of a data gradient, whose corners are
// multiples of it. The outputs of a filter gradient's reach are those of the forward pass.
struct Reach {
  int taps;
  int up;
  int down;
  int dilation;
  int phase;
  int first;  // the source's corner, when the outputs' is 0

  // Each is negative if there is none.
  [[nodiscard]] KILN_CONSTEXPR int source(int output, int tap) const {
    const int scaled = output * up + tap * dilation - phase;
    return scaled % down == 0 ? scaled / down : -1;
  }
  [[nodiscard]] KILN_CONSTEXPR int tap(int output, int source) const {
    const int scaled = source * down + phase - output * up;
    return scaled % dilation == 0 && scaled < taps * dilation ? scaled / dilation : -1;
  }
  // How far the source's corner moves past `outputs`, and how many sources they read.
  [[nodiscard]] KILN_CONSTEXPR int advance(int outputs) const {
    return static_cast<int>(static_cast<u32>(outputs) / down * up);
  }
  [[nodiscard]] KILN_CONSTEXPR int span(int outputs) const {
    return ((outputs - 1) * up + (taps - 1) * dilation - phase) / down + 1;
  }
};

// A tile is a box of the outputs, whose channels count groups.
struct Tiling {
  Index size;
  // An axis with dilation d and stride 1 is d interleaved convolutions with no dilation. A tile
  // with spacing d belongs to one of them, and so needs no wider a halo than an undilated one.
  Index spacing = ones();
  // A filter that is too large for a tile is cut into sections of so many taps, along the axes
  // where this isn't 0. In a data gradient they are multiples of the stride, so all have the same
  // phases.
  Index section;
  // The source's box starts this many columns early, so that its vectors are aligned.
  int lead = 0;
  int threads = 128;
  int resident = 1;
  int stages = 1;  // with 2, the next tile loads while this one is used
  KILN_FIELDS(size, spacing, section, lead, threads, resident, stages);

  [[nodiscard]] KILN_CONSTEXPR int taps(const Shape& shape, int axis) const {
    return section[axis] == 0 ? shape.axes[axis].filter : section[axis];
  }
  // Of a section, which may be the whole filter.
  [[nodiscard]] KILN_CONSTEXPR Index taps(const Shape& shape) const {
    return {taps(shape, 0), taps(shape, 1), taps(shape, 2), 1, 1};
  }
  [[nodiscard]] KILN_CONSTEXPR Index sections(const Shape& shape) const {
    return Index{shape.axes[0].filter, shape.axes[1].filter, shape.axes[2].filter, 1, 1}.over(
        taps(shape));
  }
  // From the sources of one section to those of the next.
  [[nodiscard]] KILN_CONSTEXPR int section_pitch(const Shape& shape, int axis) const {
    const Axis a = shape.axes[axis];
    return section[axis] * a.dilation / (shape.transposed() ? a.stride : 1);
  }

  // Of the first section.
  [[nodiscard]] KILN_CONSTEXPR Reach reach(const Shape& shape, int axis) const {
    const Axis a = shape.axes[axis];
    const int dilation = a.dilation / spacing[axis];
    if (!shape.transposed()) return {taps(shape, axis), a.stride, 1, dilation, 0, -a.pad};
    const int least = a.pad - (a.filter - 1) * a.dilation;
    const int first = least > 0 ? ceil_div(least, a.stride) : least / a.stride;
    return {taps(shape, axis), 1, a.stride, dilation, first * a.stride - least, first};
  }
  [[nodiscard]] KILN_CONSTEXPR Index count(const Shape& shape) const {
    const auto size_of = [&](int axis) { return static_cast<int>(shape.dest_size(axis)); };
    const Index whole{size_of(0), size_of(1), size_of(2), shape.groups,
                      static_cast<int>(shape.extents.batch)};
    return whole.over(size * spacing) * spacing;
  }
};

}  // namespace kiln::device::depthwise
