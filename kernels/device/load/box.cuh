#pragma once

#include "device/load/blocks.cuh"

// Loads boxes to shared memory from tensors with any strides.
namespace kiln::device {

// The vectors of a box that one thread moves. Each is a constant distance from its first, so a
// step costs a comparison and no arithmetic on addresses.
template <Box kBox, int kThreads>
class BoxShare {
 public:
  static constexpr int kSteps = kBox.steps(kThreads).product();

  KILN_INLINE explicit BoxShare(u32 thread) {
    constexpr Index kLanes = kBox.lanes(kThreads), kUnit = kBox.unit();
    idle_ = kLanes.product() < kThreads && thread >= kLanes.product();
    first_ = unravel(thread, kLanes, kBox.along) * kUnit;
  }

  KILN_INLINE bool idle() const { return idle_; }
  KILN_INLINE Index first() const { return first_; }
  static KILN_INLINE Index distance(int step) {
    constexpr Index kCounts = kBox.steps(kThreads), kStride = kBox.lanes(kThreads) * kBox.unit();
    return unravel(step, kCounts, kBox.along) * kStride;
  }
  // The last step along a dimension may leave some threads out, and slots some columns.
  KILN_INLINE bool takes(const Index& distance) const {
    constexpr Index kSize = kBox.size, kStride = kBox.lanes(kThreads) * kBox.unit();
    const auto within = [&](int dim) {
      const int left = kSize[dim] - distance[dim];
      return (kStride[dim] <= left) | (first_[dim] < left);
    };
    constexpr Slots kSlots = kBox.slots;
    return within(0) & within(1) & within(2) & within(kChannel) & within(kImage) &
           kSlots.keep(first_[0] + distance[0]);
  }

 private:
  Index first_;
  bool idle_;
};

// As load_box(), a vector at a time.
template <Box kBox, int kThreads, class To, class From>
KILN_INLINE void load_vectors(To* to, const From* tensor, const Frame& frame, Index corner) {
  using Share = BoxShare<kBox, kThreads>;
  constexpr Index kPitch = kBox.pitch, kSpacing = kBox.spacing;
  constexpr bool kSwizzled = kBox.has_slots();
  constexpr int kBytes = kBox.vector * sizeof(From);
  // opaque() keeps a loop over tiles from holding every step's predicate in a register. Swizzled
  // addresses cost more to work out again than to keep.
  const Share share(kSwizzled ? threadIdx.x : opaque(threadIdx.x));
  if (share.idle()) return;
  corner = corner + share.first() * kSpacing;
  const From* from = tensor + frame.start(corner);

  if constexpr (kSame<To, From> && kBox.is_async(sizeof(From))) {
#pragma unroll
    for (int step = 0; step < Share::kSteps; ++step) {
      const Index distance = Share::distance(step), spaced = distance * kSpacing;
      if (!share.takes(distance)) continue;
      copy_async<kBytes>(locate<kBox>(to, share.first(), distance),
                         from + frame.distance(corner, spaced), frame.contains(corner + spaced));
    }
  } else {
    using Unit = Choose<(kBytes < 4), Bits<kBytes>, u32>;
    using Units = Vector<Unit, kBytes / sizeof(Unit)>;
    constexpr int kBatch = smaller(+Share::kSteps, kBatchRegisters / ceil_div(kBytes, 4));
#pragma unroll
    for (int done = 0; done < Share::kSteps; done += kBatch) {
      Units batch[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const Index distance = Share::distance(done + i), spaced = distance * kSpacing;
        if (done + i < Share::kSteps && (share.takes(distance) & frame.contains(corner + spaced)))
          batch[i] = *reinterpret_cast<const Units*>(from + frame.distance(corner, spaced));
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const Index distance = Share::distance(done + i);
        if (done + i >= Share::kSteps || !share.takes(distance)) continue;
        To* first = locate<kBox>(to, share.first(), distance);
#pragma unroll
        for (int e = 0; e < kBox.vector; ++e) {
          From element;
          if constexpr (kSame<From, float>) {
            element = __uint_as_float(batch[i][e]);
          } else if constexpr (sizeof(From) == 1) {
            const unsigned char byte = batch[i][e / 4] >> e % 4 * 8;
            memcpy(&element, &byte, 1);
          } else {
            static_assert(sizeof(From) == 2);
            element.bits = batch[i][e / 2] >> e % 2 * 16;
          }
          if constexpr (kSame<To, From>) {
            first[e * kPitch[kBox.along]] = element;
          } else {
            first[e * kPitch[kBox.along]] = widen(element);
          }
        }
      }
    }
  }
}

// Fills the box whose corner is at `corner` of the tensor, with zeros where it sticks out. `To` is
// the tensor's type, or float in a box with no slots. The copies may be asynchronous.
template <Box kBox, int kThreads, class To, class From>
KILN_INLINE void load_box(To* to, const From* tensor, const Frame& frame, const Index& corner) {
  if constexpr (kBox.moves_in_blocks(sizeof(From))) {
    load_blocks<kBox, kThreads>(to, tensor, frame, corner);
  } else {
    load_vectors<kBox, kThreads>(to, tensor, frame, corner);
  }
}

}  // namespace kiln::device
