#pragma once

#include "device/core/shape.h"

// Boxes: the parts of tensors that a CTA keeps in shared memory. Shared by host and device.
namespace kiln::device {

constexpr int kCopyBytes = 16;  // the widest access

// The spatial axes come first.
constexpr int kChannel = kAxes;
constexpr int kImage = kAxes + 1;
constexpr int kDims = kAxes + 2;

// A place or a size in a tensor.
struct Index {
  int at[kDims] = {};
  KILN_FIELDS(at);

  KILN_CONSTEXPR int& operator[](int dim) { return at[dim]; }
  KILN_CONSTEXPR int operator[](int dim) const { return at[dim]; }
  KILN_CONSTEXPR Index operator+(const Index& b) const {
    return {at[0] + b[0], at[1] + b[1], at[2] + b[2], at[3] + b[3], at[4] + b[4]};
  }
  KILN_CONSTEXPR Index operator*(const Index& b) const {
    return {at[0] * b[0], at[1] * b[1], at[2] * b[2], at[3] * b[3], at[4] * b[4]};
  }
  [[nodiscard]] KILN_CONSTEXPR Index over(const Index& b) const {
    return {ceil_div(at[0], b[0]), ceil_div(at[1], b[1]), ceil_div(at[2], b[2]),
            ceil_div(at[3], b[3]), ceil_div(at[4], b[4])};
  }
  [[nodiscard]] KILN_CONSTEXPR Index with(int dim, int value) const {
    Index changed = *this;
    changed[dim] = value;
    return changed;
  }
  [[nodiscard]] KILN_CONSTEXPR int dot(const Index& b) const {
    return at[0] * b[0] + at[1] * b[1] + at[2] * b[2] + at[3] * b[3] + at[4] * b[4];
  }
  [[nodiscard]] KILN_CONSTEXPR i64 product() const {
    return i64{at[0]} * at[1] * at[2] * at[3] * at[4];
  }
};

KILN_CONSTEXPR Index ones() { return {1, 1, 1, 1, 1}; }

// The dimension that is `rank`th from the innermost, which is W or the channel.
KILN_CONSTEXPR int dim_at(int rank, int innermost) {
  return innermost == kChannel && rank <= kChannel ? (rank + kChannel) % kImage : rank;
}

// The `index`th place among `sizes`.
KILN_CONSTEXPR Index unravel(u32 index, const Index& sizes, int innermost) {
  const auto digit = [&](u32 size) {
    const u32 value = index % size;
    index /= size;
    return static_cast<int>(value);
  };
  Index place;
  if (innermost == kChannel) place[kChannel] = digit(sizes[kChannel]);
  place[0] = digit(sizes[0]);
  place[1] = digit(sizes[1]);
  place[2] = digit(sizes[2]);
  if (innermost != kChannel) place[kChannel] = digit(sizes[kChannel]);
  place[kImage] = sizes[kImage] == 1 ? 0 : static_cast<int>(index);
  return place;
}

// A tensor's innermost dimension, and the widest vector along it. Elements that come one at a time
// may lie anywhere.
struct Access {
  int along = 0;
  int vector = 1;
  KILN_FIELDS(along, vector);
};

// A row of an NHWC box, arranged so that eight pixels of a strided window lie in different banks.
// Columns are sorted into slots by their residue of the stride, so that those eight are neighbours,
// and each slot's bytes are swizzled.
struct Slots {
  int bytes = 0;             // a power of two
  int granule = kCopyBytes;  // of the swizzle
  int stride = 1;
  int residues = 1;  // that are kept
  int residue_bytes = 0;
  KILN_FIELDS(bytes, granule, stride, residues, residue_bytes);

  [[nodiscard]] KILN_CONSTEXPR bool keep(u32 column) const {
    return static_cast<int>(column % stride) < residues;
  }
  [[nodiscard]] KILN_CONSTEXPR int offset(u32 residue, u32 slot, u32 byte) const {
    const u32 pitch = smaller(bytes, kLineBytes);
    const u32 key = slot * pitch / kLineBytes % (pitch / granule);
    return residue * residue_bytes + slot * bytes + (byte ^ key * granule);
  }
};

// A part of a tensor, as it lies in shared memory. All in elements.
struct Box {
  Index size;
  Index pitch;
  Index spacing = ones();  // of its elements in the tensor
  int along = 0;           // the tensor's innermost dimension
  int vector = 1;          // neighbours along it that move as one
  int lead = 0;            // columns that the first vector has before the box, with slots only
  int most_columns = 0;    // that the threads take at once, if it isn't 0
  Slots slots;             // if they have a size, they replace the pitches within a row
  KILN_FIELDS(size, pitch, spacing, along, vector, lead, most_columns, slots);

  [[nodiscard]] KILN_CONSTEXPR bool has_slots() const { return slots.bytes != 0; }
  [[nodiscard]] KILN_CONSTEXPR Index unit() const { return ones().with(along, vector); }
  // What it takes of shared memory. Whatever follows starts on a line of the banks.
  [[nodiscard]] KILN_CONSTEXPR int bytes(int element_bytes) const {
    if (size.product() == 0) return 0;
    return round_up((size.dot(pitch) - ones().dot(pitch) + 1) * element_bytes, kLineBytes);
  }
  // The vectors that a CTA moves at once, as a smaller box with a thread on each.
  [[nodiscard]] KILN_CONSTEXPR Index lanes(int threads) const {
    Index vectors = size.over(unit());
    // Eight threads reach shared memory at once, and would meet in its banks if they straddled
    // slots.
    if (has_slots() && along == kChannel) vectors[kChannel] = slots.bytes / kCopyBytes;
    Index lanes;
    for (int rank = 0; rank < kDims; ++rank) {
      const int dim = dim_at(rank, along);
      const int most = dim == 0 && most_columns != 0 ? smaller(threads, most_columns) : threads;
      lanes[dim] = rank == 0 ? smaller(vectors[dim], most)
                             : ceil_div(vectors[dim], ceil_div(vectors[dim], most));
      threads /= lanes[dim];
    }
    return lanes;
  }
  [[nodiscard]] KILN_CONSTEXPR Index steps(int threads) const {
    return size.over(unit() * lanes(threads));
  }
  // With its rows cut into as many parts as it takes to need fewest steps.
  [[nodiscard]] KILN_CONSTEXPR Box balanced(int threads) const {
    constexpr int kMostParts = 8;
    Box best = *this, cut = *this;
    i64 least = steps(threads).product();
    for (int parts = 2; parts <= kMostParts; ++parts) {
      cut.most_columns = ceil_div(size[0], unit()[0] * parts);
      const i64 count = cut.steps(threads).product();
      if (count < least) best = cut;
      least = smaller(least, count);
    }
    return best;
  }
  // Whether it has slots, which the tensor doesn't fill in whole vectors of channels. See Blocks.
  [[nodiscard]] KILN_CONSTEXPR bool moves_in_blocks(int element_bytes) const {
    return has_slots() && unit()[kChannel] * element_bytes < kCopyBytes;
  }
  // The same slots, taken in such vectors.
  [[nodiscard]] KILN_CONSTEXPR Box by_channels(int element_bytes) const {
    return {.size = size,
            .pitch = pitch,
            .along = kChannel,
            .vector = kCopyBytes / element_bytes,
            .slots = slots};
  }
  // Whether cp.async can load it. Otherwise it passes through registers, a batch at a time.
  [[nodiscard]] KILN_CONSTEXPR bool is_async(int element_bytes) const {
    return vector * element_bytes >= 4 && (vector == 1 || pitch[along] == 1);
  }
};

// What a thread loads before it waits for any of it.
constexpr int kBatchRegisters = 32;

// The blocks in which a box with slots passes through registers: a vector of pixels, or a single
// one, by kCopyBytes of channels.
struct Blocks {
  Index unit;
  Index count;
  int batch;

  KILN_CONSTEXPR Blocks(const Box& box, int element_bytes)
      : unit(box.unit().with(kChannel, kCopyBytes / element_bytes)),
        count(box.size.with(0, box.lead + box.size[0]).over(unit)),
        batch(kBatchRegisters / 4 / larger(unit[0], 2)) {}
};

}  // namespace kiln::device
