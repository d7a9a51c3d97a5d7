#pragma once

#include "device/core/element.h"
#include "device/core/shape.h"

// Vectors, and the element types' conversions, with no toolkit header.
#define KILN_INLINE __device__ __forceinline__

namespace kiln::device {

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

template <bool kFirst, class A, class B>
struct Choice {
  using Type = A;
};
template <class A, class B>
struct Choice<false, A, B> {
  using Type = B;
};
template <bool kFirst, class A, class B>
using Choose = typename Choice<kFirst, A, B>::Type;

// What results are computed in before they are rounded to T. An i32 is a bare sum.
template <class T>
using RealOf = Choose<sizeof(T) == 1, float, Accumulator<T>>;

// Types of which narrow_pair() rounds two at once.
template <class T>
constexpr bool kPacksInPairs = kSame<T, Half> || kSame<T, BFloat16>;

// An element's bits. Loaders that take elements singly know these two widths.
template <class T>
  requires(sizeof(T) == 2 || sizeof(T) == 4)
using Word = Choose<sizeof(T) == 2, unsigned short, u32>;

// Moves as one instruction, up to 16 bytes.
template <class T, int kCount>
struct alignas(smaller<int>(sizeof(T) * kCount, 16)) Vector {
  T values[kCount];
  KILN_INLINE T& operator[](int i) { return values[i]; }
  KILN_INLINE T operator[](int i) const { return values[i]; }
};

KILN_INLINE double widen(double value) { return value; }
KILN_INLINE float widen(float value) { return value; }
KILN_INLINE float widen(BFloat16 value) { return __uint_as_float(u32{value.bits} << 16); }
KILN_INLINE float widen(Half value) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
}

KILN_INLINE int widen(int value) { return value; }
KILN_INLINE float widen(Int8 value) { return value; }
KILN_INLINE float widen(E5M2 value) {
  return widen(Half{static_cast<unsigned short>(value.bits << 8)});
}
KILN_INLINE float widen(E4M3 value) {
#if __CUDA_ARCH__ >= 890
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(static_cast<unsigned short>(value.bits)));
  return widen(Half{static_cast<unsigned short>(pair)});
#else
  const u32 sign = value.bits >> 7 << 31, rest = value.bits & 0x7f;
  return __uint_as_float(rest == 0x7f ? 0x7fffffff : sign | rest << 20) * 0x1p120F;
#endif
}

// As a factor of a sum's term, which for i8 stays an integer.
template <class T>
KILN_INLINE Accumulator<T> factor(T value) {
  if constexpr (kSame<T, Int8>) {
    return value;
  } else {
    return widen(value);
  }
}

// For code that moves one element in each register.
KILN_INLINE u32 bits_of(float value) { return __float_as_uint(value); }
KILN_INLINE u32 bits_of(int value) { return value; }

// For GPUs with no instruction for it. Adding 2^23 units of the last place rounds to them.
KILN_INLINE u32 round_to_e4m3(float value) {
  if (value != value) return 0x7f;
  const float size = fminf(fabsf(value), 448);
  const float lift = fmaxf(__uint_as_float(__float_as_uint(size) & 0x7f800000), 0x1p-6F) * 0x1p20F;
  const float rounded = __fadd_rn(__fadd_rn(size, lift), -lift);
  return __float_as_uint(value) >> 31 << 7 | __float_as_uint(rounded * 0x1p-120F) >> 20;
}

// Four 8-bit elements in one register, the first lowest.
template <class T>
KILN_INLINE u32 narrow_four(float a, float b, float c, float d) {
  u32 four;
  if constexpr (kSame<T, Int8>) {
    // ptxas makes two instructions of these six.
    asm("{.reg .s32 a, b, c, d;\n.reg .b32 high;\n"
        "cvt.rni.s32.f32 a, %1;\ncvt.rni.s32.f32 b, %2;\ncvt.rni.s32.f32 c, %3;\n"
        "cvt.rni.s32.f32 d, %4;\ncvt.pack.sat.s8.s32.b32 high, d, c, 0;\n"
        "cvt.pack.sat.s8.s32.b32 %0, b, a, high;}"
        : "=r"(four)
        : "f"(a), "f"(b), "f"(c), "f"(d));
  } else {
    static_assert(kSame<T, E4M3>, "the type has no conversion");
#if __CUDA_ARCH__ >= 890
    asm("{.reg .b16 low, high;\ncvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
        "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\nmov.b32 %0, {low, high};}"
        : "=r"(four)
        : "f"(a), "f"(b), "f"(c), "f"(d));
#else
    four =
        round_to_e4m3(a) | round_to_e4m3(b) << 8 | round_to_e4m3(c) << 16 | round_to_e4m3(d) << 24;
#endif
  }
  return four;
}

// Rounds to nearest, ties to even. The 8-bit types saturate, and a NaN becomes 0 in i8.
template <class T>
KILN_INLINE T narrow(RealOf<T> value) {
  T result;
  if constexpr (kSame<T, Int8>) {
    result = smaller(larger(__float2int_rn(value), -128), 127);
  } else if constexpr (sizeof(T) == 1) {
    result.bits = narrow_four<T>(value, 0, 0, 0);
  } else if constexpr (kSame<T, Half>) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
  } else if constexpr (kSame<T, BFloat16>) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
#else
    const u32 bits = __float_as_uint(value);
    result.bits = value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
  } else {
    static_assert(kSame<T, Accumulator<T>>, "the type has no conversion");
    result = value;
  }
  return result;
}

// Two 16-bit elements in one register.
template <class T>
KILN_INLINE u32 narrow_pair(float low, float high) {
  static_assert(kPacksInPairs<T>);
  u32 pair;
#if __CUDA_ARCH__ >= 800
  if constexpr (kSame<T, Half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
#else
  pair = narrow<T>(low).bits | u32{narrow<T>(high).bits} << 16;
#endif
  return pair;
}

template <class T>
KILN_INLINE float widen_half_of(u32 pair, int half) {
  return widen(T{static_cast<unsigned short>(pair >> 16 * half)});
}

// To a value of T. A pair's conversion runs at four times the rate of a single bf16's.
template <class T>
KILN_INLINE RealOf<T> rounded(RealOf<T> value) {
  if constexpr (kPacksInPairs<T>) {
    return widen_half_of<T>(narrow_pair<T>(value, value), 0);
  } else {
    return widen(narrow<T>(value));
  }
}

template <class T>
KILN_INLINE float widen_byte_of(u32 four, int byte) {
  if constexpr (kSame<T, Int8>) {
    // As the low bits of 2^23, since a conversion from a byte runs at an eighth of the rate.
    return __uint_as_float(__byte_perm(four ^ 0x80808080, 0x4b000000, 0x7440 + byte)) -
           (0x1p23F + 128);
  } else {
    return widen(T{static_cast<unsigned char>(four >> 8 * byte)});
  }
}

}  // namespace kiln::device
