#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <typeinfo>

#include "kiln/value.h"

namespace kiln {

// The value of a template argument or a tunable: an integer or a type.
class KILN_API StaticValue {
 public:
  template <std::integral Integer>
  StaticValue(Integer number) : text_(std::to_string(+number)) {}
  StaticValue(DataType type) : text_(to_string(type)) {}
  // "64", "true", "f16", "float", or the name of a type of the kernel's source.
  StaticValue(std::string_view text);
  StaticValue(const char* text) : StaticValue(std::string_view(text)) {}
  StaticValue(const std::string& text) : StaticValue(std::string_view(text)) {}
  // See type<T>().
  StaticValue(const std::type_info& type, std::size_t size);

  // One spelling for each value: "f32" for float, "1" for true.
  [[nodiscard]] const std::string& text() const { return text_; }
  [[nodiscard]] std::optional<std::int64_t> integer() const;
  [[nodiscard]] std::optional<DataType> data_type() const { return parse_data_type(text_); }
  // As the device's compiler reads it: "float" for f32.
  [[nodiscard]] std::string source_text() const;
  // Of a type that was passed as a type; otherwise zero.
  [[nodiscard]] std::size_t size() const { return size_; }
  bool operator==(const StaticValue& other) const { return text_ == other.text_; }

 private:
  std::string text_;
  std::size_t size_ = 0;
};

// A type as a template argument. A class must have the same name in the kernel's source.
template <class T>
StaticValue type() {
  if constexpr (std::is_arithmetic_v<T>) {
    return data_type_of<std::remove_cv_t<T>>();
  } else {
    return {typeid(T), sizeof(T)};
  }
}

// By name, as in {{"T", kiln::type<float>()}, {"tile", 32}}.
using StaticValues = std::map<std::string, StaticValue, std::less<>>;

// "T=f32,tile=32", and back.
KILN_API std::string to_string(const StaticValues& values);
KILN_API StaticValues parse_static_values(std::string_view text);

}  // namespace kiln
