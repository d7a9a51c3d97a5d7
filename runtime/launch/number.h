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

// Empty if the number doesn't fit: an integer out of range, a finite number that would become
// infinite, or a floating-point number where an integer is wanted.
std::optional<std::uint64_t> convert_number(std::uint64_t bits, DataType from, DataType to);

std::uint64_t load_number(const void* data, DataType type);
bool is_finite(std::uint64_t bits, DataType type);
std::string format_number(std::uint64_t bits, DataType type);

}  // namespace kiln
