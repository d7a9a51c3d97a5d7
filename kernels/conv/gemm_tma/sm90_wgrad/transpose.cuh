#pragma once

#include "device/core/predicated.cuh"
#include "device/core/sm90_tiling.h"

namespace kiln::device::wgrad {

// A warp transposes 32 x 32 words in place, keeping TMA's swizzle. A lane takes two blocks of 4
// x 4. Eight lanes take a diagonal of blocks, so neither their loads nor their stores meet in a
// bank.
KILN_INLINE void transpose_square(char* square, u32 lane) {
  const auto at = [&](u32 row, u32 vector) {
    return reinterpret_cast<Bits<16>*>(square + row * hopper::kSwizzleBytes +
                                       (vector ^ row % 8) * 16);
  };
  const u32 across = lane % 8;
  const auto down = [&](int block) { return across ^ (lane / 8 + 4 * block); };
  Bits<16> rows[2][4];
#pragma unroll
  for (int i = 0; i < 8; ++i) rows[i / 4][i % 4] = *at(4 * down(i / 4) + i % 4, across);
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const auto& [a, b, c, d] = rows[i / 4];
    *at(4 * across + i % 4, down(i / 4)) = {a[i % 4], b[i % 4], c[i % 4], d[i % 4]};
  }
}

}  // namespace kiln::device::wgrad
