#include "base/number.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <utility>

namespace kiln {
namespace {

constexpr double kLastRoundedToE4M3 = 464;  // half a step past its largest number

struct FloatFormat {
  int exponent_bits;
  int fraction_bits;
  bool has_infinity = true;  // else only all ones is NaN, and the top exponent holds numbers too

  [[nodiscard]] int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  [[nodiscard]] std::uint64_t sign() const { return 1ULL << (exponent_bits + fraction_bits); }
  // The first magnitude past the finite ones.
  [[nodiscard]] std::uint64_t end() const {
    return sign() - (has_infinity ? 1ULL << fraction_bits : 1);
  }
};

FloatFormat format_of(DataType type) {
  if (type == DataType::kF16) return {5, 10};
  if (type == DataType::kBF16) return {8, 7};
  if (type == DataType::kE4M3) return {4, 3, false};
  if (type == DataType::kE5M2) return {5, 2};
  return type == DataType::kF32 ? FloatFormat{8, 23} : FloatFormat{11, 52};
}

// Going through float would round twice.
std::uint64_t narrow(double value, FloatFormat format) {
  if (std::isnan(value)) return format.sign() - 1;
  const auto bits = std::bit_cast<std::uint64_t>(value);
  const std::uint64_t sign = std::signbit(value) ? format.sign() : 0;
  const int exponent = static_cast<int>(bits >> 52 & 0x7ff) - 1023 + format.bias();
  const int dropped = 52 - format.fraction_bits + std::max(0, 1 - exponent);
  if (dropped > 54) return sign;

  const std::uint64_t significand = (bits & ((1ULL << 52) - 1)) | 1ULL << 52;
  const std::uint64_t odd = significand >> dropped & 1;
  const std::uint64_t kept = (significand + (1ULL << (dropped - 1)) - 1 + odd) >> dropped;
  // The leading one, and any carry out of the fraction, add to the exponent field.
  const auto field = static_cast<std::uint64_t>(std::max(0, exponent - 1));
  const std::uint64_t most = format.end() - (format.has_infinity ? 0 : 1);
  return sign | std::min((field << format.fraction_bits) + kept, most);
}

double widen(std::uint64_t bits, FloatFormat format) {
  const std::uint64_t magnitude = bits & (format.sign() - 1);
  const auto field = static_cast<int>(magnitude >> format.fraction_bits);
  const int below = std::max(field, 1) - 1;
  const auto units =
      static_cast<double>(magnitude - (static_cast<std::uint64_t>(below) << format.fraction_bits));
  double value = std::ldexp(units, below + 1 - format.bias() - format.fraction_bits);
  if (magnitude >= format.end())
    value = format.has_infinity && magnitude == format.end() ? INFINITY : NAN;
  return (bits & format.sign()) != 0 ? -value : value;
}

double to_double(std::uint64_t bits, DataType type) {
  if (type == DataType::kF64) return std::bit_cast<double>(bits);
  if (type == DataType::kF32) return std::bit_cast<float>(static_cast<std::uint32_t>(bits));
  if (is_floating(type)) return widen(bits, format_of(type));
  if (is_signed_integer(type)) return static_cast<double>(static_cast<std::int64_t>(bits));
  return static_cast<double>(bits);
}

}  // namespace

std::uint64_t from_double(double value, DataType type) {
  if (type == DataType::kF64) return std::bit_cast<std::uint64_t>(value);
  if (type == DataType::kF32) return std::bit_cast<std::uint32_t>(static_cast<float>(value));
  return narrow(value, format_of(type));
}

std::optional<std::uint64_t> convert_number(std::uint64_t bits, DataType from, DataType to) {
  if (is_floating(to)) {
    const double value = to_double(bits, from);
    const std::uint64_t result = from_double(value, to);
    if (std::isfinite(value) && !is_finite(result, to)) return std::nullopt;
    if (to == DataType::kE4M3 && std::abs(value) > kLastRoundedToE4M3) return std::nullopt;
    return result;
  }
  if (is_floating(from)) return std::nullopt;
  const bool negative = is_signed_integer(from) && static_cast<std::int64_t>(bits) < 0;
  if (negative && !is_signed_integer(to)) return std::nullopt;
  const std::size_t width =
      to == DataType::kBool ? 1 : (8 * size_of(to)) - (is_signed_integer(to) ? 1 : 0);
  if (std::cmp_greater(std::bit_width(negative ? ~bits : bits), width)) return std::nullopt;
  return bits;
}

std::uint64_t load_number(const void* data, DataType type) {
  std::uint64_t bits = 0;
  std::memcpy(&bits, data, size_of(type));
  if (!is_signed_integer(type)) return bits;
  const std::size_t spare = 64 - (8 * size_of(type));
  return static_cast<std::uint64_t>(static_cast<std::int64_t>(bits << spare) >> spare);
}

bool is_finite(std::uint64_t bits, DataType type) {
  if (!is_floating(type)) return true;
  const FloatFormat format = format_of(type);
  return (bits & (format.sign() - 1)) < format.end();
}

std::string format_number(std::uint64_t bits, DataType type) {
  if (type == DataType::kF64) return fmt::format("{}", to_double(bits, type));
  if (is_floating(type)) return fmt::format("{}", static_cast<float>(to_double(bits, type)));
  if (is_signed_integer(type)) return fmt::format("{}", static_cast<std::int64_t>(bits));
  return fmt::format("{}", bits);
}

}  // namespace kiln
