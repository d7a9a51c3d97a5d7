#include "conv/problem/validation.h"

namespace kiln::conv {
namespace {

void complete_prologue(std::optional<Prologue>& prologue) {
  check_enum(prologue->per, Per::kImageAndChannel, {"prologue.", "per"});
  check_activation(prologue->activation, prologue->expression, "prologue.");
  if (!prologue->a && !prologue->b) prologue->per = Per::kChannel;
  if (*prologue == Prologue{}) prologue.reset();
}

void check_channel_norm(const ChannelNorm& norm) {
  check_enum(norm.norm, Norm::kL2, {"channel_norm.", "norm"});
  if (norm.activation == Activation::kExpression)
    refuse({"channel_norm.", "activation"}, " may not be an expression");
  check_activation(norm.activation, {}, "channel_norm.");
}

// Of Statistics, or a Derivative.
template <class Part>
void check_norm(const Part& part, bool has_mean, const Tensor& output, std::string_view prefix) {
  check_enum(part.per, Per::kImageAndChannel, {prefix, "per"});
  const std::int64_t groups = part.norm_groups;
  if (groups < 0 || (groups > 0 && output.shape[1] % groups != 0)) {
    refuse({prefix, "norm_groups"}, " is {}, but must be 0 or divide the {} output channels",
           groups, output.shape[1]);
  }
  if (part.affine && groups == 0)
    refuse({prefix, "affine"}, " is set, but with no norm_groups there is no norm");
  if (has_mean && part.per == Per::kChannel && output.shape[0] == 0)
    refuse({prefix, "per"}, " is channel, but an empty batch has no mean");
}

void complete_derivative(std::optional<Derivative>& derivative, const Tensor& output) {
  constexpr std::string_view kPrefix = "derivative.";
  const Activation activation = derivative->activation;
  if (activation == Activation::kExpression)
    refuse({kPrefix, "activation"}, " may not be an expression");
  check_activation(activation, {}, kPrefix);
  check_norm(*derivative, derivative->norm_groups > 0, output, kPrefix);
  if (derivative->from_result && activation >= Activation::kGelu) {
    refuse({kPrefix, "from_result"}, " is set, but the result of {} doesn't give its derivative",
           to_string(activation));
  }
  if (activation == Activation::kIdentity) derivative->from_result = derivative->a_and_b = false;
  if (derivative->from_result) derivative->a_and_b = false;
  if (!derivative->a_and_b && derivative->norm_groups == 0) derivative->per = Per::kChannel;
  if (*derivative == Derivative{}) derivative.reset();
}

}  // namespace

void check_activation(Activation activation, const std::string& expression,
                      std::string_view prefix) {
  if (activation > Activation::kExpression) {
    refuse({prefix, "activation"}, " is {}, which names no activation",
           static_cast<int>(activation));
  }
  if (expression.empty() == (activation == Activation::kExpression)) {
    refuse({prefix, "expression"}, " is \"{}\", but the activation is {}", expression,
           to_string(activation));
  }
}

void check_passes_of_fusions(const Problem& problem) {
  const auto refuse_if = [&](bool refused, std::string_view name) {
    if (refused) refuse({"", name}, " is set, but {} takes none", to_string(problem.pass));
  };
  const bool sums_pixels = problem.pass >= Pass::kBackwardFilter;
  refuse_if(problem.prologue && problem.pass == Pass::kBackwardBias, "prologue");
  refuse_if(problem.channel_norm && sums_pixels, "channel_norm");
  refuse_if(problem.statistics && sums_pixels, "statistics");
  refuse_if(problem.derivative && sums_pixels, "derivative");
  refuse_if(problem.norm_backward && problem.pass == Pass::kBackwardBias, "norm_backward");
  if (problem.second && (problem.derivative || problem.norm_backward))
    refuse({"", "second"}, " is set, but a pair takes neither a derivative nor a norm's backward");
  if (problem.derivative && (problem.channel_norm || problem.statistics))
    refuse({"", "derivative"}, " is set, which rules out a channel norm and statistics");
}

void complete_fusions(Problem& problem) {
  if (problem.prologue) complete_prologue(problem.prologue);
  if (problem.channel_norm) check_channel_norm(*problem.channel_norm);
  if (problem.norm_backward)
    check_enum(problem.norm_backward->per, Per::kImageAndChannel, {"norm_backward.", "per"});
  const Tensor& last = problem.second ? problem.second->y : problem.y;
  const Tensor& output = problem.pass == Pass::kBackwardData ? problem.x : last;
  if (problem.statistics) check_norm(*problem.statistics, true, output, "statistics.");
  if (problem.derivative) complete_derivative(problem.derivative, output);
}

}  // namespace kiln::conv
