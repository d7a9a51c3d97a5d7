#include "conv/plan/selection.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "conv/launch/amax.h"
#include "conv/launch/embedded.h"
#include "conv/plan/executable.h"
#include "kiln/error.h"

namespace kiln::conv {
namespace {

std::pair<bool, double> rank_of(const Choice& choice) {
  return {choice.variant.is_last_resort, choice.variant.cost.us()};
}

// Up to `count` of the ranked choices, or all for 0.
std::vector<Choice> promising(std::vector<Choice> choices, std::size_t count) {
  constexpr double kHopeless = 1.75;
  if (count == 0) return choices;
  auto limit = rank_of(choices.front());
  limit.second *= kHopeless;
  std::erase_if(choices, [&](const Choice& choice) { return rank_of(choice) > limit; });
  // The model compares configurations better than algorithms, so each algorithm's best is timed.
  std::set<const Algorithm*> seen;
  std::vector<Choice> chosen, others;
  for (Choice& choice : choices)
    (seen.insert(choice.algorithm).second ? chosen : others).push_back(std::move(choice));
  std::ranges::move(others, std::back_inserter(chosen));
  if (chosen.size() > count) chosen.resize(count);
  std::ranges::stable_sort(chosen, {}, rank_of);
  return chosen;
}

const Algorithm& find_algorithm(std::string_view name) {
  std::string known;
  for (const Algorithm* algorithm : kAlgorithms) {
    if (algorithm->name == name) return *algorithm;
    known += fmt::format("{}{}", known.empty() ? "" : ", ", algorithm->name);
  }
  throw Error(ErrorCode::kInvalidArgument,
              fmt::format("no convolution algorithm is named \"{}\"; there are {}", name, known));
}

std::optional<Steps> build_rewritten(const Rewrite* rewrite, const std::vector<Choice>& choices,
                                     const Request& request) {
  const std::vector<Request> parts = rewrite->parts(request);
  Steps steps = rewrite->before.steps != nullptr ? rewrite->before.steps(request) : Steps{};
  for (std::size_t i = 0; i < parts.size(); ++i) {
    std::optional<Steps> part = choices.at(i).build(parts[i]);
    if (!part) return std::nullopt;
    std::ranges::move(*part, std::back_inserter(steps));
  }
  if (rewrite->after.steps != nullptr)
    std::ranges::move(rewrite->after.steps(request), std::back_inserter(steps));
  return steps;
}

// With one choice for each of the rewrite's parts.
Variant rewritten(const Rewrite& rewrite, const Request& request,
                  const std::vector<Choice>& choices) {
  Variant all{.build = std::bind_front(build_rewritten, &rewrite, choices),
              .repairs = rewrite.repairs};
  if (rewrite.before.cost != nullptr) all.cost += rewrite.before.cost(request);
  for (const Choice& choice : choices) {
    all.config += (all.config.empty() ? "" : "+") + choice.name();
    all.cost += choice.variant.cost;
    all.workspace = std::max(all.workspace, choice.variant.workspace);
    all.repairs |= choice.variant.repairs;
    all.is_last_resort |= choice.variant.is_last_resort;
  }
  if (rewrite.after.cost != nullptr) all.cost += rewrite.after.cost(request);
  const std::size_t scratch = rewrite.scratch_bytes != nullptr ? rewrite.scratch_bytes(request) : 0;
  all.workspace = all.workspace == 0 ? workspace_for(scratch)
                                     : round_up(scratch, kWorkspaceAlignment) + all.workspace;
  return all;
}

// The direct kernel takes any part but one of split values.
bool is_served(const Request& part) {
  return !part.promotes || std::ranges::any_of(kKernelAlgorithms, [&](const Algorithm* algorithm) {
    return algorithm->promotes && algorithm->refusal(part).empty();
  });
}

std::string collect(const Algorithm& algorithm, const Request& request,
                    std::vector<Choice>& choices);

std::vector<Choice> rank_for_part(const Rewrite& rewrite, const Request& part) {
  std::vector<Choice> choices;
  if (rewrite.target.empty()) return is_served(part) ? rank_choices(part, {}) : choices;
  collect(find_algorithm(rewrite.target), part, choices);
  std::ranges::stable_sort(choices, {}, rank_of);
  return choices;
}

// The parts' times add up, so each is varied beside the others' best.
std::vector<Variant> apply_rewrite(const Rewrite& rewrite, const Request& request) {
  std::vector<std::vector<Choice>> shortlists;
  std::vector<Choice> best;
  for (const Request& part : rewrite.parts(request)) {
    std::vector<Choice> ranked = rank_for_part(rewrite, part);
    if (ranked.empty()) return {};
    // The last resort keeps the direct kernel, which alone takes an empty batch or a vast one.
    shortlists.push_back(promising(std::move(ranked), part.any_strides ? 0 : rewrite.candidates));
    best.push_back(shortlists.back().front());
  }
  std::vector<Variant> all{rewritten(rewrite, request, best)};
  for (std::size_t part = 0; part < best.size(); ++part) {
    std::vector<Choice> varied = best;
    for (const Choice& choice : std::span(shortlists[part]).subspan(1)) {
      varied[part] = choice;
      all.push_back(rewritten(rewrite, request, varied));
    }
  }
  return all;
}

std::vector<Variant> variants_of(const Algorithm& algorithm, const Request& request) {
  for (const Rewrite* rewrite : kRewrites) {
    if (&rewrite->algorithm == &algorithm) return apply_rewrite(*rewrite, request);
  }
  return algorithm.variants(request);
}

std::string why_no_variants(const Algorithm& algorithm, const Request& request) {
  if (&algorithm == &kSplit.algorithm) {
    const Request part = kSplit.parts(request).front();
    if (!is_served(part)) return (part.is_fprop() ? kIm2col : kWgrad).refusal(part);
  }
  for (const Rewrite* rewrite : kRewrites) {
    if (&rewrite->algorithm != &algorithm || rewrite->target.empty()) continue;
    const Request part = rewrite->parts(request).front();
    if (std::string why = find_algorithm(rewrite->target).refusal(part); !why.empty()) return why;
  }
  return "none of its tiles fits the problem, device and workspace limit";
}

bool breaks_cluster_limit(const Variant& variant, const Request& request) {
  const int limit = request.device.cluster_limit;
  return limit != 0 && largest_cluster(variant.build(request).value_or(Steps{})) > limit;
}

std::string parts_refusal(const Fuses& fuses, const Request& request) {
  if (request.prologue && !fuses.prologue) return "takes no prologue";
  const bool resamples =
      request.shape.resamples() || (request.second && request.second->shape.resamples());
  if (resamples && !fuses.resampling) return "needs zero padding, and no upsampling";
  if (request.channel_norm && !fuses.channel_norm) return "has no channel norm";
  if (request.derivative && !fuses.derivative) return "applies no derivative";
  if (request.norm_backward && !fuses.norm_backward) return "takes no norm's backward";
  return request.statistics && !fuses.statistics ? "gathers no statistics" : "";
}

// Adds the algorithm's choices, or says why it has none.
std::string collect(const Algorithm& algorithm, const Request& request,
                    std::vector<Choice>& choices) {
  if (algorithm.serves == (request.second ? Serves::kSingles : Serves::kPairs)) {
    return request.second ? "doesn't fuse pairs" : "serves pairs";
  }
  if (request.any_strides && !algorithm.takes_any_strides) return "depends on the strides";
  if (request.is_8_bit() && !algorithm.takes_8_bit) return "takes no 8-bit inputs";
  if (request.is_widened() && !algorithm.quantizes) return "applies no 8-bit problem's scales";
  if (request.promotes && !algorithm.promotes) return "takes no split values";
  if (std::string why = parts_refusal(algorithm.fuses, request); !why.empty()) return why;
  if (std::string why = algorithm.refusal(request); !why.empty()) return why;
  std::vector<Variant> variants = variants_of(algorithm, request);
  std::erase_if(variants, [&](const Variant& each) { return breaks_cluster_limit(each, request); });
  if (request.contain_nan && std::erase_if(variants, std::mem_fn(&Variant::repairs)) > 0 &&
      variants.empty()) {
    return "computes outputs near a NaN again, which contain_nan rules out";
  }
  for (Variant& variant : variants) {
    if (request.second && algorithm.variants != nullptr) variant.config += "/fused";
    choices.push_back({&algorithm, std::move(variant)});
  }
  return variants.empty() ? why_no_variants(algorithm, request) : "";
}

std::vector<Choice> forced_choices(const Request& request, std::string_view forced) {
  const std::size_t colon = forced.find(':');
  const Algorithm& algorithm = find_algorithm(forced.substr(0, colon));
  std::vector<Choice> choices;
  if (const std::string why = collect(algorithm, request, choices); !why.empty()) {
    throw Error(ErrorCode::kUnsupported,
                fmt::format("algorithm {} can't run this convolution: {}", algorithm.name, why));
  }
  if (colon == std::string_view::npos) return choices;
  const auto found = std::ranges::find(choices, forced, &Choice::name);
  if (found != choices.end()) return {*found};
  throw Error(
      ErrorCode::kUnsupported,
      fmt::format("\"{}\" isn't a candidate for this convolution and these options; \"{}\" is one",
                  forced, choices.front().name()));
}

std::int64_t inputs_for(std::int64_t outputs, const Tensor& w, const Window& window,
                        std::size_t axis) {
  // Padding from x itself needs enough of it.
  const bool zeros = window.padding == Padding::kZeros;
  return (zeros ? 0 : std::max(window.pad_low[axis], window.pad_high[axis])) +
         outputs * window.stride[axis] + (w.shape[axis + 2] - 1) * window.dilation[axis];
}

// The same layer at sizes that fill any GPU several times over.
Problem at_typical_sizes(Problem problem) {
  const std::size_t rank = problem.y.shape.size() - 2;
  const std::int64_t side = rank == 1 ? 4096 : rank == 2 ? 64 : 16;
  const auto resize = [&](Tensor& tensor, const Dims& sizes) {
    Dims shape = sizes;
    shape[0] = 16;
    shape[1] = tensor.shape[1];
    tensor =
        Tensor::packed(tensor.type, shape,
                       tensor.strides[1] == 1 ? Layout::kChannelsLast : Layout::kChannelsFirst);
  };
  Dims sizes = Dims::filled(rank + 2, side);
  if (problem.pass != Pass::kBackwardBias) {
    for (std::size_t axis = 0; axis < rank; ++axis) {
      const std::int64_t outputs =
          problem.second ? inputs_for(side, problem.second->w, problem.second->window, axis) : side;
      sizes[axis + 2] = inputs_for(outputs, problem.w, problem.window, axis);
    }
    resize(problem.x, sizes);
    sizes = output_shape(problem.x.shape, problem.w.shape, problem.window);
  }
  resize(problem.y, sizes);
  if (auto& z = problem.epilogue.residual)
    resize(*z, problem.pass == Pass::kForward ? problem.y.shape : problem.x.shape);
  if (auto& second = problem.second) {
    resize(second->y, output_shape(problem.y.shape, second->w.shape, second->window));
    if (auto& z = second->epilogue.residual) resize(*z, second->y.shape);
  }
  return problem;
}

std::vector<Candidate> candidates_of(const std::vector<Choice>& choices, const Request& request) {
  std::vector<Candidate> candidates;
  candidates.reserve(choices.size());
  for (const Choice& choice : choices) candidates.push_back(choice.candidate(request));
  return candidates;
}

}  // namespace

Candidate Choice::candidate(const Request& request) const {
  return {.name = name(),
          .algorithm = std::string(algorithm->name),
          .estimated_us = variant.cost.us(),
          .workspace = variant.workspace,
          .spreads_nan = variant.repairs,
          .math = request.tf32 && algorithm->uses_tensor_cores ? MathMode::kAllowTf32
                                                               : MathMode::kStrict};
}

std::optional<Steps> Choice::build(const Request& request) const {
  if (!algorithm->refusal(request).empty()) return std::nullopt;
  std::optional<Steps> steps = variant.build(request);
  if (steps) clear_amax_first(request, *steps);
  if (steps && request.runtime_shapes) {
    for (Step& step : *steps) step.kernel.serves_many_sizes = true;
  }
  return steps;
}

Request make_request(const Problem& validated, const DeviceInfo& device,
                     const PlanOptions& options) {
  Request request = make_request(validated, device);
  request.runtime_shapes = options.runtime_shapes;
  request.contain_nan = options.contain_nan;
  request.workspace_limit = options.workspace_limit;
  return request;
}

std::vector<Choice> rank_choices(const Request& request, std::string_view forced) {
  std::vector<Choice> choices;
  if (forced.empty()) {
    for (const Algorithm* algorithm : kAlgorithms) collect(*algorithm, request, choices);
  } else {
    choices = forced_choices(request, forced);
  }
  if (choices.empty()) {
    // The direct kernel takes everything but these parts, so their pass has the reason.
    const Rewrite& pass = request.norm_backward ? kNormBackwardPass : kDerivativePass;
    throw Error(ErrorCode::kUnsupported,
                fmt::format("no algorithm can run this convolution: {} {}", pass.algorithm.name,
                            pass.algorithm.refusal(request)));
  }
  std::ranges::stable_sort(choices, {}, rank_of);
  return choices;
}

std::vector<Choice> shortlist_choices(const Request& request, std::string_view forced,
                                      std::size_t count) {
  return promising(rank_choices(request, forced), count);
}

std::vector<Choice> general_choices(const Problem& validated, const Request& request) {
  Request typical = make_request(at_typical_sizes(validated), request.device);
  typical.runtime_shapes = true;
  typical.aligned = request.aligned;
  typical.any_strides = request.any_strides;
  typical.contain_nan = request.contain_nan;
  typical.workspace_limit = request.workspace_limit;
  return rank_choices(typical);
}

std::string tuning_key(const Problem& validated, const PlanOptions& options) {
  return fmt::format(
      "conv {} {} workspace={} deterministic={} contain_nan={} runtime_shapes={} algorithm={}",
      embedded_digest(), describe(validated), options.workspace_limit, options.deterministic,
      options.contain_nan, options.runtime_shapes, options.algorithm);
}

std::vector<AlgorithmInfo> list_algorithms(const Problem& problem, const DeviceInfo& device,
                                           const PlanOptions& options) {
  const Request request = make_request(validated(problem), device, options);
  std::vector<AlgorithmInfo> infos;
  std::vector<Choice> choices;
  infos.reserve(kAlgorithms.size());
  for (const Algorithm* algorithm : kAlgorithms) {
    infos.push_back({std::string(algorithm->name), collect(*algorithm, request, choices)});
  }
  return infos;
}

std::vector<Candidate> rank(const Problem& problem, const DeviceInfo& device,
                            const PlanOptions& options) {
  return shortlist(problem, device, options, {.max_candidates = 0});
}

std::vector<Candidate> shortlist(const Problem& problem, const DeviceInfo& device,
                                 const PlanOptions& options, const FindOptions& find_options) {
  const Request request = make_request(validated(problem), device, options);
  return candidates_of(shortlist_choices(request, options.algorithm, find_options.max_candidates),
                       request);
}

}  // namespace kiln::conv
