#pragma once

#include "device/core/predicated.cuh"
#include "device/core/ptx.cuh"
#include "device/core/sm90_tiling.h"

namespace kiln::device::wgrad {

// A warp transposes 32 x 32 words in place, keeping TMA's swizzle. A lane takes two blocks of 4
// x 4. Eight lanes take a diagonal of blocks, so neither their loads nor their stores meet in a
// bank.
KILN_INLINE void transpose_square(char* square, u32 lane) {
  // The swizzle is linear, so an offset is a lane's own and a constant, joined by xor.
  const auto offset = [](u32 row, u32 vector) {
    return row * hopper::kSwizzleBytes + (vector ^ row % 8) * 16;
  };
  const auto at = [&](u32 bytes) { return reinterpret_cast<Bits<16>*>(square + bytes); };
  const u32 across = lane % 8, down = across ^ lane / 8;
  // Opaque, or all sixteen offsets would be kept in registers.
  const u32 from = opaque(offset(4 * down, across)), to = opaque(offset(4 * across, down));
  Bits<16> rows[2][4];
#pragma unroll
  for (int i = 0; i < 8; ++i) rows[i / 4][i % 4] = *at(from ^ offset(i / 4 * 16 + i % 4, 0));
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const auto& [a, b, c, d] = rows[i / 4];
    *at(to ^ offset(i % 4, i / 4 * 4)) = {a[i % 4], b[i % 4], c[i % 4], d[i % 4]};
  }
}

}  // namespace kiln::device::wgrad
