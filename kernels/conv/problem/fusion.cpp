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

void check_statistics(const Statistics& statistics, const Tensor& output) {
  check_enum(statistics.per, Per::kImageAndChannel, {"statistics.", "per"});
  const std::int64_t groups = statistics.norm_groups;
  if (groups < 0 || (groups > 0 && output.shape[1] % groups != 0)) {
    refuse({"statistics.", "norm_groups"}, " is {}, but must be 0 or divide the {} output channels",
           groups, output.shape[1]);
  }
  if (statistics.affine && groups == 0)
    refuse({"statistics.", "affine"}, " is set, but with no norm_groups there is no norm");
  if (statistics.per == Per::kChannel && output.shape[0] == 0)
    refuse({"statistics.", "per"}, " is channel, but an empty batch has no mean");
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
}

void complete_fusions(Problem& problem) {
  if (problem.prologue) complete_prologue(problem.prologue);
  if (problem.channel_norm) check_channel_norm(*problem.channel_norm);
  if (!problem.statistics) return;
  const Tensor& last = problem.second ? problem.second->y : problem.y;
  check_statistics(*problem.statistics, problem.pass == Pass::kBackwardData ? problem.x : last);
}

}  // namespace kiln::conv
