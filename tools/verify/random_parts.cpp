#include "verify/random_parts.h"

#include <algorithm>

namespace kiln::tools {
namespace {

using conv::Activation;
using conv::Padding;
using conv::Per;

// SiLU is what most real layers have.
Activation any_activation(Dice& dice) {
  if (dice.percent(40)) return Activation::kSilu;
  return static_cast<Activation>(dice.between(0, static_cast<int>(Activation::kSilu)));
}

Per any_per(Dice& dice) { return dice.among({Per::kChannel, Per::kImageAndChannel}); }

void add_prologue(Dice& dice, bool exact, Call& call) {
  conv::Prologue& prologue = call.problem.prologue.emplace();
  prologue.a = dice.percent(75);
  prologue.b = dice.percent(80);
  prologue.per = any_per(dice);
  prologue.activation = exact ? static_cast<Activation>(dice.between(0, 3)) : any_activation(dice);
  prologue.b = prologue.b || (!prologue.a && prologue.activation == Activation::kIdentity);
  if (exact || dice.percent(50))
    call.scalars.prologue_coefficient = prologue.activation == Activation::kClippedRelu ? 3 : 0.25;
}

void add_channel_norm(Dice& dice, Call& call) {
  call.problem.channel_norm = {
      .norm = dice.among({conv::Norm::kRms, conv::Norm::kLayer, conv::Norm::kL2}),
      .weight = dice.percent(70),
      .bias = dice.percent(50),
      .activation = any_activation(dice),
      .in_place = dice.percent(35)};
  if (dice.percent(50)) call.scalars.norm_coefficient = 0.75;
}

std::int64_t any_norm_groups(Dice& dice, std::int64_t channels) {
  std::int64_t groups = std::min(channels, dice.among<std::int64_t>({1, 3, 8, 32, channels}));
  while (channels % groups != 0) --groups;
  return groups;
}

void add_statistics(Dice& dice, conv::Problem& problem) {
  const Dims shape = conv::output_of(problem).shape;
  conv::Statistics& statistics = problem.statistics.emplace();
  statistics.per = shape[0] == 0 ? Per::kImageAndChannel : any_per(dice);
  if (dice.percent(25)) return;
  statistics.norm_groups = any_norm_groups(dice, shape[1]);
  statistics.affine = dice.percent(70);
}

void add_derivative(Dice& dice, Call& call) {
  const Dims shape = conv::output_of(call.problem).shape;
  conv::Derivative& derivative = call.problem.derivative.emplace();
  derivative.activation = dice.percent(30) ? Activation::kRelu : any_activation(dice);
  derivative.from_result = dice.percent(45) && derivative.activation < Activation::kGelu;
  derivative.a_and_b = dice.percent(80);
  derivative.per = shape[0] == 0 ? Per::kImageAndChannel : any_per(dice);
  derivative.bias_gradient = dice.percent(50) || derivative.activation == Activation::kIdentity;
  if (dice.percent(50)) call.scalars.derivative_coefficient = 0.75;
  if (dice.percent(25)) return;
  derivative.norm_groups = any_norm_groups(dice, shape[1]);
  derivative.affine = dice.percent(70);
  if (dice.percent(40)) call.scalars.epsilon = 0.375;
}

}  // namespace

void add_resampling(Dice& dice, const Parts& parts, Dims& input, conv::Window& window) {
  const std::size_t rank = input.size();
  window.upsample = Dims::filled(rank, 1);
  if (parts.upsample) {
    const bool doubles = dice.percent(70);
    // A video decoder often leaves time alone.
    for (std::size_t axis = rank == 3 && dice.percent(50) ? 1 : 0; axis < rank; ++axis) {
      window.upsample[axis] = doubles ? 2 : dice.between(axis + 1 == rank ? 2 : 1, 4);
      input[axis] = (input[axis] + window.upsample[axis] - 1) / window.upsample[axis];
    }
    if (dice.percent(70)) window.stride = window.dilation = Dims::filled(rank, 1);
  }
  if (!parts.padding) return;
  window.padding = dice.among({Padding::kReflect, Padding::kReplicate, Padding::kCircular});
  if (std::ranges::max(window.pad_low) == 0) window.pad_low[rank - 1] = dice.between(1, 3);
  for (std::size_t axis = 0; axis < rank && window.padding != Padding::kReplicate; ++axis) {
    const std::int64_t least = std::max(window.pad_low[axis], window.pad_high[axis]) +
                               (window.padding == Padding::kReflect ? 1 : 0);
    input[axis] =
        std::max(input[axis], (least + window.upsample[axis] - 1) / window.upsample[axis]);
  }
}

void add_fusions(Dice& dice, const Parts& parts, bool exact, Call& call) {
  if (parts.prologue) add_prologue(dice, exact, call);
  if (parts.channel_norm) add_channel_norm(dice, call);
  if (parts.statistics) add_statistics(dice, call.problem);
  conv::Problem& problem = call.problem;
  if (parts.derivative && !problem.second) add_derivative(dice, call);
  if (parts.norm_backward && !problem.second) problem.norm_backward = {any_per(dice)};
  for (conv::Epilogue* epilogue :
       {&problem.epilogue, problem.second ? &problem.second->epilogue : nullptr}) {
    if (epilogue != nullptr && parts != Parts{} && problem.pass <= conv::Pass::kBackwardData)
      epilogue->residual_after_activation = dice.percent(epilogue->residual ? 50 : 10);
  }
  // One that is large enough to show where it is added.
  if ((parts.channel_norm || parts.statistics) && dice.percent(40)) call.scalars.epsilon = 0.375;
}

Parts random_parts(Dice& dice) {
  const int certain = dice.among({0, 0, 1, 2, 3, 4, 5, 5, 6});  // most kernels take only a prologue
  const int chance = dice.among({0, 0, 30, 70});
  const auto has = [&](int part) { return dice.percent(chance) || part == certain; };
  if (certain == 5) return {has(0), has(1), has(2), false, false, true, has(6)};
  return {has(0), has(1), has(2), has(3), has(4), false, certain == 6};
}

}  // namespace kiln::tools
