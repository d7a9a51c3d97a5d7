#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

#include "kiln/error.h"  // IWYU pragma: export
#include "kiln/export.h"

// The driver's own handle types, declared here so that users need no CUDA header.
struct CUstream_st;
struct CUfunc_st;
struct CUmod_st;

namespace kiln {

// The same type as CUstream and cudaStream_t. Null is the default stream.
using Stream = CUstream_st*;

// An address on the device. Converts from a runtime-API pointer and from a CUdeviceptr.
class DevicePtr {
 public:
  constexpr DevicePtr() = default;
  constexpr DevicePtr(std::nullptr_t) {}
  constexpr DevicePtr(unsigned long long address) : address_(address) {}
  DevicePtr(const void* pointer) : address_(reinterpret_cast<std::uintptr_t>(pointer)) {}

  [[nodiscard]] constexpr std::uint64_t address() const { return address_; }
  constexpr explicit operator bool() const { return address_ != 0; }
  constexpr DevicePtr operator+(std::int64_t bytes) const {
    return address_ + static_cast<unsigned long long>(bytes);
  }
  constexpr bool operator==(const DevicePtr&) const = default;

 private:
  unsigned long long address_ = 0;
};

enum class DataType : std::uint8_t {
  kBool,
  kI8,
  kU8,
  kI16,
  kU16,
  kI32,
  kU32,
  kI64,
  kU64,
  kF16,
  kBF16,
  kF32,
  kF64,
  kE4M3,  // fp8 with no infinities, up to 448: PyTorch's float8_e4m3fn
  kE5M2,
};

constexpr std::size_t size_of(DataType type) {
  using enum DataType;
  if (type == kBool || type == kI8 || type == kU8 || type == kE4M3 || type == kE5M2) return 1;
  if (type == kI16 || type == kU16 || type == kF16 || type == kBF16) return 2;
  return type == kI32 || type == kU32 || type == kF32 ? 4 : 8;
}

// "f16", "bf16", "e4m3", "i32" and so on.
KILN_API std::string_view to_string(DataType type);
KILN_API std::optional<DataType> parse_data_type(std::string_view name);

// What a kernel does with a buffer.
enum class Role : std::uint8_t { kInput, kOutput, kInout, kWorkspace };

KILN_API std::string_view to_string(Role role);

// Sizes, strides or indices, outermost axis first. Never allocates.
class KILN_API Dims {
 public:
  static constexpr std::size_t kMaxRank = 5;

  constexpr Dims() = default;
  constexpr Dims(std::initializer_list<std::int64_t> values) {
    for (const std::int64_t value : values) push_back(value);
  }
  static constexpr Dims filled(std::size_t rank, std::int64_t value) {
    Dims dims;
    while (dims.size() < rank) dims.push_back(value);
    return dims;
  }

  constexpr void push_back(std::int64_t value) {
    if (size_ == kMaxRank) throw_too_many_axes();
    values_[size_++] = value;
  }
  [[nodiscard]] constexpr std::size_t size() const { return size_; }
  [[nodiscard]] constexpr bool empty() const { return size_ == 0; }
  constexpr std::int64_t& operator[](std::size_t axis) { return values_[axis]; }
  constexpr std::int64_t operator[](std::size_t axis) const { return values_[axis]; }
  [[nodiscard]] constexpr const std::int64_t* begin() const { return values_.data(); }
  [[nodiscard]] constexpr const std::int64_t* end() const { return values_.data() + size_; }
  [[nodiscard]] constexpr std::int64_t product() const {
    std::int64_t result = 1;
    for (const std::int64_t value : *this) result *= value;
    return result;
  }
  constexpr bool operator==(const Dims& other) const {
    return std::equal(begin(), end(), other.begin(), other.end());
  }

 private:
  [[noreturn]] static void throw_too_many_axes();

  std::array<std::int64_t, kMaxRank> values_{};
  std::size_t size_ = 0;
};

// "2x3x4".
KILN_API std::string to_string(const Dims& dims);

}  // namespace kiln
