#pragma once

// The element types, in one table. Shared by host and device.
namespace kiln::device {

struct Half {
  unsigned short bits;
};
struct BFloat16 {
  unsigned short bits;
};

struct E4M3 {
  unsigned char bits;
};
struct E5M2 {
  unsigned char bits;
};
using Int8 = signed char;

// How the tensor cores take a type.
enum class Mma { kNone, kNative, kRoundedToTf32 };

// Each macro calls ROW with a row's columns, and then its own further arguments.
//
//   id           its kiln::DataType
//   filter       the type of the filter that a source of this type meets
//   depth, ptx   its part of the name of an mma.sync or wgmma, and w_ptx its filter's
//   transposes   ldmatrix, stmatrix and wgmma can transpose it
//
// numeric.cuh has each type's conversions.
// clang-format off
//    id     type      accumulator  filter    mma             depth  ptx     w_ptx   transposes
#define KILN_MMA_ELEMENTS(ROW, ...) \
  ROW(kF16,  Half,     float,       Half,     kNative,        "k16", "f16",  "f16",  true,  __VA_ARGS__) \
  ROW(kBF16, BFloat16, float,       BFloat16, kNative,        "k16", "bf16", "bf16", true,  __VA_ARGS__) \
  ROW(kF32,  float,    float,       float,    kRoundedToTf32, "k8",  "tf32", "tf32", false, __VA_ARGS__)
#define KILN_8_BIT_ELEMENTS(ROW, ...) \
  ROW(kE4M3, E4M3,     float,       E4M3,     kNative,        "k32", "e4m3", "e4m3", false, __VA_ARGS__) \
  ROW(kE5M2, E5M2,     float,       E4M3,     kNative,        "k32", "e5m2", "e4m3", false, __VA_ARGS__) \
  ROW(kI8,   Int8,     int,         Int8,     kNative,        "k32", "s8",   "s8",   false, __VA_ARGS__)
#define KILN_ELEMENTS(ROW, ...) \
  KILN_MMA_ELEMENTS(ROW, __VA_ARGS__) KILN_8_BIT_ELEMENTS(ROW, __VA_ARGS__) \
  ROW(kF64,  double,   double,      double,   kNone,          "",    "",     "",     false, __VA_ARGS__) \
  ROW(kI32,  int,      int,         int,      kNone,          "",    "",     "",     false, __VA_ARGS__)
// clang-format on

// Undefined for a type that the table lacks.
template <class T>
struct ElementTraits;

#define KILN_TRAITS(id, type, accumulator, filter, mma, depth, ptx, w_ptx, transposes, ...) \
  template <>                                                                               \
  struct ElementTraits<type> {                                                              \
    using Accumulator = accumulator;                                                        \
    using Filter = filter;                                                                  \
    static constexpr Mma kMma = Mma::mma;                                                   \
    static constexpr bool kTransposes = transposes;                                         \
  };
KILN_ELEMENTS(KILN_TRAITS, )
#undef KILN_TRAITS

template <class T>
using Accumulator = typename ElementTraits<T>::Accumulator;
template <class T>
using FilterOf = typename ElementTraits<T>::Filter;
template <class T>
constexpr bool kHasMma = ElementTraits<T>::kMma != Mma::kNone;
template <class T>
constexpr bool kTransposes = ElementTraits<T>::kTransposes;
template <class T>
constexpr bool kRoundsToTf32 = ElementTraits<T>::kMma == Mma::kRoundedToTf32;

}  // namespace kiln::device
