#include "reference/activation.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "kiln/error.h"

namespace kiln::conv {

double roundoff(DataType type) { return type == DataType::kF64 ? 0x1p-52 : 0x1p-24; }

bool in_quarters(double value) { return value * 4 == std::floor(value * 4); }

ActivationFunction ActivationFunction::of(Activation kind, std::optional<double> coefficient) {
  if (kind == Activation::kExpression)
    throw Error(ErrorCode::kUnsupported, "the CPU reference can't evaluate a CUDA expression");
  return {kind, coefficient.value_or(default_coefficient(kind))};
}

double ActivationFunction::operator()(double v) const {
  if (std::isnan(v)) return v;
  switch (kind) {
    case Activation::kRelu: return std::max(v, 0.0);
    case Activation::kClippedRelu: return std::min(std::max(v, 0.0), coefficient);
    case Activation::kLeakyRelu: return v > 0 ? v : coefficient * v;
    case Activation::kElu: return v > 0 ? v : coefficient * std::expm1(v);
    case Activation::kSigmoid: return 1 / (1 + std::exp(-v));
    case Activation::kTanh: return std::tanh(v);
    case Activation::kGelu: return v / 2 * std::erfc(-v / std::numbers::sqrt2);
    case Activation::kSilu: return v / (1 + std::exp(-v));
    default: return v;
  }
}

double ActivationFunction::slope() const {
  constexpr double kSlopeOfGelu = 1.13;
  const bool sloped = kind == Activation::kLeakyRelu || kind == Activation::kElu;
  return std::max(kind > Activation::kLeakyRelu ? kSlopeOfGelu : 1.0,
                  sloped ? std::abs(coefficient) : 0.0);
}

bool ActivationFunction::is_exact() const {
  return kind <= Activation::kRelu || (kind <= Activation::kLeakyRelu && in_quarters(coefficient));
}

// They are good to a few units in the last place.
double ActivationFunction::function_error(double v, DataType type) const {
  return kind > Activation::kLeakyRelu ? 16 * roundoff(type) * slope() * (1 + std::abs(v)) : 0;
}

ReferenceValue ActivationFunction::bounded(const ReferenceValue& v, DataType type) const {
  constexpr double kSpecialFunctionUnitError = 1e-5;
  ReferenceValue result{.value = (*this)(v.value)};
  if (!std::isfinite(v.value)) return result;
  result.error = slope() * v.error + function_error(v.value, type);
  if (v.error != 0 || !is_exact()) result.error += 2 * roundoff(type) * std::abs(result.value);
  if (size_of(type) == 2 && (kind == Activation::kSigmoid || kind == Activation::kSilu))
    result.error += kSpecialFunctionUnitError * std::abs(result.value);
  return result;
}

}  // namespace kiln::conv
