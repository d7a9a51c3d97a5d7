#pragma once

#include <bit>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <ranges>
#include <span>
#include <type_traits>

#include "kiln/types.h"

// The arguments of a typed launch, with their C++ types erased.
namespace kiln {

// The DataType of a C++ arithmetic type.
template <class T>
  requires std::is_arithmetic_v<T> && (sizeof(T) <= 8)
constexpr DataType data_type_of() {
  if constexpr (std::same_as<T, bool>) {
    return DataType::kBool;
  } else if constexpr (std::floating_point<T>) {
    return sizeof(T) == 4 ? DataType::kF32 : DataType::kF64;
  } else {
    return static_cast<DataType>((2 * std::countr_zero(sizeof(T))) + (std::is_signed_v<T> ? 1 : 2));
  }
}

// A pointer or a number, held by value, or a view of any other object's bytes.
class Value {
 public:
  enum class Kind : std::uint8_t { kPointer, kNumber, kBytes };

  constexpr Value() = default;
  constexpr Value(std::nullptr_t) {}
  constexpr Value(DevicePtr pointer) : bits_(pointer.address()) {}
  template <class T>
  Value(T* pointer) : bits_(reinterpret_cast<std::uintptr_t>(pointer)) {
    // Bytes may stand for anything.
    if constexpr (std::is_arithmetic_v<T>) {
      type_ = data_type_of<std::remove_cv_t<T>>();
      typed_ = sizeof(T) > 1;
    }
  }
  // A pointer whose element type the debug launcher compares with the pack's.
  constexpr Value(DevicePtr pointer, DataType type)
      : bits_(pointer.address()), type_(type), typed_(true) {}

  template <class T>
    requires std::is_arithmetic_v<T>
  Value(T number) : size_(sizeof(T)), kind_(Kind::kNumber), type_(data_type_of<T>()), typed_(true) {
    if constexpr (std::floating_point<T>) {
      std::memcpy(&bits_, &number, sizeof(T));
    } else {
      bits_ = static_cast<std::uint64_t>(+number);
    }
  }
  template <class T>
    requires std::is_enum_v<T>
  Value(T number) : Value(static_cast<std::underlying_type_t<T>>(number)) {}

  // A struct, a TensorMap or a __half. `data` must outlive the launch call.
  static Value bytes(const void* data, std::size_t size) {
    Value value;
    value.object_ = data;
    value.size_ = size;
    value.kind_ = Kind::kBytes;
    return value;
  }
  template <class T>
  static Value of(const T& argument) {
    if constexpr (std::is_class_v<T> && !std::same_as<T, DevicePtr> && !std::same_as<T, Value>) {
      static_assert(std::is_trivially_copyable_v<T>, "a kernel argument is copied byte by byte");
      return bytes(&argument, sizeof(T));
    } else {
      return Value(argument);
    }
  }

  [[nodiscard]] Kind kind() const { return kind_; }
  // Of the number, or of what the pointer points to. Meaningful only if typed().
  [[nodiscard]] DataType type() const { return type_; }
  [[nodiscard]] bool typed() const { return typed_; }
  // An address, a float's bits, or an integer widened with its sign.
  [[nodiscard]] std::uint64_t bits() const { return bits_; }
  [[nodiscard]] const void* data() const { return kind_ == Kind::kBytes ? object_ : &bits_; }
  [[nodiscard]] std::size_t size() const { return size_; }

 private:
  static_assert(std::endian::native == std::endian::little);

  std::uint64_t bits_ = 0;
  const void* object_ = nullptr;
  std::size_t size_ = 8;
  Kind kind_ = Kind::kPointer;
  DataType type_ = DataType::kU8;
  bool typed_ = false;
};

// A view of values: a braced list, an array or a vector.
class Values : public std::span<const Value> {
 public:
  Values() = default;
  template <std::ranges::contiguous_range Range>
    requires std::same_as<std::ranges::range_value_t<Range>, Value>
  Values(const Range& values) : span(values) {}
  Values(std::initializer_list<Value> values) : span(values.begin(), values.size()) {}
};

// A view of device pointers: a braced list, or an array or vector of DevicePtr, T* or CUdeviceptr.
class Pointers {
 public:
  Pointers() = default;
  Pointers(std::initializer_list<DevicePtr> pointers) : Pointers(std::span(pointers)) {}
  template <std::ranges::contiguous_range Range>
    requires std::convertible_to<std::ranges::range_value_t<Range>, DevicePtr> &&
             (sizeof(std::ranges::range_value_t<Range>) == sizeof(DevicePtr))
  Pointers(const Range& pointers) : bytes_(std::as_bytes(std::span(pointers))) {}

  [[nodiscard]] std::size_t size() const { return bytes_.size() / sizeof(DevicePtr); }
  DevicePtr operator[](std::size_t index) const {
    unsigned long long address = 0;
    std::memcpy(&address, bytes_.data() + (index * sizeof(address)), sizeof(address));
    return address;
  }

 private:
  std::span<const std::byte> bytes_;
};

// The arguments as a graph executor has them. They bind by role in the signature's order, `inout`
// from the outputs. With no signature the order is inputs, outputs, workspaces, scalars.
struct Lists {
  Pointers inputs{};
  Pointers workspaces{};
  Pointers outputs{};
  Values scalars{};  // every parameter that is not a pointer
};

}  // namespace kiln
