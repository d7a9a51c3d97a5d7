#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "kiln/types.h"

// The convolutions' element types on the host.
namespace kiln::conv {

struct Half {
  std::uint16_t bits;
  explicit operator double() const {
    // Moving the fields into a double's places and scaling is right for subnormals too.
    const std::uint64_t sign = std::uint64_t{bits & 0x8000U} << 48;
    const std::uint64_t rest = std::uint64_t{bits & 0x7fffU} << 42;
    if ((bits & 0x7c00) == 0x7c00) return std::bit_cast<double>(sign | rest | 0x7ffULL << 52);
    return std::bit_cast<double>(sign | rest) * 0x1p1008;
  }
};

struct BFloat16 {
  std::uint16_t bits;
  explicit operator double() const { return std::bit_cast<float>(std::uint32_t{bits} << 16); }
};

struct E4M3 {
  static const std::array<double, 256> kValues;
  std::uint8_t bits;
  explicit operator double() const { return kValues[bits]; }
};

struct E5M2 {
  std::uint8_t bits;
  explicit operator double() const {
    return static_cast<double>(Half{static_cast<std::uint16_t>(bits << 8)});
  }
};

// Calls `body` with a value of the C++ type that stands for `type`.
template <class Body>
decltype(auto) with_element(DataType type, Body body) {
  switch (type) {
    case DataType::kF16: return body(Half{});
    case DataType::kBF16: return body(BFloat16{});
    case DataType::kF32: return body(float{});
    case DataType::kE4M3: return body(E4M3{});
    case DataType::kE5M2: return body(E5M2{});
    case DataType::kI8: return body(std::int8_t{});
    case DataType::kI32: return body(std::int32_t{});
    default: return body(double{});
  }
}

inline double load_element(DataType type, const void* base, std::int64_t offset) {
  return with_element(type, [&]<class Element>(Element) {
    return static_cast<double>(static_cast<const Element*>(base)[offset]);
  });
}

// These two round once, to nearest with ties to even. e4m3 and the integers saturate, and NaN is
// 0 in an integer.
void store_element(DataType type, void* base, std::int64_t offset, double value);
double round_to(DataType type, double value);

}  // namespace kiln::conv
