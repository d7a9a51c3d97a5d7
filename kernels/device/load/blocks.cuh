#pragma once

#include "device/core/predicated.cuh"
#include "device/load/frame.cuh"

// Fills a box with slots from a tensor whose channels don't come in whole vectors, such as an NCHW
// one. Threads transpose Blocks in their registers, and store whole vectors of channels.
namespace kiln::device {

template <Box kBox, class T>
class TransposingBlock {
  static constexpr int kPixels = kBox.unit()[0];
  static constexpr int kRunBytes = kPixels * sizeof(Word<T>);
  using Pixel = Vector<u32, 4>;

 public:
  static constexpr int kChannels = kCopyBytes / sizeof(T);

  // The channels after the first `count` become zeros.
  KILN_INLINE void load(const T* from, i64 channel_stride, int count) {
#pragma unroll
    for (int i = 0; i < kChannels; ++i, from += channel_stride)
      runs_[i] = load_words_if<kRunBytes>(i < count, from);
  }

  // The first pixel goes to `place`, which may lie before the box's first column.
  //
  // Eight lanes store at once, and spare the banks if their slots differ modulo 8. Their blocks are
  // neighbours, so they take their pixels in different orders.
  KILN_INLINE void store(T* box, const Index& place) const {
    constexpr Slots kSlots = kBox.slots;
    constexpr u32 kColumns = kBox.size[0];
    const u32 order = static_cast<u32>(place[0]) / 8 % kPixels;
    Pixel pixels[kPixels];
#pragma unroll
    for (int i = 0; i < kPixels; ++i) pixels[i] = pixel(i);
#pragma unroll
    for (int bit = 1; bit < kPixels; bit *= 2) {
#pragma unroll
      for (int i = 0; i < kPixels; ++i) {
        if ((i & bit) == 0) swap_if((order & bit) != 0, pixels[i], pixels[i | bit]);
      }
    }
#pragma unroll
    for (int i = 0; i < kPixels; ++i) {
      const u32 column = place[0] + (i ^ order);
      if (column >= kColumns || !kSlots.keep(column)) continue;
      *reinterpret_cast<Pixel*>(locate<kBox>(box, place.with(0, column))) = pixels[i];
    }
  }

 private:
  KILN_INLINE Pixel pixel(int index) const {
    Pixel words;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (sizeof(T) == 4) {
        words[i] = runs_[i][index];
      } else {
        words[i] = __byte_perm(runs_[2 * i][index / 2], runs_[2 * i + 1][index / 2],
                               index % 2 == 0 ? 0x5410 : 0x7632);
      }
    }
    return words;
  }

  static KILN_INLINE void swap_if(bool swap, Pixel& a, Pixel& b) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 first = a[i];
      a[i] = swap ? b[i] : first;
      b[i] = swap ? first : b[i];
    }
  }

  Vector<u32, ceil_div(kRunBytes, 4)> runs_[kChannels];
};

// As load_box(). A thread waits for its loads, so it starts a batch of blocks at a time, and counts
// on the SM's other CTAs to work meanwhile.
template <Box kBox, int kThreads, class T>
KILN_INLINE void load_blocks(T* to, const T* tensor, const Frame& frame, const Index& corner) {
  using Block = TransposingBlock<kBox, T>;
  constexpr Blocks kBlocks(kBox, sizeof(T));
  constexpr int kCount = kBlocks.count.product(), kRounds = ceil_div(kCount, kThreads);
  constexpr int kBatch = ceil_div(kRounds, ceil_div(kRounds, kBlocks.batch));
  // Then one predicate serves a whole block.
  const bool whole = frame.has_whole(Block::kChannels);
  const auto place_of = [](int index) {
    constexpr Blocks kOwn(kBox, sizeof(T));
    return unravel(index, kOwn.count, kBox.along) * kOwn.unit + Index{-kBox.lead};
  };

#pragma unroll 1
  for (int first = opaque(threadIdx.x); first < kCount; first += kBatch * kThreads) {
    Block batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int index = first + i * kThreads;
      const Index place = corner + place_of(index);
      const bool inside = (index < kCount) & frame.contains(place);
      const int left = whole ? Block::kChannels : frame.channels_left(place[kChannel]);
      batch[i].load(tensor + frame.offset(place), frame.strides.channel, inside ? left : 0);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int index = first + i * kThreads;
      if (index >= kCount) break;
      batch[i].store(to, place_of(index));
    }
  }
}

}  // namespace kiln::device
