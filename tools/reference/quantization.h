#pragma once

#include <algorithm>
#include <cmath>

#include "reference/reference.h"
#include "reference/reference_sums.h"

// What 8-bit problems add to the reference.
namespace kiln::conv {

// Those of Quantization. Each is 1 where the problem has none.
class ReferenceScales {
 public:
  ReferenceScales() = default;
  ReferenceScales(const Problem& problem, const ReferenceInputs& inputs);

  [[nodiscard]] double of_sum(std::int64_t channel) const { return source_ * of_filter(channel); }
  [[nodiscard]] double of_residual() const { return residual_; }
  // With the host's.
  [[nodiscard]] double of_output() const {
    const double scale = host_output_ * output_;
    return std::copysign(std::max(std::abs(scale), 0x1p-127), scale);
  }

  // Whether each factor that comes before the activation is a whole multiple of 1/4.
  [[nodiscard]] bool in_quarters(std::int64_t channel) const;
  [[nodiscard]] ReferenceValue divided(const ReferenceValue& v) const;
  // The largest magnitude that `results` had before they were divided.
  [[nodiscard]] ReferenceValue amax_of(std::span<const ReferenceValue> results) const;

 private:
  [[nodiscard]] double of_filter(std::int64_t channel) const;

  double source_ = 1, residual_ = 1, output_ = 1, host_output_ = 1;
  const void* filter_ = nullptr;
  bool for_each_channel_ = false;
};

// How far tensor cores may be from a sum of fp8 products. `integers` says that all are whole.
double fp8_sum_error(const Problem& problem, const ReferenceSum& sum, bool integers);

}  // namespace kiln::conv
