#include "conv/plan/plan_state.h"

#include <fmt/format.h>

#include <algorithm>

#include "conv/launch/plan_mutex.h"
#include "kiln/error.h"
#include "kiln/log.h"
#include "kiln/memory.h"

namespace kiln::conv {
namespace {

// Sizes that a plan remembers. Past that it starts afresh, which costs no compile.
constexpr std::size_t kMaxAlternatives = 1024;
constexpr std::size_t kRunnersUp = 32;

// Null if the choice doesn't serve the request. With compiling off, a choice whose kernels aren't
// at hand doesn't either; the first such error is kept in `missing`.
std::shared_ptr<const Executable> realise(KernelManager& manager, const Choice& choice,
                                          const Request& request, std::optional<Error>& missing) {
  std::optional<Steps> steps = choice.build(request);
  if (!steps) return nullptr;
  if (!*manager.options().jit) {
    try {
      for (const Step& step : *steps)
        manager.compile(make_pack(step.kernel), step.kernel.name, request.device.arch);
    } catch (const Error& error) {
      if (!missing) missing = error;
      return nullptr;
    }
  }
  return std::make_shared<const Executable>(manager, choice.name(), std::move(*steps));
}

// The request with run-time shapes, then for any pointers too, and then for any strides as well.
std::vector<Request> generalisations(Request request) {
  request.runtime_shapes = true;
  std::vector<Request> all;
  if (request.aligned) all.push_back(request);
  request.aligned = false;
  all.push_back(request);
  request.any_strides = true;
  all.push_back(request);
  return all;
}

Problem with_sizes(Problem problem, const Sizes& sizes) {
  const auto replace = [](Tensor& tensor, const Tensor& actual, std::string_view name) {
    if (actual.type != tensor.type || actual.shape.size() != tensor.shape.size() ||
        actual.shape[1] != tensor.shape[1]) {
      throw Error(ErrorCode::kInvalidArgument,
                  fmt::format("the plan's {} is {} {}, and only its batch, spatial sizes and "
                              "strides may change, but it came as {} {}",
                              name, to_string(tensor.type), to_string(tensor.shape),
                              to_string(actual.type), to_string(actual.shape)));
    }
    tensor = actual;
  };
  if (problem.pass != Pass::kBackwardBias) replace(problem.x, sizes.x, "x");
  replace(problem.second ? problem.second->y : problem.y, sizes.y, "y");
  if (problem.second)
    problem.y = {problem.y.type, output_shape(problem.x.shape, problem.w.shape, problem.window)};
  if (auto& residual = (problem.second ? problem.second->epilogue : problem.epilogue).residual) {
    replace(*residual,
            sizes.residual.value_or(problem.pass == Pass::kBackwardData ? sizes.x : sizes.y),
            "residual");
  }
  return validated(std::move(problem));
}

bool should_tune(KernelManager& manager, const PlanOptions& options, const DeviceInfo& device) {
  const bool asked = options.tune.value_or(!options.deterministic && *manager.options().tune);
  // A plan for a device that is only described has nothing to be timed on.
  return asked && device_count() > 0 && manager.device(options.stream) == device &&
         !is_capturing(options.stream);
}

// The stream's limit on clusters if the executable breaks it, or else zero.
int broken_cluster_limit(const KernelManager& manager, const Executable& executable,
                         Stream stream) {
  constexpr int kAlwaysFits = 2;  // a GPU is never parted within a TPC, which has two SMs
  if (executable.cluster() <= kAlwaysFits) return 0;
  const int limit = manager.device(stream).cluster_limit;
  return executable.cluster() > limit ? limit : 0;
}

// For each part of the request, whether it has a pass of its own. A choice's name lists its
// rewrites, with a plus between those of a pair's halves.
std::string describe_fusions(const Request& request, std::string_view name) {
  const auto uses = [](std::string_view within, const Rewrite& rewrite) {
    return within.find(fmt::format("{}:", rewrite.algorithm.name)) != std::string_view::npos;
  };
  std::string text;
  const auto add = [&](bool present, std::string_view part, bool separate) {
    if (present) text += fmt::format("  {}: {}\n", part, separate ? "a pass of its own" : "fused");
  };
  const auto add_resampling = [&](const device::Shape& shape, std::string_view half,
                                  const std::string& prefix) {
    const bool separate = uses(half, shape.transposed() ? kGathered : kSourcePass);
    if (uses(half, kUpsampled)) {
      text += fmt::format("  {}upsampling: folded into the filter\n", prefix);
    } else {
      add(std::ranges::any_of(shape.axes, [](const device::Axis& a) { return a.upsample > 1; }),
          prefix + "upsampling", separate);
    }
    add(shape.padding != device::Padding::kZeros, prefix + "padding", separate);
  };
  const std::string_view first = name.substr(0, name.find('+'));
  add(request.prologue.has_value(), "prologue", uses(first, kSourcePass));
  add_resampling(request.shape, first, "");
  if (request.second) add_resampling(request.second->shape, name.substr(first.size()), "second ");
  add(request.channel_norm.has_value(), "channel norm", uses(name, kNormPass));
  add(request.statistics.has_value(), "statistics", uses(name, kStatisticsPass));
  add(request.derivative.has_value(), "derivative", uses(name, kDerivativePass));
  add(request.norm_backward.has_value(), "norm's backward", uses(name, kNormBackwardPass));
  return text;
}

}  // namespace

std::size_t ProblemHash::operator()(const Problem& problem) const {
  std::size_t hash =
      static_cast<std::size_t>(problem.pass) * 16 + static_cast<std::size_t>(problem.y.type);
  for (const Dims* dims :
       {&problem.x.shape, &problem.w.shape, &problem.y.shape, &problem.y.strides}) {
    for (const std::int64_t value : *dims)
      hash = (hash ^ static_cast<std::size_t>(value)) * 0x9e3779b97f4a7c15;
  }
  return hash ^ hash >> 32;
}

Plan::State::State(KernelManager& manager, Problem problem, PlanOptions options, DeviceInfo device)
    : problem_(std::move(problem)), options_(std::move(options)), device_(std::move(device)) {
  const Request request = make_request(problem_, device_, options_);
  choice_ = choose(manager, request);
  std::optional<Error> missing;
  own_ = realise(manager, choice_, request, missing);
  if (!own_ && missing) {
    // A pack made for a GPU with other rates may hold a runner-up.
    for (Choice& other : shortlist_choices(request, options_.algorithm, kRunnersUp)) {
      own_ = realise(manager, other, request, missing);
      if (!own_) continue;
      choice_ = std::move(other);
      tuned_ = false;
      break;
    }
  }
  if (!own_) own_ = general(manager, problem_, request);
  if (log_enabled(LogLevel::kDebug))
    log(LogLevel::kDebug, fmt::format("{} runs as {}", conv::describe(problem_), own_->name()));
}

Choice Plan::State::choose(KernelManager& manager, const Request& request) {
  std::vector<Choice> choices = rank_choices(request, options_.algorithm);
  // Deterministic plans don't change because some other process has tuned.
  if (choices.size() == 1 || (options_.deterministic && options_.tune != true))
    return choices.front();

  const auto recorded = [&] {
    const auto record = manager.find_tuning(device_, tuning_key(problem_, options_));
    return record ? std::ranges::find(choices, record->choice, &Choice::name) : choices.end();
  };
  auto winner = recorded();
  if (winner == choices.end() && should_tune(manager, options_, device_)) {
    try {
      find(manager, problem_, options_, {.stream = options_.stream});
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kOutOfMemory) throw;
      log(LogLevel::kWarn, fmt::format("a convolution goes untuned: {}", error.what()));
    }
    winner = recorded();
  }
  tuned_ = winner != choices.end();
  return tuned_ ? *winner : choices.front();
}

Plan::State::Shared Plan::State::general(KernelManager& manager, const Problem& problem,
                                         const Request& request) const {
  std::optional<Error> missing;
  for (const Request& wider : generalisations(request)) {
    std::vector<Choice> choices = general_choices(problem, wider);
    if (!options_.algorithm.empty()) {
      std::ranges::stable_partition(
          choices, [&](const Choice& choice) { return choice.algorithm == choice_.algorithm; });
    }
    for (const Choice& choice : choices) {
      if (Shared executable = realise(manager, choice, wider, missing)) return executable;
    }
  }
  if (!missing) {
    throw Error(ErrorCode::kUnsupported,
                fmt::format("{} is too large for any general kernel", conv::describe(problem)));
  }
  throw Error(missing->code(), fmt::format("no precompiled kernel serves {}: {}",
                                           conv::describe(problem), missing->what()));
}

Plan::State::Shared Plan::State::alternative(KernelManager& manager, const Problem& problem,
                                             Conditions conditions) const {
  {
    const std::lock_guard lock(plan_mutex());
    if (const auto found = alternatives_.find(problem); found != alternatives_.end()) {
      if (const auto known = found->second.find(conditions); known != found->second.end())
        return known->second;
    }
  }

  Request request = make_request(problem, device_, options_);
  Shared made;
  if (conditions != Conditions{}) {
    request.aligned = conditions.aligned;
    if (conditions.cluster_limit != 0) request.device.cluster_limit = conditions.cluster_limit;
    request.workspace_limit = alternative(manager, problem, {})->workspace();
  } else if (problem == problem_) {
    made = own_;
  } else if (options_.runtime_shapes) {
    std::optional<Error> missing;
    made = realise(manager, choice_, request, missing);
  }
  if (!made) made = general(manager, problem, request);

  decltype(alternatives_) dropped;
  const std::lock_guard lock(plan_mutex());
  if (alternatives_.size() >= kMaxAlternatives) alternatives_.swap(dropped);
  return alternatives_[problem].try_emplace(conditions, made).first->second;
}

void Plan::State::execute(KernelManager& manager, const Operands& operands,
                          const ExecuteOptions& options, Stream stream) const {
  const device::Scalars first = resolve(options.scalars, problem_);
  if (problem_.second && !problem_.epilogue.residual && first.beta != 0) {
    throw Error(ErrorCode::kInvalidArgument,
                "the first convolution of a pair has no old output, so its beta must be 0 unless "
                "it has a residual");
  }
  const auto actual = [&] {
    return options.sizes != nullptr ? with_sizes(problem_, *options.sizes) : problem_;
  };
  Shared held = options.sizes != nullptr ? alternative(manager, actual(), {}) : nullptr;
  const Executable* executable = held ? held.get() : own_.get();
  const bool aligned = executable->check_operands(operands);
  if (!aligned) {
    held = alternative(manager, actual(), {.aligned = false});
    executable = held.get();
  }
  if (const int limit = broken_cluster_limit(manager, *executable, stream)) {
    held = alternative(manager, actual(), {aligned, limit});
    executable = held.get();
  }
  executable->run(operands, first, stream, resolve_second(options, problem_));
}

void Plan::State::preload(KernelManager& manager, Stream stream) const {
  const int limit = broken_cluster_limit(manager, *own_, stream);
  const Shared executable =
      limit != 0 ? alternative(manager, problem_, {.cluster_limit = limit}) : own_;
  const Arch arch = manager.device(stream).arch;
  for (const auto& [pack, name] : executable->kernels()) manager.compile_async(pack, name, arch);
  executable->preload(stream);
}

std::vector<KernelRef> Plan::State::kernels(KernelManager& manager, const Sizes* sizes) const {
  if (sizes == nullptr) return own_->kernels();
  return alternative(manager, with_sizes(problem_, *sizes), {})->kernels();
}

std::size_t Plan::State::workspace_size(KernelManager& manager, const Sizes& sizes) const {
  return alternative(manager, with_sizes(problem_, sizes), {})->workspace();
}

std::vector<KernelRef> Plan::State::fallback_kernels(KernelManager& manager) const {
  std::vector<KernelRef> kernels;
  std::vector<Request> requests = generalisations(make_request(problem_, device_, options_));
  for (Request& request : requests) {
    for (const std::size_t limit : {options_.workspace_limit, std::size_t{0}}) {
      request.workspace_limit = limit;
      const Shared executable = general(manager, problem_, request);
      std::ranges::move(executable->kernels(), std::back_inserter(kernels));
      if (executable->workspace() == 0) break;
    }
  }
  // It alone takes an empty batch, and sizes past 31 bits.
  if (problem_.pass != Pass::kBackwardBias) {
    Request& widest = requests.back();
    widest.channel_norm.reset();  // their passes are among the general kernels
    widest.statistics.reset();
    widest.derivative.reset();
    widest.norm_backward.reset();
    const Choice direct = rank_choices(widest, kDirect.name).front();
    for (const Step& step : direct.build(widest).value_or(Steps{}))
      kernels.push_back({make_pack(step.kernel), step.kernel.name});
  }
  return kernels;
}

std::string Plan::State::describe() const {
  std::string text = fmt::format("{}\n  on {} ({}): {}, {}\n", conv::describe(problem_),
                                 device_.name, device_.arch.name(), own_->name(),
                                 tuned_ ? "the winner on record" : "chosen by the cost model");
  for (const Step& step : own_->steps()) {
    const Geometry& g = step.geometry;
    text += fmt::format(
        "  launch {}: {} blocks of {} threads, in clusters of {}, with {} bytes of shared memory\n",
        step.kernel.name, g.grid.x * g.grid.y, g.block.x * g.block.y, g.cluster.x, g.shared);
  }
  if (problem_.second && choice_.algorithm == &kUnfused.algorithm) {
    text += "  not fused: each algorithm that could is refused below, or was found slower\n";
  }
  text += describe_fusions(make_request(problem_, device_), own_->name());
  text += fmt::format("  workspace: {} bytes\n", own_->workspace());
  for (const AlgorithmInfo& info : list_algorithms(problem_, device_, options_)) {
    if (!info.refusal.empty()) text += fmt::format("  not {}: {}\n", info.name, info.refusal);
  }
  return text;
}

}  // namespace kiln::conv
