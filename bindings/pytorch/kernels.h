#pragma once

#include <exception>
#include <string>
#include <vector>

#include "pytorch/tensor.h"

// The boxed kernels that PyTorch's dispatcher calls.
namespace kiln::pytorch {

// aten::_convolution is where every forward pass arrives, a traced model's too.
void aten_convolution(IValue* stack, std::uint64_t arguments, std::uint64_t results);
void aten_convolution_backward(IValue* stack, std::uint64_t arguments, std::uint64_t results);

// Their schemas are in kiln/torch/_operators.py.
void kiln_convolution(IValue* stack, std::uint64_t arguments, std::uint64_t results);
void kiln_convolution_pair(IValue* stack, std::uint64_t arguments, std::uint64_t results);
// Theirs are in kiln/torch/_quantized.py.
void kiln_quantized_convolution(IValue* stack, std::uint64_t arguments, std::uint64_t results);
void kiln_quantized_convolution_amax(IValue* stack, std::uint64_t arguments, std::uint64_t results);

// PyTorch makes a plain RuntimeError of whatever those four throw. This is the original, once.
std::exception_ptr take_operator_error();

// Its schema is in kiln/torch/_fused.py.
void kiln_fused_convolution_out(IValue* stack, std::uint64_t arguments, std::uint64_t results);

// A call of that operator, as a graph's compiler knows it before the tensors exist.
struct PlannedCall {
  std::vector<conv::Tensor> inputs;
  std::vector<conv::Tensor> results;
  std::string options;
  Device device;
};

// As the Router's functions of these names.
void prepare(const PlannedCall& planned, bool sizes_vary);
std::string doubt_about(const PlannedCall& planned);
double estimate_us(const PlannedCall& planned);

}  // namespace kiln::pytorch
