#pragma once

#include "device/core/extent.cuh"
#include "device/core/resampling.h"

// Upsampling and padding put a pixel of x in several places. A place counts from the first pixel of
// the upsampled x, so those in the low padding are negative.
namespace kiln::device {

// The pixel of x at a place. Padding with zeros has none, and gives one outside x.
template <class Int>
KILN_INLINE Int pixel_at(const Shape& shape, int axis, Int place) {
  const Int factor = shape.axes[axis].upsample, size = shape.extents.x[axis] * factor;
  if (shape.padding == Padding::kReflect) {
    place = place < 0 ? -place : place >= size ? size - 2 - (place - size) : place;
  } else if (shape.padding == Padding::kReplicate) {
    place = place < 0 ? 0 : place >= size ? size - 1 : place;
  } else if (shape.padding == Padding::kCircular) {
    place = place < 0 ? place + size : place >= size ? place - size : place;
  }
  return factor > 1 && place < 0 ? -1 : place / factor;
}

// The places of a pixel on one axis: a run in the low padding, its own, and one in the high.
template <class Int>
struct Places {
  Int begin[3];
  Int count[3];

  KILN_INLINE Int size() const { return count[0] + count[1] + count[2]; }
  KILN_INLINE Int operator[](Int i) const {
    if (i < count[0]) return begin[0] + i;
    return i - count[0] < count[1] ? begin[1] + (i - count[0])
                                   : begin[2] + (i - count[0] - count[1]);
  }
};

// Only those that some window reaches.
template <class Int>
KILN_INLINE Places<Int> places_of(const Shape& shape, int axis, Int pixel) {
  const Axis a = shape.axes[axis];
  const Int size = shape.extents.x[axis] * a.upsample;
  const Int first = pixel * a.upsample, last = first + a.upsample - 1;
  const Int lowest = -a.pad, limit = lowest + reached(shape, axis);
  Places<Int> places{};
  const auto set = [&](int run, Int from, Int to, Int least, Int end) {
    places.begin[run] = larger(from, least);
    places.count[run] = larger<Int>(smaller(to + 1, smaller(end, limit)) - places.begin[run], 0);
  };
  set(1, first, last, 0, size);
  if (shape.padding == Padding::kReflect) {
    set(0, -last, -first, lowest, 0);
    set(2, size - 2 - (last - size), size - 2 - (first - size), size, limit);
  } else if (shape.padding == Padding::kReplicate) {
    if (first == 0) set(0, lowest, -1, lowest, 0);
    if (last == size - 1) set(2, size, limit - 1, size, limit);
  } else if (shape.padding == Padding::kCircular) {
    set(0, first - size, last - size, lowest, 0);
    set(2, first + size, last + size, size, limit);
  }
  return places;
}

// Calls use(place) for each place of a pixel of x, in a fixed order.
template <class Int, class Use>
KILN_INLINE void for_each_place(const Shape& shape, const Point<Int>& pixel, Use use) {
  const Places<Int> w = places_of(shape, 0, pixel.at[0]), h = places_of(shape, 1, pixel.at[1]),
                    d = places_of(shape, 2, pixel.at[2]);
#pragma unroll 1
  for (Int k = 0; k < d.size(); ++k) {
#pragma unroll 1
    for (Int j = 0; j < h.size(); ++j) {
#pragma unroll 1
      for (Int i = 0; i < w.size(); ++i) use(Point<Int>{pixel.outer, {w[i], h[j], d[k]}});
    }
  }
}

}  // namespace kiln::device
