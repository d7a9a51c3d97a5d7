#pragma once

#include "boundary.h"
#include "kiln/conv/problem.h"

// A convolution's problem and operands, from their structs in C.
namespace kiln::c {

conv::Tensor to_tensor(const kiln_tensor& given);
std::optional<conv::Tensor> to_optional_tensor(const kiln_tensor& given);
conv::Problem to_problem(const kiln_conv_problem* pointer);

// Where kiln_conv_operands has an operand's address.
struct OperandField {
  OperandId id = 0;
  const char* name = nullptr;
  std::size_t offset = 0;
};

std::vector<OperandField> fields_of(const conv::Problem& problem);
kiln_conv_operands read_operands(const kiln_conv_operands* pointer);
Operands to_operands(const kiln_conv_operands& given, std::span<const OperandField> fields);

}  // namespace kiln::c
