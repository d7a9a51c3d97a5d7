#include "cli/conv_fusions.h"

#include <fmt/format.h>

#include <cmath>

#include "base/text.h"

namespace kiln::cli {
namespace {

conv::Norm norm_named(const std::string& name) {
  if (const std::optional<conv::Norm> norm = conv::parse_norm(name)) return *norm;
  throw UsageError("--channel-norm must be rms, layer or l2, not " + quote(name));
}

}  // namespace

void ConvFusions::declare(Command& command) {
  command
      .optional("--prologue-a", &prologue.a,
                "The source becomes act(a * source + b): a is (C) or (N, C)")
      .optional("--prologue-b", &prologue.b, "b, in the same shape")
      .optional("--prologue-per", &prologue.per,
                "channel or image: their shape, where no file shows it")
      .optional("--prologue-activation", &prologue.activation, "As for --activation")
      .optional("--prologue-expression", &prologue.expression,
                "The whole prologue in CUDA C++, over x, a, b and coefficient")
      .optional("--prologue-coefficient", &prologue.coefficient, "That activation's limit or slope")
      .excludes({"--prologue-expression"}, "--prologue-activation");
  command
      .optional("--channel-norm", &channel_norm.norm,
                "rms, layer or l2, across the channels of each output pixel")
      .optional("--channel-norm-weight", &channel_norm.weight, "Its factor for each channel")
      .optional("--channel-norm-bias", &channel_norm.bias, "Its value to add to each channel")
      .optional("--channel-norm-activation", &channel_norm.activation, "As for --activation")
      .optional("--channel-norm-coefficient", &channel_norm.coefficient,
                "That activation's limit or slope")
      .optional("--channel-norm-in-place", &channel_norm.in_place, "Its result replaces the output")
      .optional("--normalized", &channel_norm.normalized, "Or else where its result goes, as .npy")
      .needs({"--channel-norm-weight", "--channel-norm-bias", "--channel-norm-activation",
              "--channel-norm-coefficient", "--channel-norm-in-place", "--normalized"},
             "--channel-norm")
      .excludes({"--normalized"}, "--channel-norm-in-place");
  command
      .optional("--statistics", &statistics.per,
                "channel or image: of the output, as (K) or (N, K)")
      .optional("--mean", &statistics.mean, "Where the mean goes, as .npy")
      .optional("--variance", &statistics.variance, "Where the biased variance goes")
      .optional("--norm-groups", &statistics.norm_groups,
                "Also make the a and b that normalise the output over this many groups")
      .optional("--norm-weight", &statistics.weight, "That norm's factor for each channel")
      .optional("--norm-bias", &statistics.bias, "That norm's value to add to each channel")
      .optional("--next-a", &statistics.next_a, "Where that a goes, for the next --prologue-a")
      .optional("--next-b", &statistics.next_b, "Where that b goes")
      .optional("--epsilon", &epsilon, "Of every norm; 1e-5 by default")
      .needs({"--mean", "--variance", "--norm-groups"}, "--statistics")
      .needs({"--norm-weight", "--next-a", "--next-b"}, "--norm-groups")
      .needs({"--norm-weight"}, "--norm-bias")
      .needs({"--norm-bias"}, "--norm-weight");
}

std::vector<OperandFile> ConvFusions::inputs() const {
  return {{conv::kPrologueA, "--prologue-a", prologue.a},
          {conv::kPrologueB, "--prologue-b", prologue.b},
          {conv::kChannelNormWeight, "--channel-norm-weight", channel_norm.weight},
          {conv::kChannelNormBias, "--channel-norm-bias", channel_norm.bias},
          {conv::kNormWeight, "--norm-weight", statistics.weight},
          {conv::kNormBias, "--norm-bias", statistics.bias}};
}

std::vector<OperandFile> ConvFusions::outputs() const {
  return {{conv::kNormalized, "--normalized", channel_norm.normalized},
          {conv::kMean, "--mean", statistics.mean},
          {conv::kVariance, "--variance", statistics.variance},
          {conv::kNextA, "--next-a", statistics.next_a},
          {conv::kNextB, "--next-b", statistics.next_b}};
}

void ConvFusions::add_to(conv::Problem& problem, conv::Per files_per) const {
  conv::Prologue first{
      .a = !prologue.a.empty(),
      .b = !prologue.b.empty(),
      .per = prologue.per.empty() ? files_per : per_named("--prologue-per", prologue.per),
      .activation = prologue.expression.empty()
                        ? activation_named("--prologue-activation", prologue.activation)
                        : conv::Activation::kExpression,
      .expression = prologue.expression};
  if (!prologue.per.empty() && !first.a && !first.b) {
    throw UsageError("--prologue-per needs --prologue-a or --prologue-b");
  }
  if (first != conv::Prologue{}) problem.prologue = std::move(first);
  if (!channel_norm.norm.empty()) {
    problem.channel_norm = {norm_named(channel_norm.norm), !channel_norm.weight.empty(),
                            !channel_norm.bias.empty(),
                            activation_named("--channel-norm-activation", channel_norm.activation),
                            channel_norm.in_place};
  }
  if (!statistics.per.empty()) {
    problem.statistics = {per_named("--statistics", statistics.per), statistics.norm_groups,
                          !statistics.weight.empty()};
  }
  if (statistics.norm_groups == 0 && !(statistics.next_a + statistics.next_b).empty()) {
    throw UsageError("--next-a and --next-b need --norm-groups of at least 1");
  }
}

void ConvFusions::add_to(conv::Scalars& scalars, const conv::Problem& problem) const {
  const conv::Prologue first = problem.prologue.value_or(conv::Prologue{});
  if (prologue.coefficient && !has_coefficient(first.activation, first.expression)) {
    throw UsageError(
        "--prologue-coefficient needs clipped_relu, leaky_relu, elu or an expression of it");
  }
  if (channel_norm.coefficient &&
      !has_coefficient(problem.channel_norm.value_or(conv::ChannelNorm{}).activation)) {
    throw UsageError("--channel-norm-coefficient needs clipped_relu, leaky_relu or elu");
  }
  if (epsilon && !problem.channel_norm && statistics.norm_groups == 0 &&
      problem.derivative.value_or(conv::Derivative{}).norm_groups == 0) {
    throw UsageError("--epsilon needs --channel-norm, --norm-groups or --raw-norm-groups");
  }
  scalars.prologue_coefficient = prologue.coefficient;
  scalars.norm_coefficient = channel_norm.coefficient;
  scalars.epsilon = epsilon.value_or(scalars.epsilon);
  if (!std::isfinite(scalars.epsilon) || scalars.epsilon < 0) {
    throw UsageError("--epsilon must be finite, and not negative");
  }
}

void ConvFusions::check_results_are_saved() const {
  if (!channel_norm.norm.empty() && !channel_norm.in_place && channel_norm.normalized.empty()) {
    throw UsageError("--channel-norm needs --normalized or --channel-norm-in-place");
  }
  if (!statistics.per.empty() &&
      (statistics.mean + statistics.variance + statistics.next_a + statistics.next_b).empty()) {
    throw UsageError("--statistics needs --mean, --variance, --next-a or --next-b");
  }
}

conv::Per per_named(std::string_view option, const std::string& name) {
  if (const std::optional<conv::Per> per = conv::parse_per(name)) return *per;
  throw UsageError(fmt::format("{} must be channel or image, not {}", option, quote(name)));
}

conv::Activation activation_named(const std::string& option, const std::string& name) {
  const std::optional<conv::Activation> activation =
      conv::parse_activation(name.empty() || name == "none" ? "identity" : name);
  if (activation && *activation != conv::Activation::kExpression) return *activation;
  throw UsageError(
      fmt::format("{} must be identity, relu, clipped_relu, leaky_relu, elu, sigmoid, tanh, gelu "
                  "or silu, not {}",
                  option, quote(name)));
}

bool has_coefficient(conv::Activation activation, std::string_view expression) {
  using enum conv::Activation;
  return activation == kClippedRelu || activation == kLeakyRelu || activation == kElu ||
         expression.find("coefficient") != std::string_view::npos;
}

}  // namespace kiln::cli
