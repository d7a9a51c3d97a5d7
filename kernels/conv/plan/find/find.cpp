#include <fmt/format.h>

#include <algorithm>
#include <deque>
#include <optional>
#include <utility>

#include "conv/plan/find/bench.h"
#include "conv/plan/plan_cache.h"
#include "conv/plan/selection.h"
#include "kiln/error.h"
#include "kiln/log.h"
#include "kiln/tuner.h"

namespace kiln::conv {
namespace {

using Status = FindResult::Status;

bool inputs_are_aligned(const Request& request, const Operands* operands) {
  if (operands == nullptr) return true;
  return std::ranges::all_of(request.inputs(), [&](const Operand& input) {
    return input.view.shape.size() <= 2 ||
           required(*operands, input.id, input.view.name).address() % kVectorBytes == 0;
  });
}

void start_compiling(KernelManager& manager, const Executable& executable, Arch arch) {
  for (const KernelRef& kernel : executable.kernels())
    manager.compile_async(kernel.pack, kernel.name, arch);
}

FindResult to_result(const Candidate& candidate, const Trial& trial) {
  if (trial.status == Trial::Status::kOk) return {candidate, Status::kOk, "", trial.microseconds};
  log(LogLevel::kWarn, fmt::format("find drops {}: {}", trial.name, trial.message));
  const bool wrong = trial.status == Trial::Status::kWrongResult;
  return {candidate, wrong ? Status::kWrongResult : Status::kFailed, trial.message};
}

}  // namespace

std::vector<FindResult> find(KernelManager& manager, const Problem& problem,
                             const PlanOptions& options, const FindOptions& find_options) {
  const Stream stream = find_options.stream;
  const Problem valid = validated(problem);
  const DeviceInfo& device = manager.device(stream);
  if (options.device && options.device->arch != device.arch) {
    throw Error(ErrorCode::kInvalidArgument,
                fmt::format("find was asked about {}, but can time only the GPU at hand, {}",
                            options.device->name, device.name));
  }
  if (is_capturing(stream))
    throw Error(ErrorCode::kInvalidArgument, "find can't run on a stream that is being captured");
  Request request = make_request(valid, device, options);
  request.aligned = inputs_are_aligned(request, find_options.operands);

  const Executable baseline(manager, "baseline", baseline_steps(request));
  start_compiling(manager, baseline, device.arch);
  Bench::prepare(manager, request);

  std::vector<FindResult> results;
  std::deque<Executable> executables;
  std::size_t workspace = 0;
  for (const Choice& choice :
       shortlist_choices(request, options.algorithm, find_options.max_candidates)) {
    results.push_back({choice.candidate(request)});
    executables.emplace_back(manager, choice.name(), choice.build(request).value());
    workspace = std::max(workspace, executables.back().workspace());
  }
  if (baseline.steps().empty()) return results;  // an empty output takes no time

  std::optional<Bench> bench;
  Search search{
      .prepare = [&](std::size_t i) { start_compiling(manager, executables[i], device.arch); },
      .set_up =
          [&] {
            bench.emplace(manager, request, find_options.operands, workspace, stream)
                .set_expected(baseline);
          },
      .check = [&](std::size_t i) { return bench->check(executables[i]); },
      .time_us = [&](std::size_t i) { return bench->time_us(executables[i]); },
      .stream = stream};
  for (const Executable& executable : executables) search.candidates.push_back(executable.name());
  const std::vector<FindResult> untimed = std::exchange(results, {});
  for (const Trial& trial : run_search(search))
    results.push_back(to_result(untimed[trial.index].candidate, trial));

  // A winner among the kernels for misaligned pointers says nothing about a plan's own.
  if (find_options.record && request.aligned && results.front().status == Status::kOk) {
    manager.store_tuning(device, tuning_key(valid, options), results.front().candidate.name,
                         results.front().microseconds);
    manager.attachment<PlanCache>().forget(valid);
  }
  if (find_options.max_results != 0 && results.size() > find_options.max_results)
    results.resize(find_options.max_results);
  return results;
}

}  // namespace kiln::conv
