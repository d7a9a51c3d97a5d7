#pragma once

#include "reference/reference.h"

namespace kiln::conv {

// The relative error of one operation in a problem of this type: of float, or of double on both
// sides of the comparison.
double roundoff(DataType type);

// A multiple of a quarter, which scales small integers without rounding.
bool in_quarters(double value);

// An activation with its coefficient.
struct ActivationFunction {
  Activation kind = Activation::kIdentity;
  double coefficient = 0;

  // Refuses an expression, since only the GPU can evaluate it.
  static ActivationFunction of(Activation kind, std::optional<double> coefficient);

  [[nodiscard]] double operator()(double v) const;
  // The steepest that it gets.
  [[nodiscard]] double slope() const;
  // Whether it maps small multiples of a quarter without rounding.
  [[nodiscard]] bool is_exact() const;
  // What the GPU's exponential and error functions add at `v`.
  [[nodiscard]] double function_error(double v, DataType type) const;
  // Of a prologue or a channel norm whose result is then rounded to `type`.
  [[nodiscard]] ReferenceValue bounded(const ReferenceValue& v, DataType type) const;
};

}  // namespace kiln::conv
