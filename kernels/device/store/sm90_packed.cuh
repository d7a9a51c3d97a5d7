#pragma once

#include "device/core/ptx.cuh"
#include "device/core/sm90_tiling.h"

// A block of 64 rows in shared memory as 16-bit or 8-bit elements: a line of 128 or 64 bytes for
// each column, with TMA's swizzle. `thread` counts within the warpgroup.
//
// stmatrix transposes only 16-bit units. So a thread joins the bytes of its two rows, and each
// 16-byte chunk of a line is interleaved: it holds rows 0, 8, 1, 9 and so on.
namespace kiln::device::hopper {

KILN_INLINE int accumulator_row(int thread, int half) {
  return thread / 32 * 16 + thread % 32 / 4 + 8 * half;
}

// Of 16-byte chunk `chunk` of a line.
template <int kElementBytes = 2>
KILN_INLINE int packed_offset(int column, int chunk) {
  return column * kBlockRows * kElementBytes +
         (chunk ^ (kElementBytes == 2 ? column % 8 : column / 2 % 4)) * 16;
}

// The thread's address for the fragment that starts at `column`. A fragment is four registers of
// each thread: 16 columns, or 32 of bytes.
template <int kElementBytes = 2>
KILN_INLINE int fragment_offset(int thread, int column) {
  const int lane = thread % 32;
  if constexpr (kElementBytes == 1)
    return column * kBlockRows + packed_offset<1>(lane, thread / 32);
  return column * kSwizzleBytes +
         packed_offset(lane / 16 * 8 + lane % 8, thread / 32 * 2 + lane / 8 % 2);
}

KILN_INLINE Vector<u32, 4> interleave(const Vector<u32, 4>& chunk) {
  return {__byte_perm(chunk[0], chunk[2], 0x5140), __byte_perm(chunk[0], chunk[2], 0x7362),
          __byte_perm(chunk[1], chunk[3], 0x5140), __byte_perm(chunk[1], chunk[3], 0x7362)};
}

KILN_INLINE Vector<u32, 4> deinterleave(const Vector<u32, 4>& chunk) {
  return {__byte_perm(chunk[0], chunk[1], 0x6420), __byte_perm(chunk[2], chunk[3], 0x6420),
          __byte_perm(chunk[0], chunk[1], 0x7531), __byte_perm(chunk[2], chunk[3], 0x7531)};
}

// The element of a fragment that belongs with the thread's accumulator i, counted from its first.
template <class T>
KILN_INLINE float fragment_element(const Vector<u32, 4>& fragment, int i) {
  if constexpr (sizeof(T) == 2) {
    return widen_half_of<T>(fragment[i / 2], i % 2);
  } else {
    return widen_byte_of<T>(fragment[i / 4], i % 2 * 2 + i / 2 % 2);
  }
}

// Writes columns [first, end) to the lines from `to` on, rounded up to whole fragments. value(i)
// gives the thread's accumulator i.
template <class T, class Value>
KILN_INLINE void write_packed(char* to, int thread, int first, int end, Value value) {
  static_assert(sizeof(T) <= 2);
#pragma unroll
  for (int column = first; column < end; column += 32 / sizeof(T)) {
    u32 words[4] = {};
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int i = column / 2 + j * (4 / sizeof(T));
      if (i >= end / 2) continue;
      if constexpr (sizeof(T) == 2) {
        words[j] = narrow_pair<T>(value(i), value(i + 1));
      } else {
        words[j] = narrow_four<T>(value(i), value(i + 2), value(i + 1), value(i + 3));
      }
    }
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(
                     shared_address(to + fragment_offset<sizeof(T)>(thread, column - first))),
                 "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
  }
}

}  // namespace kiln::device::hopper
