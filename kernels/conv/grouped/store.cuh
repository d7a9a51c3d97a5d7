#pragma once

#include "conv/grouped/filter.cuh"
#include "device/load/direct_sum.cuh"
#include "device/store/box.cuh"
#include "device/store/box_moments.cuh"

namespace kiln::device::grouped {

// Finishes a warp's accumulators and stores them. A lane has some channels of one column of each of
// two strips. In a strided data gradient each position there is a block of pixels, one for each
// phase. Pixels are numbered down first.
//
// A warp holds as little as a sector of each pixel, or half a sector of each row, and the L2 takes
// a request for each. So a tile's results may be put together in shared memory first.
template <class Layer>
class Store {
  using Out = typename Layer::Out;
  static constexpr FpropConfig kConfig = Layer::kConfig;
  static constexpr int kColumns = walk_of(Layer::kShape, 0).phases;
  static constexpr int kPhasesDown = walk_of(Layer::kShape, 1).phases;
  static constexpr int kRows = kConfig.cta.tile.rows * kPhasesDown, kPixels = kColumns * kRows;
  static constexpr int kChannels = 2 * kConfig.fragments;  // of a lane
  static constexpr int kVector = kConfig.cta.store_vector, kValues = kPixels * kChannels;
  static constexpr u32 kRoles = kConfig.roles(), kThreads = 32 * kConfig.warps();
  static constexpr Box kBox = kConfig.staging_box(Layer::kShape).balanced(kThreads);
  static constexpr int kPadded = kConfig.dest_blocks(Layer::kShape) * kConfig.parts * kChannels * 4;
  using Values = Vector<float, kVector>[kValues / kVector];
  static constexpr int kStagingBytes = kConfig.staging_bytes(Layer::kShape);
  static constexpr MomentsTable kTable = kConfig.moments_table();

 public:
  // Of shared memory: the staging, and then the table of statistics.
  static constexpr int kBytes = kStagingBytes + (kHasStatistics<Layer> ? kTable.bytes() : 0);
  using AccTile = float[kColumns][kRows][kConfig.fragments][4];

  KILN_INLINE Store(const Params& params, const Shape& shape, char* staging, int slab, u32 warp)
      : params_(params),
        shape_(shape),
        store_(params, shape, {kConfig.cta.packed * shape.dest_channels(), kPadded}),
        staging_(reinterpret_cast<Out*>(staging)),
        moments_(params, staging + kStagingBytes),
        slab_(slab),
        warp_(warp) {}

  KILN_INLINE void prefetch(const Index& tile) const {
    if (!Layer::kEpilogue.residual || !store_.epilogue().reads_z()) return;
    const Index place = corner_of(tile) + first_of(lane_index() / 16, lane_index() % 8, 0);
#pragma unroll 1
    for (u32 pixel = lane_index() / 8 % 2; pixel < kPixels; pixel += 2)
      store_.prefetch_z(place + distance(pixel * kChannels));
  }

  // The whole CTA calls this, with a barrier between calls.
  KILN_INLINE void operator()(AccTile& acc, const Index& tile) const {
    if constexpr (kConfig.cta.packed > 1) repair(acc, tile);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Values own;
#pragma unroll
      for (int i = 0; i < kValues; ++i) own[i / kVector][i % kVector] = value(acc, half, i);
      const Index first = first_of(half, lane_index() / 4, lane_index() % 4);
      finish(own, corner_of(tile) + first, first, half);
    }
    if constexpr (kConfig.staging != Staging::kNone) {
      __syncthreads();
      store_.template copy_box<kBox, kThreads>(staging_, corner_of(tile));
    }
  }

  // Follows that call, in a CTA that takes every `stride`th tile.
  KILN_INLINE void merge_moments(const Cover& cover, int tile, int stride) const {
    if constexpr (kConfig.staging == Staging::kNone) __syncthreads();
    moments_.end_tile(store_.frame(), corner_of(cover.corner(tile)), tile,
                      Series(cover.count, Layer::kStatistics.per_image, stride));
  }

 private:
  // The lane's `i`th in one of its strips.
  static KILN_INLINE float& value(AccTile& acc, int half, int i) {
    const int pixel = i / kChannels, index = i % kChannels;
    return acc[pixel / kRows][pixel % kRows][index / 2][2 * half + index % 2];
  }
  static KILN_INLINE Index in_pixels(const Index& positions) {
    return positions * Index{kColumns, kPhasesDown, 1, 1, 1};
  }
  KILN_INLINE Index corner_of(const Index& tile) const {
    return in_pixels(tile).with(kChannel, slab_ * kRoles * kChannels * 4);
  }
  // Within the tile, the first output of the lane that is `quarter`th of a column's four.
  KILN_INLINE Index first_of(int half, int column, int quarter) const {
    constexpr Tile kTile = kConfig.cta.tile;
    return in_pixels(kTile.strip(warp_ / kRoles * 2 + half) + Index{column})
        .with(kChannel, warp_ % kRoles * kChannels * 4 + quarter * Role<Layer>::kRun);
  }
  // From there to the lane's `i`th.
  static KILN_INLINE Index distance(u32 i) {
    constexpr Tile kTile = kConfig.cta.tile;
    const Index down = kTile.step(0, i / kChannels % kRows);
    return {down[0] * kColumns + int(i / kChannels / kRows), down[1], 0,
            Role<Layer>::distance(i % kChannels)};
  }

  // The zeros between a bundle's groups turn one group's NaN or infinity into a NaN in all. That is
  // rare, so a lane that sees one works out its accumulators again, slowly.
  KILN_INLINE void repair(AccTile& acc, const Index& tile) const {
    bool has_nan = false;
#pragma unroll
    for (int i = 0; i < 2 * kValues; ++i) has_nan |= isnan(value(acc, i / kValues, i % kValues));
    if (!has_nan) return;
#pragma unroll 1
    for (u32 i = 0; i < 2 * kValues; ++i) {
      const Index at = corner_of(tile) + first_of(i / kValues, lane_index() / 4, lane_index() % 4) +
                       distance(i % kValues);
      if (!store_.frame().contains(at)) continue;
      const float sum = fprop_sum<Layer, true>(params_, shape_,
                                               store_.frame().channel(at[kChannel]), pixel_of(at));
#pragma unroll
      for (int j = 0; j < 2 * kValues; ++j) {
        float& own = value(acc, j / kValues, j % kValues);
        own = i == j ? sum : own;
      }
    }
  }

  KILN_INLINE void finish(Values& own, const Index& place, const Index& within, int half) const {
    const Frame& frame = store_.frame();
#pragma unroll
    for (int index = 0; index < kChannels; ++index) {
      const int step = Role<Layer>::distance(index);
      const bool exists = frame.within(kChannel, place[kChannel] + step);
      const auto terms =
          store_.epilogue().terms(exists ? frame.channel(place[kChannel]) + step : 0);
#pragma unroll
      for (int i = index; i < kValues; i += kChannels) {
        float& sum = own[i / kVector][i % kVector];
        sum = terms(sum);
      }
    }
    const auto target = [&](int i) {
      return Target{distance(i * kVector), frame.contains(place + distance(i * kVector))};
    };
    if constexpr (kConfig.staging == Staging::kNone) {
      store_.store(own, place, target);
    } else {
      using Results = Bits<kVector * sizeof(Out)>;
      store_.finish(own, place, target, [&](int i, const Results& bits) {
        *reinterpret_cast<Results*>(locate<kBox>(staging_, within, distance(i * kVector))) = bits;
      });
    }
    if constexpr (kHasStatistics<Layer>) {
      constexpr Tile kTile = kConfig.cta.tile;
      moments_.template add<kChannels, kStripWidth>(
          own, target, within[kImage], kTile.within_image(warp_ / kRoles * 2 + half),
          [&](int index) { return within[kChannel] + Role<Layer>::distance(index); });
    }
  }

  const Params& params_;
  const Shape& shape_;
  BoxStore<Layer> store_;
  Out* staging_;
  BoxMoments<Layer, kTable, kThreads> moments_;
  int slab_;
  u32 warp_;
};

}  // namespace kiln::device::grouped
