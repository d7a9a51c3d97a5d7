#pragma once

#include "device/load/box.cuh"
#include "device/load/prologue.cuh"

// The prologue of a source that load_box() brings. It runs in shared memory once the box has
// arrived, so copies stay asynchronous, and each element is transformed once however many taps
// read it.
namespace kiln::device {

// One thread's part of that: its BoxShare, with the coefficients of a vector in registers.
template <class Layer, Box kBox, int kThreads>
class BoxPrologue {
  using In = typename Layer::In;
  using Share = BoxShare<kBox, kThreads>;
  using Elements = Bits<kBox.vector * sizeof(In)>;
  static constexpr int kChannels = kBox.unit()[kChannel];
  static constexpr int kPitch = kBox.pitch[kBox.along];

 public:
  KILN_INLINE BoxPrologue(const Params& params, const Frame& frame, const Index& corner)
      : params_(params), frame_(frame), share_(opaque(threadIdx.x)) {
    constexpr Index kSpacing = kBox.spacing;
    first_ = corner + share_.first() * kSpacing;
    fetch_coefficients(first_);
  }

  KILN_INLINE void apply(In* box) {
    constexpr int kBatch = 4;
    constexpr Index kSpacing = kBox.spacing;
    if (share_.idle()) return;
    // Padding is left as it is, and so stays zero.
    const auto takes = [&](int step) {
      const Index distance = Share::distance(step);
      return step < Share::kSteps &&
             (share_.takes(distance) & frame_.contains(first_ + distance * kSpacing));
    };
    const auto address = [&](int step) {
      return locate<kBox>(box, share_.first(), Share::distance(step));
    };
#pragma unroll
    for (int done = 0; done < Share::kSteps; done += kBatch) {
      Elements batch[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (takes(done + i)) batch[i] = read(address(done + i));
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int step = done + i;
        if (step < Share::kSteps && changes_coefficients(step))
          fetch_coefficients(first_ + Share::distance(step) * kSpacing);
        if (takes(step)) write(address(step), transformed(batch[i]));
      }
    }
  }

 private:
  static KILN_INLINE bool changes_coefficients(int step) {
    if (step == 0) return false;
    const Index now = Share::distance(step), before = Share::distance(step - 1);
    return now[kChannel] != before[kChannel] ||
           (Layer::kPrologue.per_image && now[kImage] != before[kImage]);
  }

  KILN_INLINE void fetch_coefficients(const Index& place) {
    const bool exists =
        frame_.within(kImage, place[kImage]) & frame_.within(kChannel, place[kChannel]);
    const int image = exists ? place[kImage] : 0;
    const int channel = exists ? frame_.channel(place[kChannel]) : 0;
    const int left = exists ? frame_.channels_left(place[kChannel]) : 0;
    channels_ = frame_.has_whole(kChannels) ? kChannels : left;
#pragma unroll
    for (int e = 0; e < kChannels; ++e)
      transforms_[e] = Transform<Layer>(params_, image, channel + (e < channels_ ? e : 0));
  }

  KILN_INLINE Elements transformed(const Elements& elements) const {
    Vector<float, kBox.vector> values = widened<In, kBox.vector>(elements);
#pragma unroll
    for (int e = 0; e < kBox.vector; ++e)
      values[e] = e % kChannels < channels_ ? transforms_[e % kChannels](values[e]) : 0;
    return narrowed<In>(values);
  }

  static KILN_INLINE Elements read(const In* from) {
    if constexpr (kPitch == 1) {
      return *reinterpret_cast<const Elements*>(from);
    } else {
      In apart[kBox.vector];
#pragma unroll
      for (int e = 0; e < kBox.vector; ++e) apart[e] = from[e * kPitch];
      Elements elements;
      memcpy(&elements, apart, sizeof(apart));
      return elements;
    }
  }

  static KILN_INLINE void write(In* to, const Elements& elements) {
    if constexpr (kPitch == 1) {
      *reinterpret_cast<Elements*>(to) = elements;
    } else {
      In apart[kBox.vector];
      memcpy(apart, &elements, sizeof(apart));
#pragma unroll
      for (int e = 0; e < kBox.vector; ++e) to[e * kPitch] = apart[e];
    }
  }

  const Params& params_;
  const Frame& frame_;
  Share share_;
  Index first_;
  Transform<Layer> transforms_[kChannels];
  int channels_;  // of a vector, that exist
};

// Takes the place of wait_copies<kPending>() for a box of the source, with what load_box() was
// given. The whole CTA calls it, and a barrier must follow.
template <class Layer, Box kBox, int kThreads, int kPending>
KILN_INLINE void await_source(typename Layer::In* box, const Params& params, const Frame& frame,
                              const Index& corner) {
  if constexpr (kHasPrologue<Layer>) {
    // A thread takes the vectors that it loaded itself, which needs no barrier. Blocks are shared
    // out in another way.
    constexpr int kBytes = sizeof(typename Layer::In);
    constexpr bool kInBlocks = kBox.moves_in_blocks(kBytes);
    constexpr Box kOwn = kInBlocks ? kBox.by_channels(kBytes).balanced(kThreads) : kBox;
    // The coefficients are on their way during the wait.
    BoxPrologue<Layer, kOwn, kThreads> prologue(params, frame, corner);
    wait_copies<kPending>();
    if constexpr (kInBlocks) __syncthreads();
    prologue.apply(box);
  } else {
    wait_copies<kPending>();
  }
}

}  // namespace kiln::device
