#pragma once

#include "device/core/predicated.cuh"
#include "device/load/frame.cuh"
#include "device/store/box_moments.h"
#include "device/store/moments.cuh"

namespace kiln::device {

// The statistics of what BoxStore finishes in registers. Threads add() each part of a tile, and
// after a barrier the CTA calls end_tile(). Another barrier comes before the next tile's parts.
// Every sum is taken in a fixed order.
template <class Layer, MomentsTable kTable, int kThreads>
class BoxMoments {
  using Out = typename Layer::Out;

 public:
  KILN_INLINE BoxMoments(const Params& params, char* table)
      : params_(params), table_(reinterpret_cast<Entry*>(table)) {}

  // Takes what BoxStore was given, and left its results in: whole pixels of kChannels each, of
  // which the first exists if any does. channel_of(j) is the tile's number for the `j`th channel.
  //
  // kSharers lanes, evenly spaced in the warp, have other pixels of the same part and channels.
  template <int kChannels, int kSharers, int kVector, int kCount, class Where, class ChannelOf>
  KILN_INLINE void add(const Vector<float, kVector> (&results)[kCount], Where target, int image,
                       int part, ChannelOf channel_of) const {
    constexpr int kSpacing = 32 / kSharers;
    PivotedSums<float> sums[kChannels];
    float count = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const auto stored = widened<Out, kVector>(narrowed<Out>(results[i]));
#pragma unroll
      for (int e = 0; e < kVector; ++e) {
        const int pixel = (i * kVector + e) / kChannels, j = (i * kVector + e) % kChannels;
        const bool exists = target(pixel * kChannels / kVector).valid;
        if (pixel == 0) {
          sums[j].pivot = exists ? stored[e] : 0;
          if constexpr (kSharers > 1)
            sums[j].pivot = __shfl_sync(~0U, sums[j].pivot, lane_index() % kSpacing);
        }
        if (exists) sums[j].add(stored[e]);
        if (exists && j == 0) ++count;
      }
    }
    Entry* row = row_of(image, part);
    gather<kSpacing>(sums, count, 0,
                     [&](int j, const Entry& entry) { row[channel_of(j)] = entry; });
  }

  // For a channel of a part that lies outside the tensor.
  KILN_INLINE void skip(int image, int part, int channel) const {
    row_of(image, part)[channel] = {};
  }

  // `tile` is the number of the one at `corner`.
  KILN_INLINE void end_tile(const Frame& frame, const Index& corner, u32 tile,
                            const Series& series) const {
    constexpr bool kPerImage = Layer::kStatistics.per_image;
    // A cell is a channel, or one of an image. A few lanes of a warp share its parts.
    constexpr u32 kChannels = kTable.channels, kCells = (kPerImage ? kTable.images : 1) * kChannels;
    constexpr int kParts = kTable.entries() / kCells;
    constexpr int kLanes = lanes_for(smaller<int>(kThreads / kCells, kParts / 4));
    constexpr u32 kAbreast = 32 / kLanes;
    auto* earlier = reinterpret_cast<Moments<float>*>(table_ + kParts * kCells);
    const u32 lane = opaque(threadIdx.x) % 32;
#pragma unroll 1
    for (u32 first = warp_index() * kAbreast; first < kCells; first += kThreads / kLanes) {
      const u32 cell = smaller(first + lane % kAbreast, kCells - 1);
      const Entry total = total_of<kParts, kLanes>(row_of(cell / kChannels, 0) + cell % kChannels);
      const int image = corner[kImage] + cell / kChannels;
      const int channel = corner[kChannel] + cell % kChannels;
      if (first + lane != cell || !frame.within(kImage, image) || !frame.within(kChannel, channel))
        continue;

      const u32 turn = tile % series.tiles;
      Moments<float> moments = total.sums.moments(total.count);
      if (turn >= series.stride) moments = merged(earlier[cell], moments);
      if (turn + series.stride < series.tiles) {
        earlier[cell] = moments;
      } else {
        const i64 slot = (kPerImage ? image * params_.slots : 0) + turn % series.stride;
        static_cast<Moments<float>*>(
            params_.moments)[slot * frame.size[kChannel] + frame.channel(channel)] = moments;
      }
    }
  }

 private:
  struct alignas(16) Entry {
    PivotedSums<float> sums;
    float count = 0;
  };
  static_assert(sizeof(Entry) == MomentsTable::kEntryBytes &&
                sizeof(Moments<float>) == MomentsTable::kEntryBytes);

  static KILN_CONSTEXPR int lanes_for(int most) {
    int lanes = 1;
    while (2 * lanes <= smaller(most, 32)) lanes *= 2;
    return lanes;
  }
  static KILN_INLINE float from_lane(float value, int mask) {
    return __shfl_xor_sync(~0U, value, mask);
  }

  KILN_INLINE Entry* row_of(int image, int part) const {
    constexpr MomentsTable kShape = kTable;
    return table_ + (image * kShape.parts + part) * kShape.channels;
  }

  // Adds up the lanes that are multiples of kMask apart, which have the same pivots. While it can,
  // each of two keeps half of the channels, and that saves most of the shuffles. Calls
  // leave(j, entry) for those that a lane ends with, which start at `first`.
  template <int kMask, int kChannels, class Leave>
  static KILN_INLINE void gather(const PivotedSums<float> (&sums)[kChannels], float count,
                                 int first, Leave leave) {
    if constexpr (kMask == 32) {
#pragma unroll
      for (int j = 0; j < kChannels; ++j) leave(first + j, Entry{sums[j], count});
    } else {
      constexpr int kKept = kChannels % 2 == 0 ? kChannels / 2 : kChannels;
      constexpr int kUpper = kChannels - kKept;
      const bool is_upper = (lane_index() & kMask) != 0;
      PivotedSums<float> kept[kKept];
#pragma unroll
      for (int j = 0; j < kKept; ++j) {
        const PivotedSums<float> low = sums[j], high = sums[kUpper + j];
        const auto total = [&](float lower, float upper) {
          return (is_upper ? upper : lower) + from_lane(is_upper ? lower : upper, kMask);
        };
        kept[j] = {is_upper ? high.pivot : low.pivot, total(low.sum, high.sum),
                   total(low.squares, high.squares)};
      }
      gather<2 * kMask>(kept, count + from_lane(count, kMask), first + (is_upper ? kUpper : 0),
                        leave);
    }
  }

  // Of a cell's parts, about the pivot of the first.
  template <int kParts, int kLanes>
  static KILN_INLINE Entry total_of(const Entry* parts) {
    constexpr int kPitch = kTable.channels;
    PivotedSums<float> sums[1] = {{parts->sums.pivot}};
    float count = 0;
#pragma unroll 4
    for (int index = lane_index() / (32 / kLanes); index < kParts; index += kLanes) {
      const Entry part = parts[index * kPitch];
      const float shift = part.sums.pivot - sums->pivot;
      const float moved = part.sums.sum + part.count * shift;
      sums->sum += moved;
      sums->squares += part.sums.squares + shift * (part.sums.sum + moved);
      count += part.count;
    }
    Entry total;
    gather<32 / kLanes>(sums, count, 0, [&](int, const Entry& entry) { total = entry; });
    return total;
  }

  const Params& params_;
  Entry* table_;
};

}  // namespace kiln::device
