#pragma once

#include "device/core/extent.cuh"
#include "device/core/params.h"
#include "device/core/ptx.cuh"
#include "device/load/box.h"

// Where the places of a box are in global memory.
namespace kiln::device {

// A kernel may take channels in bundles, and pad each. Its places then count the padding too.
struct Bundles {
  int channels = 1;
  int padded = 1;
};

// A tensor's sizes, and where its elements are.
struct Frame {
  Index size;
  Strides strides;
  Bundles bundles;
  i64 base = 0;

  KILN_INLINE bool has_gaps() const { return bundles.padded != bundles.channels; }
  // The tensor's own number for a place's channel.
  KILN_INLINE int channel(u32 padded) const {
    if (!has_gaps()) return padded;
    return padded / bundles.padded * bundles.channels + padded % bundles.padded;
  }
  // How many channels exist from there on, in the same bundle. May be negative.
  KILN_INLINE int channels_left(u32 padded) const {
    const int left = size[kChannel] - channel(padded);
    return has_gaps() ? smaller<int>(left, bundles.channels - padded % bundles.padded) : left;
  }
  // Whether no vector of so many channels runs past the last of a bundle.
  KILN_INLINE bool has_whole(int vector) const {
    return size[kChannel] % vector == 0 && (!has_gaps() || bundles.channels % vector == 0);
  }

  // Of a step that stays within a bundle.
  KILN_INLINE i64 distance(const Index& step) const {
    return step[0] * strides.spatial[0] + step[1] * strides.spatial[1] +
           step[2] * strides.spatial[2] + step[kChannel] * strides.channel +
           step[kImage] * strides.outer;
  }
  // Of any step from `place`.
  KILN_INLINE i64 distance(const Index& place, const Index& step) const {
    const int from = place[kChannel];
    return distance(step.with(kChannel, channel(from + step[kChannel]) - channel(from)));
  }
  KILN_INLINE i64 offset(const Index& place) const {
    return base + distance(place.with(kChannel, channel(place[kChannel])));
  }
  // The same, hidden as opaque() would, so that distances from it stay in the instructions.
  KILN_INLINE i64 start(const Index& place) const {
    i64 value = offset(place);
    asm("" : "+l"(value));
    return value;
  }

  KILN_INLINE bool within(int dim, int at) const {
    if (dim == kChannel && has_gaps()) return channels_left(at) > 0;
    return static_cast<u32>(at) < static_cast<u32>(size[dim]);
  }
  KILN_INLINE bool contains(const Index& place) const {
    return within(kImage, place[kImage]) & within(kChannel, place[kChannel]) & within(2, place[2]) &
           within(0, place[0]) & within(1, place[1]);
  }
};

KILN_INLINE Point<int> pixel_of(const Index& place) {
  return {place[kImage], {place[0], place[1], place[2]}};
}

KILN_INLINE Frame source_frame(const Shape& shape, Bundles bundles = {}) {
  return {{int(shape.source_size(0)), int(shape.source_size(1)), int(shape.source_size(2)),
           shape.groups * shape.source_channels(), int(shape.extents.batch)},
          shape.source_strides(),
          bundles};
}

// What tiles cut up: dx for the data gradient, and otherwise y or dy.
KILN_INLINE Frame tiled_frame(const Shape& shape, Bundles bundles = {}) {
  return {{int(shape.dest_size(0)), int(shape.dest_size(1)), int(shape.dest_size(2)),
           shape.groups * shape.dest_channels(), int(shape.extents.batch)},
          shape.transposed() ? shape.extents.x_strides : shape.extents.y_strides,
          bundles};
}

// The place that is `distance` from `first` in a box. A constant distance costs little or nothing.
template <Box kBox, class T>
KILN_INLINE T* locate(T* box, const Index& first, const Index& distance = {}) {
  if constexpr (kBox.has_slots()) {
    constexpr Slots kSlots = kBox.slots;
    constexpr Index kPitch = kBox.pitch.with(0, 0).with(kChannel, 0);
    constexpr u32 kPeriod = 8 * kSlots.stride;  // of the swizzle
    const u32 column = first[0] + distance[0] % kPeriod;
    const int bytes = kSlots.offset(column % kSlots.stride, column / kSlots.stride,
                                    (first[kChannel] + distance[kChannel]) * sizeof(T));
    using Byte = Choose<kSame<T, const T>, const char, char>;
    Byte* row = reinterpret_cast<Byte*>(box + first.dot(kPitch) + distance.dot(kPitch));
    return reinterpret_cast<T*>(row + bytes + distance[0] / kPeriod * 8 * kSlots.bytes);
  } else {
    constexpr Index kPitch = kBox.pitch;
    return box + first.dot(kPitch) + distance.dot(kPitch);
  }
}

}  // namespace kiln::device
