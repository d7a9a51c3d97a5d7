#pragma once

#include "conv/depthwise/stencil/stencil.cuh"
#include "conv/depthwise/tiles.cuh"

namespace kiln::device::depthwise {

// A thread keeps the accumulators of one part of the filter, for its channels, through all of the
// CTA's tiles. The threads that have the same accumulators take different runs, and add them up at
// the end.
template <class Layer>
class Wgrad {
  using In = typename Layer::In;
  using Tiles = depthwise::Tiles<Layer>;
  static constexpr Config kConfig = Layer::kConfig;
  static constexpr int kColumns = kConfig.run[0], kRows = kConfig.run[1];
  static constexpr int kChannels = kConfig.run[kChannel];
  static constexpr Index kSection = kConfig.tiling.taps(Layer::kShape);
  static constexpr int kWidth = kSection[0];
  static constexpr int kTaps = kConfig.unrolled_taps(Layer::kShape);
  static constexpr int kLoopedRows = kConfig.by_row ? kSection[1] : 1;
  static constexpr int kParts = kSection.product() / kTaps;
  static constexpr int kLanes = kConfig.runs(Layer::kShape)[kChannel];
  static constexpr int kSlots = kConfig.slots;
  // How far apart threads are.
  static constexpr int kLaneStep = kConfig.innermost == kChannel ? 1 : kSlots;
  static constexpr int kSlotStep = kConfig.innermost == kChannel ? kLanes : 1;
  static constexpr int kPartStep = kLanes * kSlots;

 public:
  KILN_INLINE Wgrad(const Params& params, const Shape& shape)
      : tiles_(params, shape), shape_(shape) {}

  KILN_INLINE void run() {
    tiles_.for_each([] {},
                    [&](const In* stage, const Index& corner, u32) { use_tile(stage, corner); });
    __syncthreads();
    add_slots();
  }

 private:
  KILN_INLINE void use_tile(const In* stage, const Index& corner) {
    constexpr Index kRuns = kConfig.runs(Layer::kShape).with(kChannel, 1), kRun = kConfig.run;
    constexpr Index kX = kConfig.source.pitch, kDy = kConfig.dest.pitch;
    constexpr Index kSpacing = kConfig.tiling.spacing;
    constexpr Reach kDeep = kConfig.tiling.reach(Layer::kShape, 2);
    const u32 thread = opaque(threadIdx.x);
    if (thread >= kParts * kPartStep) return;
    const u32 part = kParts == 1 ? 0 : thread / kPartStep;
    const u32 channel = thread / kLaneStep % kLanes * kChannels;
#pragma unroll 1
    for (int index = thread / kSlotStep % kSlots; index < kRuns.product(); index += kSlots) {
      const Index at = (unravel(index, kRuns, 0) * kRun).with(kChannel, channel);
      const Index place = corner + at * kSpacing;
      if (!tiled_frame(shape_).contains(place)) continue;
      const In* x =
          stage + Stencil<Layer, kRows, kColumns>::offset(at) +
          kX.dot({0, 0, kDeep.source(at[2], part / kLoopedRows), int(channel / shape_.k)});
      const In* dy = Tiles::dy_of(stage) + at.dot(kDy);
      const auto exists = [&](const Index& step) {
        return run_reaches<Layer>(shape_, place, step * kSpacing);
      };
      if (exists({kColumns - 1, kRows - 1})) {
        multiply<kRows, kColumns>(x, dy, part % kLoopedRows);
        continue;
      }
      // The zeros past dy's edge would carry a NaN in x to taps that don't depend on it.
#pragma unroll 1
      for (int i = 0; i < kRows && exists({0, i}); ++i) {
#pragma unroll 1
        for (int j = 0; j < kColumns && exists({j, 0}); ++j) {
          multiply<1, 1>(x + Stencil<Layer, 1, 1>::offset({j, i}), dy + kDy.dot({j, i}),
                         part % kLoopedRows);
        }
      }
    }
  }

  template <int kHigh, int kWide>
  KILN_INLINE void multiply(const In* x, const In* dy, int row) {
    Stencil<Layer, kHigh, kWide>().accumulate(acc_, x, row, [&](int i, float* factors) {
      constexpr Index kPitch = kConfig.dest.pitch;
      read_pixels<kWide, kChannels, kPitch[0], kConfig.read_vector(kWide)>(factors,
                                                                           dy + i * kPitch[1]);
    });
  }

  KILN_INLINE void add_slots() const {
    constexpr int kPitch = kConfig.acc_pitch();
    constexpr Index kFilter = kSection.with(kChannel, kLanes * kChannels);
    const Index first =
        Tiles::first_tap(Tiles::own_section()).with(kChannel, Tiles::first_group() * shape_.k);
    float* rows = reinterpret_cast<float*>(shared_memory());
#pragma unroll
    for (int i = 0; i < kChannels * kTaps; ++i)
      rows[i * kPitch + threadIdx.x] = acc_[i % kTaps / kWidth][i % kWidth * kChannels + i / kTaps];
    __syncthreads();

#pragma unroll 1
    for (u32 index = threadIdx.x; index < kFilter.product(); index += kConfig.tiling.threads) {
      const u32 tap = index % (kParts * kTaps), channel = index / (kParts * kTaps);
      const float* from = rows + (channel % kChannels * kTaps + tap % kTaps) * kPitch +
                          tap / kTaps * kPartStep + channel / kChannels * kLaneStep;
      float sum = 0;
#pragma unroll 16
      for (int slot = 0; slot < kSlots; ++slot) sum += from[slot * kSlotStep];
      tiles_.store_tap(first + unravel(index, kFilter, 0), sum);
    }
  }

  Tiles tiles_;
  const Shape& shape_;
  typename Stencil<Layer, 1, 1>::AccTile acc_ = {};
};

}  // namespace kiln::device::depthwise
