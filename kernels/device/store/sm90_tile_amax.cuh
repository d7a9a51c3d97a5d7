#pragma once

#include "device/store/amax.cuh"
#include "device/store/sm90_packed.cuh"

namespace kiln::device::hopper {

// The largest magnitude among kColumns columns of a block's accumulators. Those that are never
// stored hold garbage, and are left out.
template <int kColumns>
class TileAmax {
 public:
  template <class IsStored>
  KILN_INLINE TileAmax(int thread, IsStored is_stored) : thread_(thread) {
#pragma unroll
    for (int i = 0; i < ceil_div(kColumns, 32); ++i)
      stored_[i] = __ballot_sync(~0U, is_stored(32 * i + thread % 32)) >> thread % 4 * 2;
  }

  // Takes the thread's accumulator i, and hands it back.
  KILN_INLINE float add(int i, float value) {
    const int column = i / 4 * 8 + i % 2;
    u32& largest = largest_[i / 2 % 2];
    if (stored_[column / 32] >> column % 32 & 1) largest = larger(largest, magnitude(value));
    return value;
  }

  // Over the block's first `rows`.
  KILN_INLINE u32 of_warp(int rows) const {
    return __reduce_max_sync(~0U, larger(accumulator_row(thread_, 0) < rows ? largest_[0] : 0,
                                         accumulator_row(thread_, 1) < rows ? largest_[1] : 0));
  }

 private:
  int thread_;
  u32 stored_[ceil_div(kColumns, 32)];  // a bit for each column, from the thread's first on
  u32 largest_[2] = {};                 // of each of its rows
};

}  // namespace kiln::device::hopper
