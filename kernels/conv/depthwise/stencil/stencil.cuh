#pragma once

#include "conv/depthwise/stencil/config.h"
#include "device/core/predicated.cuh"
#include "device/core/sequence.cuh"

namespace kiln::device::depthwise {

// Whether the output at `distance` from a run's first, which exists, does too. That takes no
// comparison along an axis that runs divide.
template <class Layer>
KILN_INLINE bool run_reaches(const Shape& shape, const Index& first, const Index& distance) {
  constexpr Index kWhole = Layer::kConfig.run * Layer::kConfig.tiling.spacing;
  constexpr i64 kSize[] = {Layer::kShape.dest_size(0), Layer::kShape.dest_size(1)};
  const auto within = [&](int axis) {
    return distance[axis] == 0 || (kSize[axis] != kRuntime && kSize[axis] % kWhole[axis] == 0) ||
           first[axis] + distance[axis] < static_cast<int>(shape.dest_size(axis));
  };
  return within(0) & within(1);
}

// kCount pixels of kChannels each, from a row of a box. Pixels of one channel that lie side by side
// are read kVector at a time, and start kLead past `from`, which is aligned for that.
template <int kCount, int kChannels, int kPitch, int kVector = 1, int kLead = 0, class T>
KILN_INLINE void read_pixels(float* pixels, const T* from) {
  static_assert((kChannels == 1 && kPitch == 1) || (kVector == 1 && kLead == 0));
  constexpr int kWidth = kVector * kChannels;
#pragma unroll
  for (int first = kLead / kVector * kVector; first < kLead + kCount; first += kVector) {
    const auto values = widened<T, kWidth>(
        *reinterpret_cast<const Bits<kWidth * sizeof(T)>*>(from + first * kPitch));
#pragma unroll
    for (int e = 0; e < kWidth; ++e) {
      const int i = (first - kLead) * kChannels + e;
      if (i >= 0 && i < kCount * kChannels) pixels[i] = values[e];
    }
  }
}

// A product of a source and a factor, and the sum that it joins. An fprop's accumulators are those
// of outputs and its factors are taps; in a filter gradient it is the other way round.
struct Term {
  int source = 0;
  int factor = 0;
  int sum = 0;
  bool new_source = true;  // no term before it has the same
  bool new_factor = true;
};

// The terms along one axis of a run and the first kTaps taps, in the order of their sources.
template <class Layer, int kAxis, int kOutputs,
          int kTaps = Layer::kConfig.tiling.taps(Layer::kShape, kAxis)>
struct Terms {
  Term list[kOutputs * kTaps];
  int count = 0;

  KILN_CONSTEXPR Terms() {
    constexpr Config kConfig = Layer::kConfig;
    constexpr Shape kShape = Layer::kShape;
    constexpr bool kFprop = kShape.pass != Pass::kBackwardFilter;
    bool seen[kOutputs + kTaps] = {};
    kConfig.for_each_meeting(kShape, kAxis, kOutputs, true, [&](const Meeting& m) {
      if (m.tap >= kTaps) return;
      const int factor = kFprop ? m.tap : m.output;
      list[count++] = {m.source, factor, kFprop ? m.output : m.tap, m.is_first, !seen[factor]};
      seen[factor] = true;
    });
  }
};

// The products of a run of kRows by kColumns outputs, for every pass. It is all straight-line code,
// which reads and widens each source and factor once, shortly before their first use. A
// filter's last section may have fewer columns of taps than the others.
template <class Layer, int kRows, int kColumns,
          int kTapColumns = Layer::kConfig.tiling.taps(Layer::kShape, 0)>
class Stencil {
  using In = typename Layer::In;
  static constexpr Config kConfig = Layer::kConfig;
  static constexpr bool kFprop = Layer::kShape.pass != Pass::kBackwardFilter;
  static constexpr int kChannels = kConfig.run[kChannel];
  static constexpr int kFilterRows = kConfig.unrolled_rows(Layer::kShape);
  static constexpr int kRowPitch = kConfig.source.pitch[1];
  static constexpr Reach kAcross = kConfig.tiling.reach(Layer::kShape, 0);
  static constexpr Reach kDown = kConfig.tiling.reach(Layer::kShape, 1);
  static constexpr int kSpan = kAcross.span(kColumns);
  using Outputs = float[kRows][kColumns * kChannels];
  using Taps = float[kFilterRows][kAcross.taps * kChannels];

 public:
  using AccTile = Choose<kFprop, Outputs, Taps>;

  // Where the sources of the run at `at` of the tile start, but for their channel and plane.
  static KILN_INLINE int offset(const Index& at) {
    constexpr Reach kReach[] = {kAcross, kDown};
    constexpr Index kPitch = kConfig.source.pitch;
    return kPitch.dot({kReach[0].advance(at[0]), kReach[1].advance(at[1]), 0, 0, at[kImage]});
  }

  // read(i, row) reads row `i` of the factors. `filter_row` is the one to use if they aren't
  // unrolled.
  template <class Read>
  KILN_INLINE void accumulate(AccTile& acc, const In* corner, int filter_row, Read read) {
    if constexpr (kConfig.by_row) {
      constexpr Reach kReach = kDown;
      if constexpr (kFprop) read(0, factors_[0]);
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const int source = kReach.source(i, filter_row);
        if (kReach.down > 1 && source < 0) continue;
        if constexpr (!kFprop) read(i, factors_[0]);
        read_sources(corner + source * kRowPitch);
        add_row(acc[kFprop ? i : 0], factors_[0], RowIndices());
      }
    } else {
      add_rows(acc, corner, read, typename Counted<kDownward.count>::Type());
    }
  }

 private:
  static constexpr Terms<Layer, 1, kRows> kDownward{};
  static constexpr Terms<Layer, 0, kColumns, kTapColumns> kSideways{};
  // Of a row's product `kIndex`, for which the channel runs fastest.
  template <int kIndex, int Term::* kPart>
  static constexpr int kElement =
      kSideways.list[kIndex / kChannels].*kPart * kChannels + kIndex % kChannels;
  using RowIndices = typename Counted<kSideways.count * kChannels>::Type;

  template <class Read, int... kIndices>
  KILN_INLINE void add_rows(AccTile& acc, const In* corner, Read read, Sequence<kIndices...>) {
    (add_row_term<kDownward.list[kIndices]>(acc, corner, read), ...);
  }

  template <Term kTerm, class Read>
  KILN_INLINE void add_row_term(AccTile& acc, const In* corner, Read read) {
    constexpr Term kAt = kTerm;
    if constexpr (kAt.new_factor) read(kAt.factor, factors_[kAt.factor]);
    if constexpr (kAt.new_source) read_sources(corner + kAt.source * kRowPitch);
    add_row(acc[kAt.sum], factors_[kAt.factor], RowIndices());
  }

  template <int... kIndices>
  KILN_INLINE void add_row(float* acc, const float* factors, Sequence<kIndices...>) const {
    ((acc[kElement<kIndices, &Term::sum>] +=
      sources_[kElement<kIndices, &Term::source>] * factors[kElement<kIndices, &Term::factor>]),
     ...);
  }

  KILN_INLINE void read_sources(const In* from) {
    constexpr int kVector = kConfig.read_vector(kAcross.advance(kColumns));
    read_pixels<kSpan, kChannels, kConfig.source.pitch[0], kVector, kConfig.tiling.lead>(sources_,
                                                                                         from);
  }

  float sources_[kSpan * kChannels];
  Choose<kFprop, Taps, Outputs> factors_;
};

}  // namespace kiln::device::depthwise
