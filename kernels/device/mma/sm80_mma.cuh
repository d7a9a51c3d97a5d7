#pragma once

#include "device/core/numeric.cuh"

// A warp's MMAs on the tensor cores of sm_80 and later: f16, bf16, i8, and f32 as TF32. The fp8
// types need sm_89.
namespace kiln::device {

// Rounding ties to even needs sm_90, where it takes one instruction and rounding them away three.
enum class Ties { kAway, kToEvenIfAble };

// A register of T as an MMA is to get it. The tensor cores would truncate an f32.
template <class T, Ties kTies = Ties::kToEvenIfAble>
KILN_INLINE u32 to_operand(u32 bits) {
  static_assert(kHasMma<T>);
  if constexpr (kRoundsToTf32<T> && kTies == Ties::kToEvenIfAble && __CUDA_ARCH__ >= 900) {
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  } else if constexpr (kRoundsToTf32<T>) {
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  }
  return bits;
}

template <class T, Ties kTies = Ties::kToEvenIfAble>
KILN_INLINE Vector<u32, 4> to_operand(Vector<u32, 4> fragment) {
#pragma unroll
  for (int i = 0; i < 4; ++i) fragment[i] = to_operand<T, kTies>(fragment[i]);
  return fragment;
}

// d += a * b, for 16 rows, 8 columns and 32 bytes of depth. Lane 4g + q holds word q of
//
//   a[i]    row g + 8 * (i % 2), in the depth's 16-byte half i / 2
//   b0, b1  column g, in each half
//
// and d[i] is row g + 8 * (i / 2), column 2q + i % 2. T is a's type, and b has its filter's.
template <class T>
KILN_INLINE void mma_sync(Accumulator<T> (&d)[4], const Vector<u32, 4>& a, u32 b0, u32 b1) {
  static_assert(kHasMma<T>);
#define KILN_MMA_AS(name, sum, d)                                                            \
  asm("mma.sync.aligned.m16n8" name " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : sum(d[0]), sum(d[1]), sum(d[2]), sum(d[3])                                           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
#define KILN_MMA(id, type, accumulator, filter, mma, depth, ptx, w_ptx, transposes, d) \
  if constexpr (kSame<T, type>) KILN_MMA_AS(depth ".row.col.f32." ptx "." w_ptx ".f32", "+f", d);
  if constexpr (kSame<T, Int8>) {
    KILN_MMA_AS("k32.row.col.s32.s8.s8.s32", "+r", d);
  } else if constexpr (sizeof(T) == 1) {
    // Ada's tensor cores keep as few bits of an fp8 sum as Hopper's, so ordinary cores add the
    // steps.
    float step[4] = {};
    KILN_8_BIT_ELEMENTS(KILN_MMA, step)
#pragma unroll
    for (int i = 0; i < 4; ++i) d[i] += step[i];
  } else {
    KILN_MMA_ELEMENTS(KILN_MMA, d)
  }
#undef KILN_MMA
#undef KILN_MMA_AS
}

}  // namespace kiln::device
