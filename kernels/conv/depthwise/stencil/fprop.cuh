#pragma once

#include "conv/depthwise/stencil/stencil.cuh"
#include "conv/depthwise/tiles.cuh"
#include "device/store/box_moments.cuh"

namespace kiln::device::depthwise {

// The forward pass and the data gradient. Threads take a tile's runs in turn. If the filter has
// sections, a CTA has one tile and a thread one run, whose accumulators it keeps through them all.
template <class Layer>
class Fprop {
  using In = typename Layer::In;
  using Tiles = depthwise::Tiles<Layer>;
  static constexpr Config kConfig = Layer::kConfig;
  static constexpr int kThreads = kConfig.tiling.threads;
  static constexpr int kColumns = kConfig.run[0], kRows = kConfig.run[1];
  static constexpr int kChannels = kConfig.run[kChannel];
  static constexpr bool kStoresBox = kConfig.dest.size.product() != 0;
  static constexpr int kFilterBytes = kConfig.filter.bytes(4);
  static constexpr int kTableStart = kConfig.shared_bytes(Layer::kShape);
  static constexpr Index kSection = kConfig.tiling.taps(Layer::kShape);
  static constexpr u32 kSections = kConfig.tiling.sections(Layer::kShape).product();
  using Run = Stencil<Layer, kRows, kColumns>;
  using AccTile = typename Run::AccTile;
  static_assert(!kHasStatistics<Layer> || !kStoresBox);
  static_assert(kSections == 1 ||
                (kConfig.tiling.stages == 1 && kConfig.runs(Layer::kShape).product() <= kThreads));
  static_assert(kConfig.by_row || kConfig.tiling.section[1] == 0);

 public:
  KILN_INLINE Fprop(const Params& params, const Shape& shape)
      : params_(params),
        shape_(shape),
        store_(params, shape),
        moments_(params, shared_memory() + kTableStart) {}

  KILN_INLINE void run() const {
    const auto prepare = [&] { load_filter({}); };
    Tiles(params_, shape_).for_each(prepare, [&](const In* stage, const Index& corner, u32 tile) {
      use_tile(stage, corner);
      if constexpr (kHasStatistics<Layer>) {
        constexpr Tiling kTiling = kConfig.tiling;
        __syncthreads();
        moments_.end_tile(
            store_.frame(), corner, tile,
            Series(kTiling.count(shape_), Layer::kStatistics.per_image, params_.slices));
      }
    });
  }

 private:
  static KILN_INLINE float* filter() { return reinterpret_cast<float*>(Tiles::past_stages()); }
  static KILN_INLINE float* results() { return filter() + kFilterBytes / 4; }

  KILN_INLINE void load_filter(const Index& first_tap) const {
    load_box<kConfig.filter, kThreads>(filter(), static_cast<const FilterOf<In>*>(params_.w),
                                       filter_frame(shape_),
                                       first_tap.with(kChannel, Tiles::first_group() * shape_.k));
    commit_copies();
  }

  KILN_INLINE void use_tile(const In* stage, const Index& corner) const {
    constexpr Index kRuns = kConfig.runs(Layer::kShape), kRun = kConfig.run, kTaps = kSection;
    if constexpr (kSections == 1) {
#pragma unroll 1
      for (int index = opaque(threadIdx.x); index < kRuns.product(); index += kThreads) {
        const Index at = unravel(index, kRuns, kConfig.innermost) * kRun;
        AccTile acc = {};
        finish_run(acc, corner, at, [&] { accumulate<kTaps[0]>(acc, stage, at, kTaps); });
      }
    } else {
      const Index at = unravel(threadIdx.x, kRuns, kConfig.innermost) * kRun;
      const bool has_run = threadIdx.x < kRuns.product();
      AccTile acc = {};
      add_sections(acc, stage, corner, at, has_run);
      if (has_run) finish_run(acc, corner, at, [] {});
    }
    if constexpr (kStoresBox) {
      __syncthreads();
      store_.template store_box<kConfig.dest, kThreads>(results(), corner);
    }
  }

  // If the run at `at` exists, calls complete() while the epilogue's terms load, and finishes it.
  template <class Complete>
  KILN_INLINE void finish_run(AccTile& acc, const Index& corner, const Index& at,
                              Complete complete) const {
    constexpr Index kSpacing = kConfig.tiling.spacing;
    const Index place = corner + at * kSpacing;
    if (!tiled_frame(shape_).contains(place)) {
#pragma unroll
      for (int v = 0; kHasStatistics<Layer> && v < kChannels; ++v)
        moments_.skip(at[kImage], part_of(at), at[kChannel] + v);
      return;
    }
    typename Epilogue<Layer>::Terms terms[kChannels];
#pragma unroll
    for (int v = 0; v < kChannels; ++v) terms[v] = store_.epilogue().terms(place[kChannel] + v);
    complete();
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int e = 0; e < kColumns * kChannels; ++e) acc[i][e] = terms[e % kChannels](acc[i][e]);
    }
    if constexpr (kStoresBox) {
      leave_in_box(acc, at);
    } else {
      store(acc, place, at);
    }
  }

  // The last section along an axis may be short. Its missing taps are left out, since zeros in
  // their place would carry a NaN to outputs that don't depend on it.
  KILN_INLINE void add_sections(AccTile& acc, const In* stage, const Index& corner, const Index& at,
                                bool has_run) const {
    constexpr Index kTaps = kSection;
    constexpr int kLastColumns = (Layer::kShape.axes[0].filter - 1) % kTaps[0] + 1;
    // An f32 holds only one section's sum of i8 exactly.
    constexpr int kRow = kColumns * kChannels, kTotals = kSame<In, Int8> ? kRows * kRow : 0;
    int totals[kRows * kRow] = {};
#pragma unroll 1
    for (u32 index = 0; index < kSections; ++index) {
      const Index section = Tiles::section_at(index), first = Tiles::first_tap(section);
      if (index > 0) Tiles(params_, shape_).turn_to(section, corner, [&] { load_filter(first); });
      if (!has_run) continue;
      Index taps;
#pragma unroll
      for (int axis = 0; axis < kAxes; ++axis)
        taps[axis] = smaller(kTaps[axis], shape_.axes[axis].filter - first[axis]);
      if (kLastColumns == kTaps[0] || taps[0] == kTaps[0]) {
        accumulate<kTaps[0]>(acc, stage, at, taps);
      } else {
        accumulate<kLastColumns>(acc, stage, at, taps);
      }
#pragma unroll
      for (int i = 0; i < kTotals; ++i) {
        totals[i] += static_cast<int>(acc[i / kRow][i % kRow]);
        acc[i / kRow][i % kRow] = 0;
      }
    }
#pragma unroll
    for (int i = 0; i < kTotals; ++i) acc[i / kRow][i % kRow] = totals[i];
  }

  // With a channel multiplier, several channels of y share one of x, and dx sums over them.
  template <int kTapColumns>
  KILN_INLINE void accumulate(AccTile& acc, const In* stage, const Index& at,
                              const Index& taps) const {
    constexpr Index kSource = kConfig.source.pitch, kFilter = kConfig.filter.pitch;
    constexpr Reach kDeep = kConfig.tiling.reach(Layer::kShape, 2);
    constexpr int kMembers = Layer::kShape.source_channels();
    const int looped_rows = kConfig.by_row ? taps[1] : 1;
    // Threads of different phases stay together if each goes straight to its own taps.
    constexpr int kTapStep = kDeep.dilation == 1 ? kDeep.down : 1;
    const int first_tap = u32(kDeep.phase + (kTapStep - 1) * at[2]) % kTapStep;
    stage += Run::offset(at);
#pragma unroll 1
    for (int member = 0; member < kMembers; ++member) {
      const int y_channel = at[kChannel] * kMembers + member;
      const int channel = static_cast<u32>(y_channel) / shape_.dest_channels();
#pragma unroll 1
      for (int t = first_tap; t < taps[2]; t += kTapStep) {
        const int plane = kDeep.source(at[2], t);
        if (kDeep.down > 1 && plane < 0) continue;
#pragma unroll 1
        for (int r = 0; r < looped_rows; ++r) {
          multiply<kTapColumns>(acc, stage + kSource.dot({0, 0, plane, channel}),
                                filter() + kFilter.dot({0, r, t, y_channel}), r);
        }
      }
    }
  }

  template <int kTapColumns>
  static KILN_INLINE void multiply(AccTile& acc, const In* sources, const float* taps, int row) {
    Stencil<Layer, kRows, kColumns, kTapColumns>().accumulate(
        acc, sources, row, [&](int r, float* weights) {
          constexpr Box kBox = kConfig.filter;
          read_pixels<kTapColumns, kChannels, kBox.pitch[0]>(weights, taps + r * kBox.pitch[1]);
        });
  }

  // A row of accumulators is cut into vectors, of a pixel's channels or of a channel's columns.
  template <int kVector>
  static KILN_INLINE Index distance_to(int vector) {
    const int element = vector * kVector;
    return {element / kChannels % kColumns, element / kChannels / kColumns, 0, element % kChannels};
  }
  template <int kVector>
  static KILN_INLINE Vector<float, kVector> vector_of(const AccTile& acc, int vector) {
    constexpr int kPerRow = kColumns * kChannels / kVector;
    Vector<float, kVector> values;
#pragma unroll
    for (int e = 0; e < kVector; ++e)
      values[e] = acc[vector / kPerRow][vector % kPerRow * kVector + e];
    return values;
  }

  static KILN_INLINE void leave_in_box(const AccTile& acc, const Index& at) {
    constexpr Index kPitch = kConfig.dest.pitch;
    constexpr int kVector = kConfig.innermost == 0 ? smaller(kColumns & -kColumns, 4) : kChannels;
    float* to = results() + at.dot(kPitch);
#pragma unroll
    for (int i = 0; i < kRows * kColumns * kChannels / kVector; ++i) {
      *reinterpret_cast<Vector<float, kVector>*>(to + distance_to<kVector>(i).dot(kPitch)) =
          vector_of<kVector>(acc, i);
    }
  }

  // The number of a run among those of its image and channels.
  static KILN_INLINE int part_of(const Index& at) {
    constexpr Index kRuns = kConfig.runs(Layer::kShape);
    return (at[2] * kRuns[1] + u32(at[1]) / kRows) * kRuns[0] + u32(at[0]) / kColumns;
  }

  KILN_INLINE void store(const AccTile& acc, const Index& place, const Index& at) const {
    constexpr int kVector = kConfig.store_vector;
    constexpr int kCount = kRows * kColumns * kChannels / kVector;
    constexpr Index kSpacing = kConfig.tiling.spacing;
    Vector<float, kVector> values[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = vector_of<kVector>(acc, i);
    const auto target = [&](int i) {
      const Index distance = distance_to<kVector>(i) * kSpacing;
      return Target{distance, run_reaches<Layer>(shape_, place, distance)};
    };
    store_.store(values, place, target);
    if constexpr (kHasStatistics<Layer>) {
      moments_.template add<kChannels, 1>(values, target, at[kImage], part_of(at),
                                          [&](int v) { return at[kChannel] + v; });
    }
  }

  const Params& params_;
  const Shape& shape_;
  BoxStore<Layer> store_;
  BoxMoments<Layer, kConfig.moments_table(Layer::kShape), kThreads> moments_;
};

}  // namespace kiln::device::depthwise
