#pragma once

#include <map>
#include <span>
#include <vector>

#include "reference/activation.h"

// What a problem computes from its output as that is stored.
namespace kiln::conv {

class ReferenceChannelNorm {
 public:
  // `problem` is validated and has a channel norm.
  ReferenceChannelNorm(const Problem& problem, const ReferenceInputs& inputs);

  // Replaces all the channels of a pixel of the output, which needn't be rounded yet, by their
  // normalised values. Their errors are carried through.
  void apply(std::span<ReferenceValue> pixel) const;
  // The same for a pixel of an output in host memory.
  [[nodiscard]] std::vector<ReferenceValue> at(const Tensor& layout, const void* output,
                                               const Dims& pixel) const;
  // Rounds every normalised value into `normalized`, which may be `output`.
  void write(const Tensor& layout, const void* output, void* normalized) const;

 private:
  Norm norm_;
  DataType type_;
  double epsilon_;
  ActivationFunction activation_;
  std::vector<double> weight_, bias_;
};

// kMean and kVariance of `output`, and kNextA and kNextB if the problem has them, each in the order
// of its memory. An error in a cancels in a * x + b only if b was made from that very a. So if
// `next_a` is given, it is what kNextB is computed from.
std::map<OperandId, std::vector<ReferenceValue>> reference_statistics(const Problem& problem,
                                                                      const ReferenceInputs& inputs,
                                                                      const void* output,
                                                                      const void* next_a = nullptr);

}  // namespace kiln::conv
