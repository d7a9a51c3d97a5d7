#pragma once

#include "device/mma/sm90_wgmma.cuh"

// Warpgroup MMAs whose first operand is in registers. Each warp holds 16 of its rows, as
// it would for mma.sync.
namespace kiln::device::hopper {

// A kernel's source asks for the width that it needs with KILN_DEFINE_REGISTER_WGMMA.
template <int kColumns>
struct RegisterWgmma;

// Starts acc (+)= A * B as one group. A's registers are in use until the group is waited for.
template <class T, OperandLayout kB, int kSteps, int kBlocks, int kCount>
KILN_INLINE void wgmma_issue(float (&acc)[kBlocks][kCount], Vector<u32, 4> (&a)[kSteps][kBlocks],
                             u32 b, bool accumulate) {
  constexpr OperandLayout kColumns = kB;
  static_assert(!kColumns.transposed);
  // The fence must follow every write to A.
#pragma unroll
  for (int i = 0; i < kSteps * kBlocks * 4; ++i)
    asm volatile("" : "+r"(a[i / 4 / kBlocks][i / 4 % kBlocks][i % 4]));
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      RegisterWgmma<2 * kCount>::template start<T>(
          acc[block], a[step][block], kColumns.low_word(b) + step * kColumns.step_bytes() / 16,
          kColumns.high_word(), accumulate || step > 0);
    }
  }
  wgmma_commit();
}

}  // namespace kiln::device::hopper

// clang-format off
// Operands are numbered as in KILN_WGMMA. A's four follow the accumulators, and `A` names them.
#define KILN_PLAIN_B_false ""
#define KILN_PLAIN_B_true ", 0"
#define KILN_REGISTER_WGMMA(id, type, accumulator, filter, mma, depth, ptx, w_ptx, transposes, N, A)\
  if constexpr (kSame<T, type>)                                                                 \
    asm volatile("{.reg .pred p;\n.reg .b64 b;\nsetp.ne.b32 p, %2, 0;\nmov.b64 b, {%0, %1};\n"  \
                 "wgmma.mma_async.sync.aligned.m64n" #N depth ".f32." ptx "." ptx               \
                 " {%3,%4,%5,%6" KILN_AFTER_##N(KILN_NAMES) "}, {" A "}, b, p, 1, 1"            \
                 KILN_PLAIN_B_##transposes ";}"                                                 \
                 : "+r"(low), "+r"(high), "+r"(accumulate)                                      \
                   KILN_FLOATS(3, 4, 5, 6) KILN_AFTER_##N(KILN_FLOATS)                          \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
#define KILN_DEFINE_REGISTER_WGMMA(N, A)                                                        \
  template <>                                                                                   \
  struct kiln::device::hopper::RegisterWgmma<N> {                                               \
    template <class T>                                                                          \
    static KILN_INLINE void start(float (&acc)[N / 2], const Vector<u32, 4>& a, u32 low,        \
                                  u32 high, int accumulate) {                                   \
      static_assert(kHasMma<T>);                                                                \
      KILN_MMA_ELEMENTS(KILN_REGISTER_WGMMA, N, A)                                              \
    }                                                                                           \
  };
// clang-format on
