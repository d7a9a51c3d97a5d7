#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "kiln/types.h"

namespace kiln::tools {

// A packed array in C order and the host's byte order.
struct Array {
  DataType type = DataType::kF32;
  std::vector<std::int64_t> shape;  // empty for a scalar
  std::string bytes;

  [[nodiscard]] std::size_t size() const { return bytes.size() / size_of(type); }
};

// NumPy lacks these, and f32 holds each of their values.
constexpr bool is_saved_as_f32(DataType type) {
  return type == DataType::kBF16 || type == DataType::kE4M3 || type == DataType::kE5M2;
}

// Format versions 1 to 3, in either memory order and either byte order. NumPy has no bfloat16: a
// two-byte void type, which is how ml_dtypes saves it, stands for it.
Array read_npy(const std::filesystem::path& path);
// `name` is for messages.
Array parse_npy(std::string_view content, std::string_view name);

// The file appears whole or not at all.
void write_npy(const std::filesystem::path& path, const Array& array);
std::string format_npy(const Array& array);

}  // namespace kiln::tools
