#include "pytorch/call.h"

namespace kiln::pytorch {
namespace {

using conv::Pass;

// conv::operands_of() is too slow for every call.
std::pair<OperandId, conv::Tensor> output_of(const conv::Problem& problem) {
  const conv::Tensor& y = problem.second ? problem.second->y : problem.y;
  switch (problem.pass) {
    case Pass::kForward: return {conv::kY, y};
    case Pass::kBackwardData: return {conv::kDx, problem.x};
    case Pass::kBackwardFilter: return {conv::kDw, problem.w};
    default:
      return {conv::kDbias, {problem.epilogue.vector_type.value_or(y.type), {y.shape[1]}, {1}}};
  }
}

AtenWindow aten_window(const conv::Problem& problem) {
  const conv::Window window = conv::validated(problem).window;
  AtenWindow aten{.stride = window.stride,
                  .padding = window.pad_low,
                  .dilation = window.dilation,
                  .transposed = problem.pass == Pass::kBackwardData,
                  .output_padding = Dims::filled(window.stride.size(), 0),
                  .groups = window.groups};
  for (std::size_t axis = 0; aten.transposed && axis < window.stride.size(); ++axis) {
    const std::int64_t reach = window.dilation[axis] * (problem.w.shape[axis + 2] - 1) + 1;
    const std::int64_t padded = problem.x.shape[axis + 2] + 2 * window.pad_low[axis];
    aten.output_padding[axis] = (padded - reach) % window.stride[axis];
  }
  return aten;
}

}  // namespace

const conv::Tensor& source_of(const conv::Problem& problem) {
  const bool reads_x = problem.pass == Pass::kForward || problem.pass == Pass::kBackwardFilter;
  return reads_x ? problem.x : problem.y;
}

conv::MathMode math_for(const conv::Problem& problem, const Switches& switches) {
  const bool tf32 = switches.tf32 && source_of(problem).type == DataType::kF32 &&
                    problem.pass != Pass::kBackwardBias;
  return tf32 ? conv::MathMode::kAllowTf32 : conv::MathMode::kStrict;
}

void Call::apply_switches() { problem.math = math_for(problem, switches); }

conv::Sizes sizes_of(const conv::Problem& problem) {
  if (const auto& second = problem.second) return {problem.x, second->y, second->epilogue.residual};
  return {problem.x, problem.y, problem.epilogue.residual};
}

void Call::execute(const conv::Plan& plan, const conv::Sizes* sizes, std::size_t workspace,
                   Stream stream) {
  launch(plan, sizes, workspace, stream, false);
}

void Call::rehearse(const conv::Plan& plan, Stream stream) {
  // PyTorch's times include its own copies.
  for (const Bound& each : std::span(bound_).first(count_)) each.operand->forget_copy();
  const conv::Sizes sizes = sizes_of(problem);
  launch(plan, &sizes, plan.workspace_size(sizes), stream, true);
}

void Call::launch(const conv::Plan& plan, const conv::Sizes* sizes, std::size_t workspace,
                  Stream stream, bool rehearsal) {
  const auto [id, layout] = output_of(problem);
  Operands operands;
  for (const Bound& each : std::span(bound_).first(count_)) {
    if (!rehearsal || each.id != id) operands.set(each.id, each.operand->address());
  }
  if (!operands.find(id)) {
    if (!output_) output_ = Tensor::empty(layout, device);
    operands.set(id, output_.address());
  }
  // The allocator hands this memory on only to later work on the same stream.
  const Tensor scratch = workspace > 0 ? Tensor::workspace(workspace, device) : Tensor();
  if (scratch) operands.workspace(scratch.address(), workspace);
  plan.execute(operands, stream, {numbers.scalars, numbers.second, sizes});
}

const Tensor& Call::source(OperandId id) const {
  const auto* found = std::ranges::find(bound_, id, &Bound::id);
  return found == bound_.end() ? Tensor::none() : found->operand->source();
}

void Call::execute_on_pytorch() const {
  if (problem.pass == Pass::kBackwardBias) {
    // As the bias gradient of a 1x1 layer, whose input and weight are never read.
    const std::size_t rank = problem.y.shape.size();
    conv::Tensor filter{problem.y.type, Dims::filled(rank, 1), Dims::filled(rank, 0)};
    filter.shape[0] = filter.shape[1] = problem.y.shape[1];
    stock_backward(source(conv::kDy), source(conv::kDy), Tensor::empty(filter, device),
                   Dims{filter.shape[0]}, {{1}, {0}, {1}, false, {0}}, {false, false, true});
  } else if (problem.pass == Pass::kBackwardFilter) {
    stock_backward(source(conv::kDy), source(conv::kX), Tensor::empty(problem.w, device),
                   std::nullopt, aten_window(problem), {false, true, false});
  } else {
    stock_forward(source(problem.pass == Pass::kForward ? conv::kX : conv::kDy), source(conv::kW),
                  source(conv::kBias), aten_window(problem), switches);
  }
}

}  // namespace kiln::pytorch
