#include "pytorch/choice.h"

#include <fmt/format.h>

#include "kiln/conv/algorithms.h"
#include "pytorch/layers.h"

namespace kiln::pytorch {
namespace {

constexpr std::size_t kCandidates = 8;

// A plan is trusted up to this multiple of its floor, plus the time that any small layer takes.
constexpr double kFarFromFloor = 4;
constexpr double kSmallLayerUs = 12;

// The least time in which an H100's SMs and memory could do the work.
double floor_us(const conv::Problem& problem, const DeviceInfo& gpu, conv::MathMode math) {
  constexpr double kBytesPerUs = 2.75e6;
  constexpr double kHalfFlopsPerSmUs = 6e6;
  constexpr double kPlainFlopsPerSmUs = 0.45e6;
  const auto count = [](const conv::Tensor& tensor) {
    return static_cast<double>(tensor.shape.product());
  };
  double bytes = 0;
  for (const conv::OperandInfo& each : conv::operands_of(problem))
    bytes += count(each.tensor) * size_of(each.tensor.type);
  if (problem.pass == conv::Pass::kBackwardBias) return bytes / kBytesPerUs;

  const double flops = 2 * count(problem.y) * count(problem.w) / problem.w.shape[0];
  const double width = size_of(source_of(problem).type);
  const double rate = width <= 2                           ? kHalfFlopsPerSmUs * 2 / width
                      : math == conv::MathMode::kAllowTf32 ? kHalfFlopsPerSmUs / 2
                                                           : kPlainFlopsPerSmUs;
  return std::max(bytes / kBytesPerUs, flops / (rate * gpu.sm_count));
}

std::string doubt_about(const PlanSpec& spec, const conv::Candidate& best) {
  if (spec.gpu.arch.major != 9) return "Kiln's cost model wasn't fitted to this GPU";
  const double floor = floor_us(spec.problem, spec.gpu, best.math);
  if (best.estimated_us <= kFarFromFloor * floor + kSmallLayerUs) return {};
  return fmt::format("the cost model expects {:.0f} us, over a floor of {:.1f}", best.estimated_us,
                     floor);
}

conv::PlanOptions options_for(const PlanSpec& spec) {
  return {.deterministic = spec.deterministic,
          .tune = false,
          .runtime_shapes = spec.runtime_shapes,
          .device = spec.gpu,
          .trim = false};
}

std::string winner_key(const PlanSpec& spec) {
  return fmt::format("kiln.torch {} winner {}", version(),
                     conv::describe(conv::validated(spec.problem)));
}

}  // namespace

conv::Plan Chooser::plan(const PlanSpec& spec, const std::string& algorithm) const {
  conv::PlanOptions options = options_for(spec);
  options.algorithm = algorithm;
  return {manager_, spec.problem, options};
}

std::string Chooser::verdict_key(const PlanSpec& spec, const conv::Plan& plan) const {
  // A kernel with run-time shapes is timed at whichever size comes, and judged for them all.
  return fmt::format(
      "kiln.torch {} verdict pytorch={} benchmark={} {} {}", version(), pytorch_, spec.benchmark,
      plan.name(),
      spec.runtime_shapes ? describe_layer(spec.problem) : conv::describe(plan.problem()));
}

Choice Chooser::choose(const PlanSpec& spec) const {
  const std::vector<conv::Candidate> ranked = conv::rank(spec.problem, spec.gpu, options_for(spec));
  std::string winner;
  if (!spec.runtime_shapes) {
    const std::optional<TuningRecord> record = manager_.find_tuning(spec.gpu, winner_key(spec));
    if (record && std::ranges::count(ranked, record->choice, &conv::Candidate::name) > 0)
      winner = record->choice;
  }
  Choice choice{.plan = plan(spec, winner),
                .estimated_us = ranked.front().estimated_us,
                .doubt = doubt_about(spec, ranked.front()),
                .tuned = !winner.empty()};
  if (choice.doubt.empty()) return choice;
  choice.verdict = Verdict::kUntimed;
  if (spec.deterministic) return choice;
  if (const auto record = manager_.find_tuning(spec.gpu, verdict_key(spec, choice.plan)))
    choice.verdict = record->choice == "kiln" ? Verdict::kFaster : Verdict::kSlower;
  return choice;
}

std::string Chooser::doubt(const PlanSpec& spec) {
  return doubt_about(spec, conv::rank(spec.problem, spec.gpu, options_for(spec)).front());
}

double Chooser::estimate_us(const PlanSpec& spec) {
  return conv::rank(spec.problem, spec.gpu, options_for(spec)).front().estimated_us;
}

std::vector<conv::Plan> Chooser::shortlist(const PlanSpec& spec) const {
  std::vector<conv::Plan> plans;
  for (const conv::Candidate& candidate :
       conv::shortlist(spec.problem, spec.gpu, options_for(spec), {.max_candidates = kCandidates}))
    plans.push_back(plan(spec, candidate.name));
  return plans;
}

Choice Chooser::after_tuning(const PlanSpec& spec, Choice choice, const conv::Plan& winner,
                             double microseconds) const {
  manager_.store_tuning(spec.gpu, winner_key(spec), winner.name(), microseconds);
  if (choice.verdict == Verdict::kSlower && winner.name() != choice.plan.name())
    choice.verdict = Verdict::kUntimed;
  choice.plan = winner;
  choice.tuned = true;
  return choice;
}

Choice Chooser::after_timing(const PlanSpec& spec, Choice choice, double kiln_us,
                             double pytorch_us) const {
  const bool faster = kiln_us < pytorch_us;
  manager_.store_tuning(spec.gpu, verdict_key(spec, choice.plan), faster ? "kiln" : "pytorch",
                        std::min(kiln_us, pytorch_us));
  choice.verdict = faster ? Verdict::kFaster : Verdict::kSlower;
  return choice;
}

}  // namespace kiln::pytorch
