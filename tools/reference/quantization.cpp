#include "reference/quantization.h"

#include <algorithm>
#include <cmath>

#include "reference/activation.h"
#include "reference/host_element.h"

namespace kiln::conv {
namespace {

bool is_power_of_two(double value) {
  int exponent = 0;
  return std::abs(std::frexp(value, &exponent)) == 0.5;
}

}  // namespace

ReferenceScales::ReferenceScales(const Problem& problem, const ReferenceInputs& inputs)
    : host_output_(inputs.scalars.output_scale),
      for_each_channel_(problem.quantization.filter_scale == FilterScale::kChannel) {
  const Quantization& given = problem.quantization;
  const auto read = [&](OperandId id) { return load_element(DataType::kF32, inputs.need(id), 0); };
  if (given.source_scale) source_ = read(kSourceScale);
  if (given.residual_scale) residual_ = read(kResidualScale);
  if (given.output_scale) output_ = read(kOutputScale);
  if (given.filter_scale != FilterScale::kNone) filter_ = inputs.need(kFilterScale);
}

double ReferenceScales::of_filter(std::int64_t channel) const {
  if (filter_ == nullptr) return 1;
  return load_element(DataType::kF32, filter_, for_each_channel_ ? channel : 0);
}

bool ReferenceScales::in_quarters(std::int64_t channel) const {
  return std::ranges::all_of(std::array{source_, of_filter(channel), residual_}, conv::in_quarters);
}

// The host's scale, the product, its inverse and the result are each rounded to f32.
ReferenceValue ReferenceScales::divided(const ReferenceValue& v) const {
  if (host_output_ == 1 && output_ == 1) return v;
  const double size = std::abs(of_output());
  ReferenceValue result{v.value / of_output(), v.error / size, v.norm / size};
  if (!std::isfinite(result.value)) return {result.value};
  if (!is_power_of_two(host_output_) || !is_power_of_two(output_))
    result.error += 4 * roundoff(DataType::kF32) * (std::abs(result.value) + result.error);
  return result;
}

ReferenceValue ReferenceScales::amax_of(std::span<const ReferenceValue> results) const {
  double value = 0, low = 0, high = 0;
  for (const ReferenceValue& v : results) {
    if (std::isnan(v.value)) return {v.value};
    value = std::max(value, std::abs(v.value));
    low = std::max(low, std::abs(v.value) - v.error);
    high = std::max(high, std::abs(v.value) + v.error);
  }
  if (std::isinf(value)) return {value};
  const double size = std::abs(of_output());
  return {value * size, std::max(high - value, value - low) * size};
}

// A step adds 32 products to the running sum. It cuts each addend, towards zero, 13 bits below the
// first bit of the largest, and then the result likewise. So a cut takes less than 2^-13 of a
// partial sum, and those stay near the terms' norm plus the total.
//
//   - The cuts of terms of opposite signs cancel, and scatter by under 0.42 sqrt(terms) whole cuts.
//     This allows seven times that.
//   - Terms of the total's sign are in excess by about sqrt(terms) * total / norm.
//   - The results' cuts all shrink the sum.
//
// No run in the tensor cores has over kRun terms, and the runs' errors add up to no more than one
// run would have with the whole sum's norm and total.
double fp8_sum_error(const Problem& problem, const ReferenceSum& sum, bool integers) {
  constexpr double kCut = 0x1p-13, kStep = 32, kRun = 2304;
  const double norm = std::sqrt(sum.squares), total = std::abs(sum.value);
  const double terms = std::min(sum.terms, kRun);
  // No partial sum exceeds that of all the terms of one sign.
  if (norm == 0 || (integers && (std::sqrt(sum.terms) * norm + total) / 2 < 1 / kCut)) return 0;
  // A tap's channels may be padded to whole steps.
  const auto channels =
      static_cast<double>(source_of(problem).shape[1]) / static_cast<double>(problem.window.groups);
  const double steps = terms / channels * std::ceil(channels / kStep);
  const double cuts = std::min(std::sqrt(terms) * (3 + total / norm), terms) + steps;
  return cuts * kCut * (norm + total);
}

}  // namespace kiln::conv
