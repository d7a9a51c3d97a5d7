#include "conv_gpu/random_case.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "verify/random_problem.h"

namespace kiln::testing {
namespace {

using conv::Pass;
using conv::Problem;
using conv::Tensor;
using tools::Dice;
using tools::Fill;

// Packed, with its axes in the same order in memory.
Tensor reshaped(const Tensor& tensor, const Dims& shape) {
  const bool channels_last = tensor.strides[1] < tensor.strides[shape.size() - 1];
  return Tensor::packed(tensor.type, shape,
                        channels_last ? conv::Layout::kChannelsLast : conv::Layout::kChannelsFirst);
}

// The same layer on another batch and other image sizes, larger or smaller.
Problem resized(Problem problem, Dice& dice) {
  Dims x = problem.x.shape;
  x[0] += dice.between(1, 3);
  for (std::size_t axis = 2; axis < x.size(); ++axis) {
    const std::int64_t reach = (problem.w.shape[axis] - 1) * problem.window.dilation[axis - 2] + 1;
    x[axis] = std::max(reach, dice.between(x[axis] / 2, x[axis] * 2));
    if (const conv::Window& window = problem.window; window.padding != conv::Padding::kZeros)
      x[axis] = std::max({x[axis], window.pad_low[axis - 2] + 1, window.pad_high[axis - 2] + 1});
  }
  problem.x = reshaped(problem.x, x);
  problem.y = reshaped(problem.y, conv::output_shape(x, problem.w.shape, problem.window));
  if (auto& z = problem.epilogue.residual) z = reshaped(*z, conv::output_of(problem).shape);
  return conv::validated(problem);
}

void misalign(Case& test, Dice& dice) {
  std::vector<tools::Operand> operands = inputs_of(test.call);
  std::ranges::copy(outputs_of(test.call), std::back_inserter(operands));
  const std::int64_t certain = dice.between(0, std::ssize(operands) - 1);
  for (std::int64_t i = 0; i < std::ssize(operands); ++i) {
    if (i != certain && dice.percent(70)) continue;
    test.placement.misalignment[operands[i].id] =
        size_of(operands[i].tensor.type) * dice.among({1, 2, 3, 4, 8});
  }
  test.placement.workspace_misalignment = dice.among({0, 0, 1, 16});
}

Case draw_case(Dice& dice, std::uint64_t seed, const tools::Parts& parts) {
  const bool exact = dice.percent(parts == tools::Parts{} ? 65 : 45);
  Case test{.name = fmt::format("seed{}", seed),
            .call = tools::random_call(dice, tools::random_kind(dice), exact, parts),
            .fill = exact ? Fill::kIntegers : Fill::kGaussian,
            .seed = seed};
  const Problem& problem = test.call.problem;
  if (dice.percent(8)) test.options.workspace_limit = 0;
  test.options.deterministic = dice.percent(10);
  test.plant_nan = !exact && dice.percent(30);
  test.options.contain_nan = test.plant_nan && seed % 4 == 0;
  test.options.runtime_shapes = dice.percent(15);
  if (test.options.runtime_shapes && !problem.second && problem.pass != Pass::kBackwardBias) {
    test.planned = resized(problem, dice);
  } else if (exact && problem.epilogue.activation == conv::Activation::kLeakyRelu &&
             dice.percent(50)) {
    test.planned = problem;
    test.planned->epilogue.activation = conv::Activation::kExpression;
    test.planned->epilogue.expression = "v > 0 ? v : coefficient * v";
  }
  if (dice.percent(8)) misalign(test, dice);
  return test;
}

}  // namespace

Case random_case(std::uint64_t seed) {
  Dice dice(seed);
  return draw_case(dice, seed, {});
}

Case random_case_with_parts(std::uint64_t seed) {
  Dice dice(~seed << 1);
  Case test = draw_case(dice, seed, tools::random_parts(dice));
  const Problem& problem = test.call.problem;
  if (test.fill == Fill::kGaussian && (problem.statistics || problem.channel_norm) &&
      !test.planned && dice.percent(40)) {
    move_mean_far(test);
  }
  if (test.fill == Fill::kIntegers && problem.prologue &&
      problem.prologue->activation == conv::Activation::kLeakyRelu && dice.percent(50)) {
    if (!test.planned) test.planned = problem;
    test.planned->prologue->activation = conv::Activation::kExpression;
    test.planned->prologue->expression = "(a * x + b) * (a * x + b > 0 ? 1 : coefficient)";
  }
  return test;
}

void move_mean_far(Case& test) {
  Problem& problem = test.call.problem;
  conv::Epilogue& epilogue = problem.second ? problem.second->epilogue : problem.epilogue;
  conv::Scalars& scalars = problem.second ? test.call.second : test.call.scalars;
  const Dims& w = (problem.second ? problem.second->w : problem.w).shape;
  epilogue.bias = true;
  epilogue.activation = conv::Activation::kIdentity;
  scalars.alpha = std::sqrt(static_cast<double>(w[0]) / static_cast<double>(w.product()));
  scalars.gamma = 1000;
  test.fill = Fill::kGaussian;
  test.edit = [id = problem.second ? conv::kBias1 : conv::kBias](tools::HostData& data) {
    data.inputs.at(id).fill(Fill::kOnes, 0);
  };
}

}  // namespace kiln::testing
