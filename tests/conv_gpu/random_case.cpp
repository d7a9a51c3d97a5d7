#include "conv_gpu/random_case.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "kiln/error.h"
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

tools::Call any_call(Dice& dice, bool exact, const tools::Parts& parts) {
  return tools::random_call(dice, tools::random_kind(dice), exact, parts);
}

// Most are dense and channels-last, as are the layers that gain from 8 bits.
tools::Call quantizable_call(Dice& dice, bool exact, const tools::Parts& parts) {
  using enum tools::ProblemKind;
  const tools::ProblemKind kind =
      dice.percent(60)
          ? dice.among({kAligned, kAligned, kAligned, kManyTiles, kLongReduction})
          : dice.among({kAnything, kAnything, kChannelsFirst, kThin, kDepthwise, kNarrow});
  for (;;) {
    tools::Call call = tools::random_call(dice, kind, exact, parts);
    if (call.problem.pass <= Pass::kBackwardData) return call;
  }
}

// Padding and upsampling can make a data gradient's sums too long for i32.
bool takes_i8(const Problem& problem) {
  try {
    quantized(problem, DataType::kI8, DataType::kF32);
    return true;
  } catch (const Error& error) {
    if (std::string_view(error.what()).find("i32 holds only") == std::string_view::npos) throw;
    return false;
  }
}

tools::Call quantized_call(Dice& dice, bool exact, const tools::Parts& parts) {
  using enum DataType;
  tools::Call call = quantizable_call(dice, exact, parts);
  Problem& problem = call.problem;
  const DataType source =
      dice.percent(40) && takes_i8(problem) ? kI8 : dice.among({kE4M3, kE4M3, kE5M2});
  if (source == kI8 && !parts.channel_norm && !parts.statistics && dice.percent(15)) {
    problem.epilogue = {};
    return {quantized(problem, source, kI32)};
  }
  const DataType output =
      parts.channel_norm ? dice.among({kF32, kF16, kBF16})
                         : dice.among({kF32, kF16, kBF16, kE4M3, kI8, source == kI8 ? kI8 : kE4M3});
  const bool wide_vectors = dice.percent(40);
  problem = quantized(problem, source, output,
                      {.source_scale = dice.percent(50),
                       .filter_scale = static_cast<conv::FilterScale>(dice.between(0, 2)),
                       .residual_scale = problem.epilogue.residual && dice.percent(50),
                       .output_scale = dice.percent(size_of(output) == 1 ? 60 : 15),
                       .amax = dice.percent(40)});
  if (wide_vectors) problem.epilogue.vector_type = kF32;
  // The scales that come with the data already keep the sums near 1.
  if (!exact) call.scalars.alpha = dice.among({1.0, -0.7});
  // So that some of an 8-bit output saturates.
  if (dice.percent(20)) call.scalars.output_scale = exact ? 0.25 : 0.3;
  return call;
}

Case draw_case(Dice& dice, std::uint64_t seed, const tools::Parts& parts,
               decltype(any_call) draw_call = any_call) {
  const bool exact = dice.percent(parts == tools::Parts{} ? 65 : 45);
  Case test{.name = fmt::format("seed{}", seed),
            .call = draw_call(dice, exact, parts),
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

Case random_quantized_case(std::uint64_t seed) {
  Dice dice(~seed << 2);
  const int chance = dice.among({0, 30});
  return draw_case(dice, seed,
                   {.padding = dice.percent(chance),
                    .upsample = dice.percent(chance),
                    .channel_norm = dice.percent(chance),
                    .statistics = dice.percent(chance)},
                   quantized_call);
}

Problem quantized(Problem problem, DataType source, DataType output,
                  const conv::Quantization& quantization) {
  const bool forward = problem.pass == Pass::kForward;
  (forward ? problem.x : problem.y).type = source;
  (forward ? problem.y : problem.x).type = output;
  problem.w.type = source == DataType::kI8 ? source : DataType::kE4M3;
  if (problem.epilogue.residual) problem.epilogue.residual->type = output;
  problem.epilogue.vector_type.reset();
  problem.math = conv::MathMode::kStrict;
  problem.quantization = quantization;
  return conv::validated(problem);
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
