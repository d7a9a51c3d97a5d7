#include "conv/pair.h"

#include "conv/executable.h"

namespace kiln::conv {
namespace {

Tensor middle(const Problem& problem) {
  return Tensor::packed(problem.y.type, problem.y.shape, Layout::kChannelsLast);
}

void copy_epilogue_operands(const Epilogue& epilogue, const Operands& from, bool second,
                            Operands& to) {
  if (epilogue.bias)
    to.set(kBias, required(from, second ? kBias1 : kBias, second ? "bias1" : "bias"));
  if (epilogue.scale)
    to.set(kScale, required(from, second ? kScale1 : kScale, second ? "scale1" : "scale"));
  if (epilogue.residual) to.set(kZ, required(from, second ? kZ1 : kZ, second ? "z1" : "z"));
}

}  // namespace

Problem first_convolution(Problem problem) {
  if (problem.second) problem.y = middle(problem);
  problem.second.reset();
  return problem;
}

Problem second_convolution(const Problem& problem) {
  const SecondConvolution& second = *problem.second;
  return {.x = middle(problem),
          .w = second.w,
          .y = second.y,
          .window = second.window,
          .epilogue = second.epilogue,
          .math = problem.math};
}

std::size_t middle_bytes(const Problem& problem) {
  return workspace_for(middle(problem).span_bytes());
}

PairOperands split_operands(const Problem& problem, const Operands& operands) {
  const std::size_t taken = middle_bytes(problem);
  const DevicePtr between = aligned_workspace(operands);
  const DevicePtr rest = operands.workspace() + static_cast<std::int64_t>(taken);
  PairOperands split;
  split.first.set(kX, required(operands, kX, "x"))
      .set(kW, required(operands, kW, "w"))
      .set(kY, between);
  split.second.set(kX, between)
      .set(kW, required(operands, kW1, "w1"))
      .set(kY, required(operands, kY, "y"));
  copy_epilogue_operands(problem.epilogue, operands, false, split.first);
  copy_epilogue_operands(problem.second->epilogue, operands, true, split.second);
  split.first.workspace(rest, operands.workspace_size() - taken);
  split.second.workspace(rest, operands.workspace_size() - taken);
  return split;
}

}  // namespace kiln::conv
