#include "kiln/conv/plan.h"

#include <fmt/format.h>

#include <algorithm>

#include "conv/pair.h"
#include "conv/plan_cache.h"
#include "conv/planned.h"
#include "kiln/error.h"
#include "kiln/memory.h"

namespace kiln::conv {
namespace {

std::size_t room_after_middle(const Problem& problem, std::size_t limit) {
  const std::size_t middle = problem.second ? middle_bytes(problem) : 0;
  if (middle <= limit)
    return limit == std::numeric_limits<std::size_t>::max() ? limit : limit - middle;
  throw Error(ErrorCode::kUnsupported,
              fmt::format("a pair of convolutions needs {} bytes of workspace for the tensor "
                          "between them, but the limit is {}",
                          middle, limit));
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

}  // namespace

struct Plan::State {
  State(KernelManager& manager, Problem valid, PlanOptions options, DeviceInfo target)
      : problem(std::move(valid)), device(std::move(target)) {
    options.workspace_limit = room_after_middle(problem, options.workspace_limit);
    first.emplace(manager, first_convolution(problem), options, device);
    name = first->executable().name();
    if (!problem.second) return;
    options.algorithm.clear();
    second.emplace(manager, second_convolution(problem), options, device);
  }

  Problem problem;
  DeviceInfo device;
  std::string name;
  std::optional<Planned> first;
  std::optional<Planned> second;

  // `actual` is `problem` itself, or a copy with other sizes.
  std::size_t workspace_size(KernelManager& manager, const Problem& actual) const {
    const bool resized = &actual != &problem;
    if (!second) return first->workspace_size(manager, resized ? &actual : nullptr);
    const Problem one = first_convolution(actual), two = second_convolution(actual);
    return middle_bytes(actual) +
           std::max(first->workspace_size(manager, resized ? &one : nullptr),
                    second->workspace_size(manager, resized ? &two : nullptr));
  }

  void execute(KernelManager& manager, const Problem& actual, const Operands& operands,
               const ExecuteOptions& options, Stream stream) const {
    const bool resized = &actual != &problem;
    if (!second) {
      first->execute(manager, resized ? &actual : nullptr, operands, options.scalars, stream);
      return;
    }
    if (!actual.epilogue.residual && options.scalars.beta.value_or(0) != 0) {
      throw Error(ErrorCode::kInvalidArgument,
                  "the first convolution of a pair has no old output, so its beta must be 0 unless "
                  "it has a residual");
    }
    check_workspace(operands, workspace_size(manager, actual));
    const PairOperands split = split_operands(actual, operands);
    const Problem one = first_convolution(actual), two = second_convolution(actual);
    first->execute(manager, resized ? &one : nullptr, split.first, options.scalars, stream);
    second->execute(manager, resized ? &two : nullptr, split.second, options.second, stream);
  }
};

Plan::Plan(KernelManager& manager, const Problem& problem, const PlanOptions& options)
    : manager_(new KernelManager(manager.share())) {
  const DeviceInfo& device = options.device ? *options.device : manager.device(options.stream);
  auto& cache = manager.attachment<PlanCache>();
  state_ = cache.find(problem, options, device);
  if (state_) return;
  state_ = std::make_shared<const State>(manager, validated(problem), options, device);
  // A plan made during a capture couldn't tune, and mustn't stand in for a later one that can.
  const bool on_gpu = !options.device;
  if (on_gpu && is_capturing(options.stream)) return;
  cache.insert(problem, options, device, state_);
  if (on_gpu) manager.trim(options.stream);
}

void Plan::execute(const Operands& operands, Stream stream, const ExecuteOptions& options) const {
  if (options.sizes == nullptr) {
    state_->execute(*manager_, state_->problem, operands, options, stream);
  } else {
    state_->execute(*manager_, with_sizes(state_->problem, *options.sizes), operands, options,
                    stream);
  }
}

void Plan::preload(Stream stream) const {
  const Arch arch = manager_->device(stream).arch;
  for (const KernelRef& kernel : kernels()) manager_->compile_async(kernel.pack, kernel.name, arch);
  state_->first->executable().preload(stream);
  if (state_->second) state_->second->executable().preload(stream);
}

std::size_t Plan::workspace_size() const {
  return state_->workspace_size(*manager_, state_->problem);
}

std::size_t Plan::workspace_size(const Sizes& sizes) const {
  return state_->workspace_size(*manager_, with_sizes(state_->problem, sizes));
}

const Problem& Plan::problem() const { return state_->problem; }
const DeviceInfo& Plan::device() const { return state_->device; }
const std::string& Plan::name() const { return state_->name; }

std::string Plan::describe() const {
  if (!state_->second) return state_->first->describe();
  return fmt::format("two launches through the workspace: no algorithm fuses a pair\n{}{}",
                     state_->first->describe(), state_->second->describe());
}

std::vector<KernelRef> Plan::kernels(bool with_fallbacks) const {
  std::vector<KernelRef> all;
  for (const auto* planned : {&state_->first, &state_->second}) {
    if (!*planned) continue;
    std::ranges::move((*planned)->executable().kernels(), std::back_inserter(all));
    if (with_fallbacks)
      std::ranges::move((*planned)->fallback_kernels(*manager_), std::back_inserter(all));
  }
  return all;
}

}  // namespace kiln::conv
