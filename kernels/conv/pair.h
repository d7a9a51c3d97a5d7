#pragma once

#include "conv/step.h"
#include "kiln/conv/problem.h"

// A problem with a second convolution, as two problems and a tensor in the workspace.
namespace kiln::conv {

// Each takes a validated problem. The first returns one with no second as it is.
Problem first_convolution(Problem problem);
Problem second_convolution(const Problem& problem);

// The workspace that the tensor in between takes, at the start.
std::size_t middle_bytes(const Problem& problem);

struct PairOperands {
  Operands first;
  Operands second;
};

// The caller has checked the size of the workspace.
PairOperands split_operands(const Problem& problem, const Operands& operands);

}  // namespace kiln::conv
