#pragma once

#include <map>
#include <vector>

#include "reference/activation.h"

// The backward passes of the activation and the norm around a convolution. Problems are validated.
namespace kiln::conv {

class ReferenceDerivative {
 public:
  // The operands must outlive it.
  ReferenceDerivative(const Problem& problem, const ReferenceInputs& inputs);

  // Rounds the output at `index`, and multiplies it by the derivative. Its error is carried
  // through.
  [[nodiscard]] ReferenceValue operator()(const Dims& index, const ReferenceValue& gradient) const;

 private:
  [[nodiscard]] double argument(const Dims& index) const;
  [[nodiscard]] double slope_at(double v) const;

  Derivative derivative_;
  Tensor layout_;
  ActivationFunction activation_;
  const void* given_ = nullptr;  // kRaw or kActivated
  const void* a_ = nullptr;
  const void* b_ = nullptr;
};

// The derivative's further outputs, from the main one as it is stored, in the order of their
// memory.
std::map<OperandId, std::vector<ReferenceValue>> reference_gradient_sums(
    const Problem& problem, const ReferenceInputs& inputs, const void* output);

// Writes kRawGradient. Its formula is two fused multiply-adds, so it is due exactly.
void write_raw_gradient(const Problem& problem, const ReferenceInputs& inputs, void* raw_gradient);

}  // namespace kiln::conv
