#pragma once

#include "device/core/numeric.cuh"

// Accesses of global memory, in vectors and under a predicate.
namespace kiln::device {

// Elements as they lie in memory, and move in registers.
template <int kBytes>
using Bits = Choose<kBytes == 1, unsigned char,
                    Choose<kBytes == 2, unsigned short, Vector<u32, ceil_div(kBytes, 4)>>>;

template <class T, int kCount>
KILN_INLINE Bits<kCount * sizeof(T)> narrowed(const Vector<RealOf<T>, kCount>& values) {
  Bits<kCount * sizeof(T)> bits;
  if constexpr (sizeof(T) == 1 && kCount >= 4) {
#pragma unroll
    for (int i = 0; i < kCount; i += 4)
      bits[i / 4] = narrow_four<T>(values[i], values[i + 1], values[i + 2], values[i + 3]);
  } else if constexpr (kPacksInPairs<T> && kCount > 1) {
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) bits[i] = narrow_pair<T>(values[2 * i], values[2 * i + 1]);
  } else {
    Vector<T, kCount> elements;
#pragma unroll
    for (int i = 0; i < kCount; ++i) elements[i] = narrow<T>(values[i]);
    memcpy(&bits, &elements, sizeof(bits));
  }
  return bits;
}

template <class T, int kCount>
KILN_INLINE Vector<float, kCount> widened(const Bits<kCount * sizeof(T)>& bits) {
  Vector<float, kCount> values;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if constexpr (kSame<T, float>) {
      values[i] = __uint_as_float(bits[i]);
    } else if constexpr (sizeof(T) == 1 && kCount < 4) {
      values[i] = widen_byte_of<T>(bits, i);
    } else if constexpr (sizeof(T) == 1) {
      values[i] = widen_byte_of<T>(bits[i / 4], i % 4);
    } else if constexpr (kCount == 1) {
      values[i] = widen(T{bits});
    } else {
      values[i] = widen_half_of<T>(bits[i / 2], i % 2);
    }
  }
  return values;
}

// Zeros unless `valid`.
template <class T, int kCount>
KILN_INLINE Vector<T, kCount> load_if(bool valid, const T* from) {
  Bits<kCount * sizeof(T)> bits{};
  if (valid) bits = *reinterpret_cast<const decltype(bits)*>(from);
  Vector<T, kCount> vector;
  memcpy(&vector, &bits, sizeof(bits));
  return vector;
}

// As load_if, for many loads in a row: given an `if`, the compiler would work out each address
// afresh. Two bytes come in the low half of a word.
template <int kBytes>
KILN_INLINE Vector<u32, ceil_div(kBytes, 4)> load_words_if(bool valid, const void* from) {
  u32 words[4] = {};
#define KILN_LOAD(type, operands)                                                                  \
  asm volatile("{.reg .pred p;\nsetp.ne.b32 p, %5, 0;\n@p ld.global." type " " operands ", [%4];}" \
               : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])                    \
               : "l"(from), "r"(u32{valid}))
  if constexpr (kBytes == 2) {
    KILN_LOAD("u16", "%0");
  } else if constexpr (kBytes == 4) {
    KILN_LOAD("b32", "%0");
  } else if constexpr (kBytes == 8) {
    KILN_LOAD("v2.b32", "{%0,%1}");
  } else {
    KILN_LOAD("v4.b32", "{%0,%1,%2,%3}");
  }
#undef KILN_LOAD
  Vector<u32, ceil_div(kBytes, 4)> loaded;
  memcpy(&loaded, words, sizeof(loaded));
  return loaded;
}

// Given an `if`, the compiler would branch around each store, work out its address afresh, and
// split some into words.
template <class Value>
KILN_INLINE void store_if(bool valid, void* to, const Value& bits) {
#define KILN_STORE(type, operands, ...)                                                       \
  asm volatile("{.reg .pred p;\nsetp.ne.b32 p, %1, 0;\n@p st.global." type " [%0], " operands \
               ";}" ::"l"(to),                                                                \
               "r"(u32{valid}), __VA_ARGS__                                                   \
               : "memory")
  if constexpr (sizeof(Value) == 1) {
    KILN_STORE("b8", "%2", "r"(u32{bits}));
  } else if constexpr (sizeof(Value) == 2) {
    KILN_STORE("b16", "%2", "h"(bits));
  } else if constexpr (sizeof(Value) == 4) {
    KILN_STORE("b32", "%2", "r"(bits[0]));
  } else if constexpr (sizeof(Value) == 8) {
    KILN_STORE("v2.b32", "{%2,%3}", "r"(bits[0]), "r"(bits[1]));
  } else {
    static_assert(sizeof(Value) == 16);
    KILN_STORE("v4.b32", "{%2,%3,%4,%5}", "r"(bits[0]), "r"(bits[1]), "r"(bits[2]), "r"(bits[3]));
  }
#undef KILN_STORE
}

// Use this for any vector. The compiler often splits an assignment into words, each of which then
// writes a part of every sector.
template <class Value>
KILN_INLINE void store_whole(void* to, const Value& value) {
  if constexpr (sizeof(Value) <= sizeof(u32)) {
    *static_cast<Value*>(to) = value;
  } else {
    using Piece = Bits<alignof(Value)>;
    Piece pieces[sizeof(Value) / sizeof(Piece)];
    memcpy(pieces, &value, sizeof(Value));
#pragma unroll
    for (const Piece& piece : pieces) {
      store_if(true, to, piece);
      to = static_cast<Piece*>(to) + 1;
    }
  }
}

template <class T, int kCount>
KILN_INLINE void store_narrowed(T* to, const Vector<RealOf<T>, kCount>& values) {
  store_whole(to, narrowed<T>(values));
}

}  // namespace kiln::device
