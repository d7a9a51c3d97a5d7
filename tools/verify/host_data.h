#pragma once

#include <filesystem>
#include <map>
#include <string_view>
#include <vector>

#include "reference/reference.h"
#include "verify/host_tensor.h"

namespace kiln::tools {

// One execution of a convolution, without its data.
struct Call {
  conv::Problem problem;  // validated
  conv::Scalars scalars;
  conv::Scalars second;
  bool in_place = false;  // the last residual is the output itself
};

struct Operand {
  OperandId id = 0;
  std::string_view name;  // "x", "dy", "bias1" and so on
  conv::Tensor tensor;
};

// What a call reads. That includes its old output, where beta scales it.
std::vector<Operand> inputs_of(const Call& call);
// What it writes, the main output first.
std::vector<Operand> outputs_of(const Call& call);
Operand output_of(const Call& call);

using Outputs = std::map<OperandId, HostTensor>;

// Whether the CPU can compute the problem, which it can't if there is a CUDA expression.
bool has_reference(const conv::Problem& problem);

// The multiply-adds of a problem, those on padding included, and the bytes of its tensors.
double multiply_adds(const conv::Problem& problem);
std::int64_t tensor_bytes(const conv::Problem& problem);

// A call and its inputs.
struct HostData {
  Call call;
  std::map<OperandId, HostTensor> inputs;
  bool small_integers = false;

  // Each tensor gets its own numbers from the seed. An identity fill applies to the filters; the
  // other tensors are then integers, so that the result shows where each came from.
  //
  // An 8-bit problem gets scales that suit its data and its output's range. Those that it doesn't
  // keep in device memory multiply alpha, beta and output_scale in the result's `call`.
  static HostData generate(const Call& call, Fill fill, std::uint64_t seed);

  // These two read this object's tensors, so mustn't outlive them.
  [[nodiscard]] conv::ReferenceInputs reference_inputs(conv::Accuracy accuracy = {}) const;
  [[nodiscard]] conv::Reference reference(conv::Accuracy accuracy = {}) const;
  // Every output, as the reference computes it.
  [[nodiscard]] Outputs expected() const;

  // Writes problem.txt, the inputs, actual.npy and expected.npy. Outputs after the first go to
  // actual_NAME.npy and expected_NAME.npy.
  void save(const std::filesystem::path& folder, const Outputs& actual) const;
};

}  // namespace kiln::tools
