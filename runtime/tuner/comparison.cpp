#include "tuner/comparison.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <vector>

#include "base/number.h"

namespace kiln {
namespace {

struct Precision {
  double tolerance;        // a few roundings, or what a long sum in another order can differ by
  double smallest_normal;  // below which roundings stop shrinking
};

Precision precision_of(DataType type) {
  if (type == DataType::kF16) return {0x1p-8, 0x1p-14};
  // One step, which is already far more than a sum's order can change.
  if (type == DataType::kE4M3) return {0x1p-3, 0x1p-6};
  if (type == DataType::kE5M2) return {0x1p-2, 0x1p-14};
  if (type == DataType::kF64) return {0x1p-36, std::numeric_limits<double>::min()};
  return {type == DataType::kBF16 ? 0x1p-6 : 0x1p-13, std::numeric_limits<float>::min()};
}

class Elements {
 public:
  Elements(std::string_view bytes, DataType type) : bytes_(bytes), type_(type) {}

  [[nodiscard]] std::size_t size() const { return bytes_.size() / size_of(type_); }
  [[nodiscard]] std::uint64_t bits(std::size_t index) const {
    return load_number(&bytes_[index * size_of(type_)], type_);
  }
  double operator[](std::size_t index) const {
    return std::bit_cast<double>(*convert_number(bits(index), type_, DataType::kF64));
  }

 private:
  std::string_view bytes_;
  DataType type_;
};

// A sum whose terms cancel is small, but its error is that of its neighbours, which didn't cancel.
// Their scale is taken from the lower quartile of the distinct magnitudes, so that neither
// outliers nor a mask's fill value can raise it.
double scale_around(const Elements& expected, std::size_t index) {
  constexpr std::size_t kReach = 32;
  constexpr double kPeakOverQuartile = 8;  // about that of so many normal samples
  std::vector<double> near;
  for (std::size_t i = index - std::min(index, kReach);
       i < std::min(index + kReach + 1, expected.size()); ++i) {
    if (const double value = expected[i]; std::isfinite(value)) near.push_back(std::abs(value));
  }
  std::ranges::sort(near);
  near.erase(std::ranges::unique(near).begin(), near.end());
  return std::min(kPeakOverQuartile * near[(near.size() - 1) / 4], near.back());
}

bool is_close(const Elements& expected, std::size_t index, double got, const Precision& precision) {
  const double want = expected[index];
  if (!std::isfinite(want)) return std::isnan(want) && std::isnan(got);
  const auto within = [&](double scale) {
    return std::abs(got - want) <= precision.tolerance * scale;
  };
  return within(std::max(std::abs(want), precision.smallest_normal)) ||
         within(scale_around(expected, index));
}

}  // namespace

std::string compare_outputs(const Param& param, std::string_view expected, std::string_view actual,
                            std::optional<double> tolerance) {
  if (expected == actual) return {};
  Precision precision = precision_of(param.type);
  if (tolerance) precision.tolerance = *tolerance;
  const Elements want(expected, param.type);
  const Elements got(actual, param.type);
  for (std::size_t i = 0; i < want.size(); ++i) {
    if (want.bits(i) == got.bits(i)) continue;
    if (is_floating(param.type) && is_close(want, i, got[i], precision)) continue;
    return fmt::format("{}[{}] is {}, but the default gives {}", param.name, i,
                       format_number(got.bits(i), param.type),
                       format_number(want.bits(i), param.type));
  }
  return {};
}

}  // namespace kiln
