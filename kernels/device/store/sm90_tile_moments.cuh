#pragma once

#include "device/core/ptx.cuh"
#include "device/store/moments.cuh"
#include "device/store/sm90_packed.cuh"

namespace kiln::device::hopper {

// As the Request's functions of these names.
template <class Layer>
KILN_CONSTEXPR bool sums_pixels() {
  if constexpr (kHasDerivative<Layer>) return Layer::kDerivative.sums();
  return kHasStatistics<Layer>;
}
template <class Layer>
KILN_CONSTEXPR bool sums_each_image() {
  if constexpr (kHasDerivative<Layer>) {
    return Layer::kDerivative.per_image;
  } else {
    return Layer::kStatistics.per_image;
  }
}

// Where a tile's Moments go. Tiles that share a slot belong to one consumer, which merges them in
// the order of its schedule. So slots are few, and need neither atomics nor clearing.
struct Slot {
  u32 index = 0;
  int image = 0;  // if each has its own slots
  bool exists = false;
  bool is_fresh = false;  // no earlier tile has written it

  Slot() = default;
  // `part` counts the layers, and within each the CTAs of a split. Each part has its own slots.
  KILN_INLINE Slot(u32 slots, u32 images, u32 columns, u32 column, u32 parts, u32 part) {
    const u32 tiles = columns / images, period = slots / parts;
    index = column / tiles * slots + part * period + column % tiles % period;
    exists = column < columns;
    image = exists ? column / tiles : 0;
    is_fresh = column % tiles + period >= tiles;  // the schedule runs backwards
  }
};

// The Moments of one block of a tile, from its staged pieces, which hold the results as they are
// stored. ldmatrix gives each thread two channels, so only a quad has to add up its sums.
template <class Out>
class BlockMoments {
 public:
  // Even and odd lanes end up with one of the quad's two channels each.
  static KILN_INLINE int row(int thread) { return accumulator_row(thread, thread % 2); }

  // `slot` is that of the thread's row, or null if it has none.
  KILN_INLINE void begin(Moments<float>* slot, bool is_fresh) {
    slot_ = lane_index() % 4 < 2 ? slot : nullptr;
    if (slot_ != nullptr && !is_fresh) earlier_ = *slot_;
  }

  // 32 staged columns, with a bit in `mask` for each that is an output.
  KILN_INLINE void add(const char* lines, u32 mask, int thread) {
    if (mask == 0) return;
    if (count_ == 0) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = accumulator_row(thread, half);
        const char* chunk = lines + packed_offset((__ffs(mask) - 1) & 31, row / 8);
        sums_[half].pivot = widen(reinterpret_cast<const Out*>(chunk)[row % 8]);
      }
    }
    count_ += __popc(mask);

    Vector<u32, 4> pairs[2] = {load_matrices<true>(lines + fragment_offset(thread, 0)),
                               load_matrices<true>(lines + fragment_offset(thread, 16))};
    if (mask != ~0U) blank(pairs, mask >> thread % 4 * 2);
#pragma unroll
    for (int i = 0; i < 16; ++i)
      sums_[i / 2 % 2].add(widen_half_of<Out>(pairs[i / 8][i / 2 % 4], i % 2));
  }

  KILN_INLINE void end() const {
    const bool odd = lane_index() % 2 != 0;
    const auto total = [&](float low, float high) {
      const float two = (odd ? high : low) + __shfl_xor_sync(~0U, odd ? low : high, 1);
      return two + __shfl_xor_sync(~0U, two, 2);
    };
    const PivotedSums<float> sums{odd ? sums_[1].pivot : sums_[0].pivot,
                                  total(sums_[0].sum, sums_[1].sum),
                                  total(sums_[0].squares, sums_[1].squares)};
    if (slot_ != nullptr) *slot_ = merged(earlier_, sums.moments(count_));
  }

 private:
  // Other columns hold anything, even NaNs. In their place the pivot adds nothing.
  KILN_INLINE void blank(Vector<u32, 4> (&pairs)[2], u32 own_mask) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const u32 bits = own_mask >> i / 2 * 8;
      const u32 kept = (bits & 1) * 0xffffU | (bits & 2) * 0x7fff8000U;
      const float pivot = sums_[i % 2].pivot;
      u32& pair = pairs[i / 4][i % 4];
      pair = (pair & kept) | (narrow_pair<Out>(pivot, pivot) & ~kept);
    }
  }

  Moments<float>* slot_ = nullptr;
  Moments<float> earlier_;
  PivotedSums<float> sums_[2];
  int count_ = 0;
};

}  // namespace kiln::device::hopper
