#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>

#include "formats/npy.h"
#include "kiln/conv/problem.h"

namespace kiln::tools {

// Repeated, this byte is a NaN in every floating-point type, and -1 in an integer.
inline constexpr std::uint8_t kPoison = 0xff;

enum class Fill {
  kIntegers,    // uniform from -2 to 2
  kGaussian,    // mean 0, and deviation_of() the type
  kIdentity,    // 1 where the first two indices are equal and the rest are central, else 0
  kSequential,  // 0 to 255, over and over, with the last axis fastest
  kZeros,
  kOnes,
};

std::optional<Fill> parse_fill(std::string_view name);

// 1, but about a quarter of an 8-bit type's range, as a scale from a tensor's amax makes it.
double deviation_of(DataType type);

// A strided tensor in host memory.
class HostTensor {
 public:
  // The elements are left unset, and any gaps between them are poisoned.
  explicit HostTensor(const conv::Tensor& layout);
  // Converts any element type. The array is indexed as the tensor is, and has as many elements.
  HostTensor(const conv::Tensor& layout, const Array& array);

  [[nodiscard]] const conv::Tensor& layout() const { return layout_; }
  [[nodiscard]] std::byte* data() { return data_.get(); }
  [[nodiscard]] const std::byte* data() const { return data_.get(); }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }
  // Whether the elements fill the memory from the first to the last.
  [[nodiscard]] bool dense() const;

  [[nodiscard]] double at(const Dims& index) const;
  void set(const Dims& index, double value);
  void fill(Fill fill, std::uint64_t seed);

  // NumPy has no bfloat16 or fp8, so those become f32.
  [[nodiscard]] Array to_array() const;

 private:
  struct Free {
    void operator()(std::byte* memory) const;
  };

  conv::Tensor layout_;
  std::size_t bytes_;
  std::unique_ptr<std::byte, Free> data_;
};

// Element `position` of `array`, whatever its type.
double value_at(const Array& array, std::int64_t position);

// A well-mixed function of its argument (SplitMix64), for seeded data that threads can share out.
std::uint64_t mix(std::uint64_t value);

}  // namespace kiln::tools
