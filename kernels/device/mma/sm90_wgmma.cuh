#pragma once

#include "device/core/numeric.cuh"
#include "device/core/sm90_tiling.h"

// Warpgroup MMAs, with both operands in shared memory.
namespace kiln::device::hopper {

// How one operand lies in shared memory, as TMA left it. One MMA consumes 32 bytes of the
// reduction. The swizzle works on absolute addresses, so a tile may start on any of its rows.
struct OperandLayout {
  bool transposed;  // the reduction runs down the rows, and 64 of M or N along each
  int row_bytes;
  int group_bytes;  // from one group of 8 rows to the next
  int box_bytes;    // transposed: from one 64 of M or N to the next

  static KILN_CONSTEXPR OperandLayout along_rows(int row_bytes) {
    return {false, row_bytes, 8 * row_bytes, 16};
  }
  static KILN_CONSTEXPR OperandLayout down_rows(int depth) {
    return {true, kSwizzleBytes, 8 * kSwizzleBytes, depth * kSwizzleBytes};
  }

  KILN_CONSTEXPR int step_bytes() const { return transposed ? 16 * row_bytes : 32; }
  KILN_CONSTEXPR int block_bytes() const { return transposed ? box_bytes : 8 * group_bytes; }
  // The two words of a matrix descriptor. Only the low one moves, by 1 for 16 bytes.
  KILN_CONSTEXPR u32 low_word(u32 address) const {
    return (address & 0x3ffff) >> 4 | box_bytes >> 4 << 16;
  }
  KILN_CONSTEXPR u32 high_word() const {
    const u32 swizzle = row_bytes == 128 ? 1 : row_bytes == 64 ? 2 : 3;
    return group_bytes >> 4 | swizzle << 30;
  }
};

// Thread t holds rows 16 * (t / 32) + t % 32 / 4 + 8 * (i / 2 % 2) and columns
// 8 * (i / 4) + 2 * (t % 4) + i % 2 of each block, for i below kColumns / 2.
template <int kBlocks, int kColumns, class Sum = float>
using Accumulators = Sum[kBlocks][kColumns / 2];

// The instruction names each accumulator, so every width is its own asm statement. A kernel's
// source asks for the one that it needs with KILN_DEFINE_WGMMA.
template <int kColumns>
struct Wgmma;

KILN_INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
KILN_INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPendingGroups>
KILN_INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPendingGroups) : "memory");
}

// Keeps the compiler from reading the accumulators ahead of wgmma_wait().
template <class Sum, int kBlocks, int kCount>
KILN_INLINE void pin(Sum (&acc)[kBlocks][kCount]) {
#pragma unroll
  for (int i = 0; i < kBlocks * kCount; ++i) {
    if constexpr (kSame<Sum, int>) {
      asm volatile("" : "+r"(acc[i / kCount][i % kCount]));
    } else {
      asm volatile("" : "+f"(acc[i / kCount][i % kCount]));
    }
  }
}

template <class Sum, int kBlocks, int kCount>
KILN_INLINE void clear(Sum (&acc)[kBlocks][kCount]) {
#pragma unroll
  for (int i = 0; i < kBlocks * kCount; ++i) acc[i / kCount][i % kCount] = 0;
}

// For accumulators that a loop's first wgmma overwrites. CUDA 12.4 to 12.8 serialise all the
// wgmmas of a kernel in which they have no value yet.
template <class Sum, int kBlocks, int kCount>
KILN_INLINE void clear_for_old_ptxas([[maybe_unused]] Sum (&acc)[kBlocks][kCount]) {
#if __CUDACC_VER_MAJOR__ < 13
  clear(acc);
  pin(acc);
#endif
}

// A whole warpgroup gives registers up, or waits for those that another gives.
template <int kEach>
KILN_INLINE void release_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kEach));
}
template <int kEach>
KILN_INLINE void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kEach));
}

// Joined in PTX, so that the compiler keeps the arithmetic to 32 bits and in uniform registers.
KILN_INLINE u64 descriptor(u32 low, u32 high) {
  u64 both;
  asm("mov.b64 %0, {%1, %2};" : "=l"(both) : "r"(low), "r"(high));
  return both;
}

// Starts acc (+)= A * B over kSteps steps of the reduction, as one group. B is of type T, and A of
// its filter's.
template <class T, OperandLayout kA, OperandLayout kB, int kSteps, int kBlocks, int kCount>
KILN_INLINE void wgmma_issue(Accumulator<T> (&acc)[kBlocks][kCount], u32 a, u32 b,
                             bool accumulate) {
  static_assert(kCount % 4 == 0 && kCount <= 128, "wgmma takes 8 to 256 columns, in eights");
  constexpr OperandLayout kRows = kA, kColumns = kB;
  const u32 rows = kRows.low_word(a);
  const u32 columns = kColumns.low_word(b);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      Wgmma<2 * kCount>::template start<T, kRows.transposed, kColumns.transposed>(
          acc[block],
          descriptor(rows + (block * kRows.block_bytes() + step * kRows.step_bytes()) / 16,
                     kRows.high_word()),
          descriptor(columns + step * kColumns.step_bytes() / 16, kColumns.high_word()),
          accumulate || step > 0);
    }
  }
  wgmma_commit();
}

// A main loop over one ring. start(buffer, step) starts a step's MMAs, as kGroups groups, and
// issued() is called after the last.
template <int kGroups = 1, class Ring, class Start, class Issued>
KILN_INLINE void multiply_stages(Ring& ring, int steps, Start start, Issued issued) {
  decltype(ring.empty()) previous{};
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ring.advance()) {
    ring.wait();
    start(ring.buffer(), step);
    wgmma_wait<kGroups>();
    if (step > 0) Ring::release(previous);
    previous = ring.empty();
  }
  issued();
  wgmma_wait<0>();
  Ring::release(previous);
}

}  // namespace kiln::device::hopper

// clang-format off
// Operands 0 to 2 are the descriptors and the flag, listed as outputs so that their numbers don't
// depend on the width. Accumulator i is operand i + 3.
#define KILN_NAMES(a, b, c, d) ",%" #a ",%" #b ",%" #c ",%" #d
#define KILN_FLOATS(a, b, c, d) , "+f"(acc[a - 3]), "+f"(acc[b - 3]), "+f"(acc[c - 3]), "+f"(acc[d - 3])
#define KILN_INTS(a, b, c, d) , "+r"(acc[a - 3]), "+r"(acc[b - 3]), "+r"(acc[c - 3]), "+r"(acc[d - 3])
#define KILN_WGMMA(N, types, VALUES, options)                                                   \
  asm volatile("{.reg .pred p;\nsetp.ne.b32 p, %2, 0;\n"                                        \
               "wgmma.mma_async.sync.aligned.m64n" #N types " {%3,%4,%5,%6"                     \
               KILN_AFTER_##N(KILN_NAMES) "}, %0, %1, p" options ";}"                           \
               : "+l"(a), "+l"(b), "+r"(accumulate) VALUES(3, 4, 5, 6) KILN_AFTER_##N(VALUES));
// Only floating types have the operands that negate A and B, and only one that can be transposed
// has those that ask for that.
#define KILN_WGMMA_int_false(N, depth, ab) KILN_WGMMA(N, depth ".s32." ab, KILN_INTS, "")
#define KILN_WGMMA_float(N, depth, ab, transposes)                                              \
  KILN_WGMMA(N, depth ".f32." ab, KILN_FLOATS, ", 1, 1" transposes)
#define KILN_WGMMA_float_false(N, depth, ab) KILN_WGMMA_float(N, depth, ab, "")
#define KILN_WGMMA_float_true(N, depth, ab)                                                     \
  if constexpr (kTransposeB) KILN_WGMMA_float(N, depth, ab, ", 1, 1")                           \
  else if constexpr (kTransposeA) KILN_WGMMA_float(N, depth, ab, ", 1, 0")                      \
  else KILN_WGMMA_float(N, depth, ab, ", 0, 0")
#define KILN_WGMMA_OF(id, type, accumulator, filter, mma, depth, ptx, w_ptx, transposes, N)     \
  if constexpr (kSame<T, type>) {                                                               \
    KILN_WGMMA_##accumulator##_##transposes(N, depth, w_ptx "." ptx)                            \
  }
#define KILN_DEFINE_WGMMA(N)                                                                    \
  template <>                                                                                   \
  struct kiln::device::hopper::Wgmma<N> {                                                       \
    template <class T, bool kTransposeA, bool kTransposeB>                                      \
    static KILN_INLINE void start(Accumulator<T> (&acc)[N / 2], u64 a, u64 b, int accumulate) { \
      static_assert(kHasMma<T> && (kTransposes<T> || !kTransposeA));                            \
      static_assert(!kTransposeB || kTransposeA, "no kernel transposes B alone");               \
      static_assert(!kSame<T, Int8> || N <= 32 || N % 16 == 0);                                 \
      KILN_MMA_ELEMENTS(KILN_WGMMA_OF, N)                                                       \
      KILN_8_BIT_ELEMENTS(KILN_WGMMA_OF, N)                                                     \
    }                                                                                           \
  };

#define KILN_AFTER_8(X)
#define KILN_AFTER_16(X) KILN_AFTER_8(X) X(7, 8, 9, 10)
#define KILN_AFTER_24(X) KILN_AFTER_16(X) X(11, 12, 13, 14)
#define KILN_AFTER_32(X) KILN_AFTER_24(X) X(15, 16, 17, 18)
#define KILN_AFTER_40(X) KILN_AFTER_32(X) X(19, 20, 21, 22)
#define KILN_AFTER_48(X) KILN_AFTER_40(X) X(23, 24, 25, 26)
#define KILN_AFTER_56(X) KILN_AFTER_48(X) X(27, 28, 29, 30)
#define KILN_AFTER_64(X) KILN_AFTER_56(X) X(31, 32, 33, 34)
#define KILN_AFTER_72(X) KILN_AFTER_64(X) X(35, 36, 37, 38)
#define KILN_AFTER_80(X) KILN_AFTER_72(X) X(39, 40, 41, 42)
#define KILN_AFTER_88(X) KILN_AFTER_80(X) X(43, 44, 45, 46)
#define KILN_AFTER_96(X) KILN_AFTER_88(X) X(47, 48, 49, 50)
#define KILN_AFTER_104(X) KILN_AFTER_96(X) X(51, 52, 53, 54)
#define KILN_AFTER_112(X) KILN_AFTER_104(X) X(55, 56, 57, 58)
#define KILN_AFTER_120(X) KILN_AFTER_112(X) X(59, 60, 61, 62)
#define KILN_AFTER_128(X) KILN_AFTER_120(X) X(63, 64, 65, 66)
#define KILN_AFTER_136(X) KILN_AFTER_128(X) X(67, 68, 69, 70)
#define KILN_AFTER_144(X) KILN_AFTER_136(X) X(71, 72, 73, 74)
#define KILN_AFTER_152(X) KILN_AFTER_144(X) X(75, 76, 77, 78)
#define KILN_AFTER_160(X) KILN_AFTER_152(X) X(79, 80, 81, 82)
#define KILN_AFTER_168(X) KILN_AFTER_160(X) X(83, 84, 85, 86)
#define KILN_AFTER_176(X) KILN_AFTER_168(X) X(87, 88, 89, 90)
#define KILN_AFTER_184(X) KILN_AFTER_176(X) X(91, 92, 93, 94)
#define KILN_AFTER_192(X) KILN_AFTER_184(X) X(95, 96, 97, 98)
#define KILN_AFTER_200(X) KILN_AFTER_192(X) X(99, 100, 101, 102)
#define KILN_AFTER_208(X) KILN_AFTER_200(X) X(103, 104, 105, 106)
#define KILN_AFTER_216(X) KILN_AFTER_208(X) X(107, 108, 109, 110)
#define KILN_AFTER_224(X) KILN_AFTER_216(X) X(111, 112, 113, 114)
#define KILN_AFTER_232(X) KILN_AFTER_224(X) X(115, 116, 117, 118)
#define KILN_AFTER_240(X) KILN_AFTER_232(X) X(119, 120, 121, 122)
#define KILN_AFTER_248(X) KILN_AFTER_240(X) X(123, 124, 125, 126)
#define KILN_AFTER_256(X) KILN_AFTER_248(X) X(127, 128, 129, 130)
// clang-format on
