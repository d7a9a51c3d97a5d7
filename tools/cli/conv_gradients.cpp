#include "cli/conv_gradients.h"

#include <algorithm>

namespace kiln::cli {

void ConvGradients::declare(Command& command) {
  command
      .optional("--derivative", &derivative.activation,
                "Takes the result back through act(a * raw + b): an activation, or identity")
      .optional("--derivative-coefficient", &derivative.coefficient,
                "That activation's limit or slope")
      .optional("--raw", &derivative.raw, "raw, in the result's shape")
      .optional("--raw-a", &derivative.a, "a, as (C) or (N, C)")
      .optional("--raw-b", &derivative.b, "b, in the same shape")
      .optional("--raw-per", &derivative.per,
                "channel or image: their shape, where no file shows it")
      .optional("--activated", &derivative.activated,
                "Or else the activation's result, which then gives its derivative")
      .optional("--raw-norm-groups", &derivative.norm_groups,
                "Also make the gradients of a norm of raw over this many groups")
      .optional("--raw-mean", &derivative.mean, "The --mean of raw")
      .optional("--raw-variance", &derivative.variance, "Its --variance")
      .optional("--raw-norm-weight", &derivative.weight, "That norm's factor for each channel")
      .optional("--norm-weight-gradient", &derivative.weight_gradient,
                "Where that factor's gradient goes, as .npy")
      .optional("--norm-bias-gradient", &derivative.norm_bias_gradient,
                "Where the gradient of that norm's bias goes")
      .optional("--next-p", &derivative.next_p, "Where p goes, for the next --source-p")
      .optional("--next-q", &derivative.next_q, "Where q goes")
      .optional("--next-r", &derivative.next_r, "Where r goes")
      .optional("--bias-gradient", &derivative.bias_gradient,
                "Where each channel's sum of the gradient of raw goes")
      .needs({"--derivative-coefficient", "--raw", "--raw-a", "--raw-per", "--activated",
              "--raw-norm-groups", "--bias-gradient"},
             "--derivative")
      .needs({"--raw-mean", "--raw-variance", "--raw-norm-weight", "--norm-weight-gradient",
              "--norm-bias-gradient", "--next-p", "--next-q", "--next-r"},
             "--raw-norm-groups")
      .needs({"--raw-a"}, "--raw-b")
      .needs({"--raw-b"}, "--raw-a")
      .excludes({"--raw-a"}, "--activated");
  command
      .optional("--norm-backward", &norm_backward.per,
                "channel or image: the incoming gradient g becomes p * g + q * (raw - mean) + r")
      .optional("--source-raw", &norm_backward.raw, "That raw, in the shape of g")
      .optional("--source-mean", &norm_backward.mean, "That mean, as (C) or (N, C)")
      .optional("--source-p", &norm_backward.p, "p, in the same shape")
      .optional("--source-q", &norm_backward.q, "q")
      .optional("--source-r", &norm_backward.r, "r")
      .optional("--raw-gradient", &norm_backward.raw_gradient, "Where what g becomes goes, as .npy")
      .needs({"--source-raw", "--source-mean", "--source-p", "--source-q", "--source-r",
              "--raw-gradient"},
             "--norm-backward");
}

std::vector<OperandFile> ConvGradients::inputs() const {
  return {{conv::kRaw, "--raw", derivative.raw},
          {conv::kActivated, "--activated", derivative.activated},
          {conv::kRawA, "--raw-a", derivative.a},
          {conv::kRawB, "--raw-b", derivative.b},
          {conv::kMean, "--raw-mean", derivative.mean},
          {conv::kVariance, "--raw-variance", derivative.variance},
          {conv::kNormWeight, "--raw-norm-weight", derivative.weight},
          {conv::kSourceRaw, "--source-raw", norm_backward.raw},
          {conv::kSourceMean, "--source-mean", norm_backward.mean},
          {conv::kSourceP, "--source-p", norm_backward.p},
          {conv::kSourceQ, "--source-q", norm_backward.q},
          {conv::kSourceR, "--source-r", norm_backward.r}};
}

std::vector<OperandFile> ConvGradients::outputs() const {
  return {{conv::kNormWeightGradient, "--norm-weight-gradient", derivative.weight_gradient},
          {conv::kNormBiasGradient, "--norm-bias-gradient", derivative.norm_bias_gradient},
          {conv::kNextP, "--next-p", derivative.next_p},
          {conv::kNextQ, "--next-q", derivative.next_q},
          {conv::kNextR, "--next-r", derivative.next_r},
          {conv::kBiasGradient, "--bias-gradient", derivative.bias_gradient},
          {conv::kRawGradient, "--raw-gradient", norm_backward.raw_gradient}};
}

void ConvGradients::add_to(conv::Problem& problem, conv::Per files_per) const {
  if (!norm_backward.per.empty())
    problem.norm_backward = {per_named("--norm-backward", norm_backward.per)};
  if (derivative.activation.empty()) return;
  const conv::Derivative part{
      .activation = activation_named("--derivative", derivative.activation),
      .from_result = !derivative.activated.empty(),
      .a_and_b = !derivative.a.empty(),
      .per = derivative.per.empty() ? files_per : per_named("--raw-per", derivative.per),
      .norm_groups = derivative.norm_groups,
      .affine = !derivative.weight.empty(),
      .bias_gradient = !derivative.bias_gradient.empty()};
  if (part.activation == conv::Activation::kIdentity) {
    if (part.a_and_b || part.from_result)
      throw UsageError("--raw-a and --activated need a --derivative other than identity");
    if (part.norm_groups == 0 && !part.bias_gradient)
      throw UsageError("--derivative identity needs --raw-norm-groups or --bias-gradient");
  }
  if (!derivative.per.empty() && !part.a_and_b && part.norm_groups == 0)
    throw UsageError("--raw-per needs --raw-a or --raw-norm-groups");
  problem.derivative = part;
}

void ConvGradients::add_to(conv::Scalars& scalars, const conv::Problem& problem) const {
  if (derivative.coefficient &&
      !has_coefficient(problem.derivative.value_or(conv::Derivative{}).activation)) {
    throw UsageError("--derivative-coefficient needs clipped_relu, leaky_relu or elu");
  }
  scalars.derivative_coefficient = derivative.coefficient;
  const std::vector<conv::OperandInfo> operands = conv::operands_of(problem);
  for (const std::vector<OperandFile>& files : {inputs(), outputs()}) {
    for (const auto& [id, option, path] : files) {
      if (!path.empty() && std::ranges::count(operands, id, &conv::OperandInfo::id) == 0)
        throw UsageError(option + " has no effect here without --raw-norm-groups of at least 1");
    }
  }
}

void ConvGradients::check_results_are_saved() const {
  if (derivative.norm_groups != 0 &&
      (derivative.weight_gradient + derivative.norm_bias_gradient + derivative.bias_gradient +
       derivative.next_p + derivative.next_q + derivative.next_r)
          .empty()) {
    throw UsageError(
        "--raw-norm-groups needs a file for a result, such as --norm-weight-gradient or --next-p");
  }
}

}  // namespace kiln::cli
