#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "kiln/value.h"

// Numbers of any DataType, held as Value::bits holds them.
namespace kiln {

constexpr bool is_floating(DataType type) { return type >= DataType::kF16; }

constexpr bool is_signed_integer(DataType type) {
  using enum DataType;
  return type == kI8 || type == kI16 || type == kI32 || type == kI64;
}

// The other integer of that width.
constexpr DataType with_other_sign(DataType type) {
  static_assert(static_cast<int>(DataType::kU64) == static_cast<int>(DataType::kI64) + 1);
  if (type == DataType::kBool || is_floating(type)) return type;
  return static_cast<DataType>(static_cast<int>(type) + (is_signed_integer(type) ? 1 : -1));
}

// Integers of one width stand for each other, and for the narrow floats that C++ lacks.
constexpr bool same_bits(DataType a, DataType b) {
  const int floats = (is_floating(a) ? 1 : 0) + (is_floating(b) ? 1 : 0);
  return a == b || (size_of(a) == size_of(b) && floats <= (size_of(a) <= 2 ? 1 : 0));
}

// Whether a kernel that takes a `declared*` can be given a `given*`. Bytes stand for anything.
constexpr bool can_point_to(DataType declared, DataType given) {
  return declared == DataType::kU8 || declared == DataType::kI8 || same_bits(declared, given);
}

// To a floating-point type. It rounds once, to nearest with ties to even. e4m3 saturates.
std::uint64_t from_double(double value, DataType type);

// Empty if the number doesn't fit: an integer out of range, a finite number that would become
// infinite, one that e4m3 would saturate, or a floating-point number where an integer is wanted.
std::optional<std::uint64_t> convert_number(std::uint64_t bits, DataType from, DataType to);

std::uint64_t load_number(const void* data, DataType type);
bool is_finite(std::uint64_t bits, DataType type);
std::string format_number(std::uint64_t bits, DataType type);

}  // namespace kiln
