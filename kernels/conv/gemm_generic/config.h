#pragma once

#include "device/core/phases.h"

// How the portable implicit GEMM cuts up its GEMM. Shared by host and device.
//
//                     rows          columns              depth
//   fprop             pixels        output channels      taps and input channels
//   filter gradient   dy's channels taps and x's channels pixels
namespace kiln::device::tiled {

// How an operand is read: along whichever of its axes is contiguous, `vector` elements at a time.
// Shared memory keeps the same orientation.
struct Access {
  bool along_depth = true;
  int vector = 1;
  // Against bank conflicts, lines are permuted 16 bytes at a time, or else padded. Permuting suits
  // ldmatrix, and keeps cp.async's writes aligned.
  bool swizzled = false;
  KILN_FIELDS(along_depth, vector, swizzled);
};

struct Config {
  int rows = 64;
  int columns = 64;
  int depth = 32;
  int warp_rows = 32;
  int warp_columns = 32;
  int stages = 3;
  int resident = 1;  // CTAs that the register budget allows on an SM
  int split = 1;     // CTAs of a cluster that share a tile, each with a part of its depth
  Access a;
  Access b;
  bool store_along_rows = false;
  int store_vector = 1;
  bool flat_dest = false;  // an fprop's output pixels lie at one stride
  bool wide = false;       // offsets need 64 bits
  int element_bytes = 2;
  // The second convolution of a fused pair finds all of A waiting, a tile for each step.
  bool reads_middle = false;
  int middle_offset = 0;
  KILN_FIELDS(rows, columns, depth, warp_rows, warp_columns, stages, resident, split, a, b,
              store_along_rows, store_vector, flat_dest, wide, element_bytes, reads_middle,
              middle_offset);

  [[nodiscard]] KILN_CONSTEXPR int threads() const {
    return 32 * (rows / warp_rows) * (columns / warp_columns);
  }
  // In elements.
  [[nodiscard]] KILN_CONSTEXPR int pitch(Access access, int extent) const {
    if (access.swizzled) return access.along_depth ? depth : extent;
    return access.along_depth ? depth + 16 / element_bytes : extent + 8;
  }
  [[nodiscard]] KILN_CONSTEXPR int tile_bytes(Access access, int extent) const {
    return pitch(access, extent) * (access.along_depth ? extent : depth) * element_bytes;
  }
  [[nodiscard]] KILN_CONSTEXPR int stage_bytes() const {
    return tile_bytes(a, rows) + tile_bytes(b, columns);
  }
  [[nodiscard]] KILN_CONSTEXPR int table_bytes() const {
    return (rows + columns) * (wide ? 32 : 16);
  }
  // The accumulators pass through the same memory on their way out.
  [[nodiscard]] KILN_CONSTEXPR int result_pitch() const {
    return store_along_rows ? rows + 4 : columns + 8;
  }
  [[nodiscard]] KILN_CONSTEXPR int shared_bytes() const {
    const int result =
        result_pitch() * (store_along_rows ? columns : rows) * larger(element_bytes, 4);
    return larger(table_bytes() + stages * stage_bytes(), result);
  }
};

}  // namespace kiln::device::tiled
