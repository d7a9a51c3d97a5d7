#include "conv_gpu/suite.h"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <array>
#include <chrono>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <numeric>
#include <set>

#include "conv/plan/registry.h"
#include "formats/notation.h"
#include "kiln/error.h"
#include "reference/parallel.h"
#include "verify/cache_warmer.h"
#include "verify/compile.h"
#include "verify/random_problem.h"
#include "verify/supervisor.h"

namespace kiln::testing {
namespace {

using Clock = std::chrono::steady_clock;

// The first character of a worker's report. A candidate's name and a message follow, a line each.
constexpr char kPassed = '+', kFailed = '-', kNoGpu = '?';
// An algorithm that has ended this many workers in one pass isn't given the chance again.
constexpr int kMostLosses = 2;
constexpr double kReferenceBudget = 1.5e9;

struct Count {
  int passed = 0;
  int failed = 0;
  int lost = 0;
};
using Tally = std::map<std::pair<std::string, conv::Pass>, Count>;

std::string describe(const Case& test) {
  const conv::Scalars& scalars = test.call.scalars;
  std::string text =
      fmt::format("{}: {} alpha={}", test.name, describe(test.call.problem), scalars.alpha);
  if (scalars.beta) text += fmt::format(" beta={}", *scalars.beta);
  if (test.call.in_place) text += " in-place";
  if (test.edit) text += " edited-data";
  if (test.plant_nan) text += " NaN-in-input";
  if (test.options.runtime_shapes) text += " run-time-shapes";
  if (test.options.workspace_limit == 0) text += " no-workspace";
  for (const auto& [id, bytes] : test.placement.misalignment) {
    text += fmt::format(" {}+{}B", static_cast<char>(id), bytes);
  }
  if (test.planned) text += ", planned as " + describe(*test.planned);
  return text;
}

OperandId source_id(conv::Pass pass) {
  return pass == conv::Pass::kForward || pass == conv::Pass::kBackwardFilter ? conv::kX : conv::kDy;
}

bool upsamples(const conv::Problem& problem) {
  return problem.window.upsample.product() > 1 ||
         (problem.second && problem.second->window.upsample.product() > 1);
}

bool is_resized(const Case& test) {
  return test.planned && test.planned->y.shape != test.call.problem.y.shape;
}

bool same_bits(const tools::Outputs& a, const tools::Outputs& b) {
  return std::ranges::all_of(a, [&](const auto& entry) {
    const auto& [id, tensor] = entry;
    return std::memcmp(tensor.data(), b.at(id).data(), tensor.bytes()) == 0;
  });
}

tools::HostData make_data(const Case& test, std::uint64_t seed) {
  tools::HostData data = tools::HostData::generate(test.call, test.fill, seed);
  tools::HostTensor& input = data.inputs.at(source_id(test.call.problem.pass));
  if (const Dims& shape = input.layout().shape; test.plant_nan && shape.product() > 0) {
    tools::Dice dice(seed);
    const Dims index = conv::unravel(dice.between(0, shape.product() - 1), shape);
    // Taps of both signs make a NaN of an infinity, unless they are folded into one first.
    input.set(index,
              upsamples(test.call.problem) ? NAN : dice.among({NAN, NAN, INFINITY, -INFINITY}));
  }
  if (test.edit) test.edit(data);
  return data;
}

// For each algorithm that is to run, its first candidate or one at random.
std::vector<conv::Candidate> choose(const Case& test, const DeviceInfo& device, Coverage coverage) {
  const std::vector<conv::Candidate> ranked =
      conv::rank(test.planned ? *test.planned : test.call.problem, device, test.options);
  if (ranked.empty()) throw std::runtime_error("no algorithm serves the problem");
  const std::string_view only = text_setting("KILN_TEST_ALGORITHM");
  std::vector<std::vector<conv::Candidate>> algorithms;  // the fastest first
  for (const conv::Candidate& candidate : ranked) {
    if (!only.empty() && candidate.algorithm != only) continue;
    if (!test.algorithm.empty() && candidate.algorithm != test.algorithm) continue;
    if (candidate.name.find(test.trait) == std::string::npos) continue;
    if (coverage == Coverage::kHuge) return {candidate};
    auto same = std::ranges::find(algorithms, candidate.algorithm,
                                  [](const auto& list) { return list[0].algorithm; });
    if (same == algorithms.end()) same = algorithms.emplace(same);
    same->push_back(candidate);
  }
  if (algorithms.empty() && only.empty() && !test.algorithm.empty())
    throw std::runtime_error(fmt::format("{} has no {} candidate", test.algorithm,
                                         test.trait.empty() ? "such" : test.trait));
  tools::Dice dice(~test.seed);
  std::vector<conv::Candidate> chosen;
  for (const auto& list : algorithms) {
    const bool one = coverage == Coverage::kOneAlgorithm;
    // Each way of running a pair is a kernel of its own, so they get equal shares.
    const std::int64_t left = &algorithms.back() - &list;
    if (one && left > 0 && dice.between(0, test.call.problem.second ? left : 1) != 0) continue;
    // By name, so that cases with one seed share kernels even where the ranks differ.
    const auto lot = [&](const conv::Candidate& candidate) {
      return std::accumulate(candidate.name.begin(), candidate.name.end(), test.seed,
                             [](std::uint64_t hash, char c) { return tools::mix(hash + c); });
    };
    chosen.push_back(dice.percent(35) ? list[0] : std::ranges::min(list, {}, lot));
    if (one) break;
  }
  return chosen;
}

conv::Plan plan_for(const Case& test, const conv::Candidate& candidate, KernelManager& manager,
                    const DeviceInfo& device) {
  conv::PlanOptions options = tools::forcing(test.options, candidate.name);
  options.device = device;
  return {manager, test.planned.value_or(test.call.problem), options};
}

std::vector<conv::KernelRef> kernels_of(const Case& test, KernelManager& manager,
                                        const DeviceInfo& device, Coverage coverage) {
  std::vector<conv::KernelRef> kernels;
  for (const conv::Candidate& candidate : choose(test, device, coverage)) {
    const conv::Plan plan = plan_for(test, candidate, manager, device);
    std::ranges::move(plan.kernels(!test.placement.misalignment.empty()),
                      std::back_inserter(kernels));
  }
  return kernels;
}

// One candidate's run of one case.
struct Trial {
  conv::Candidate candidate;
  std::optional<conv::Plan> plan;
  std::optional<tools::Outputs> output;
  std::string failure;
};

class Runner {
 public:
  Runner(tools::Worker& worker, Tally tally, Coverage coverage)
      : worker_(worker), tally_(std::move(tally)), coverage_(coverage) {}

  void run(std::size_t item, const Case& test) {
    std::vector<Trial> trials;
    for (const conv::Candidate& candidate : choose(test, device_, coverage_)) {
      const auto count = tally_.find({candidate.algorithm, test.call.problem.pass});
      if (count == tally_.end() || count->second.lost < kMostLosses) trials.push_back({candidate});
    }
    if (trials.empty()) return;
    tools::CompileBatch batch(manager_);
    for (Trial& trial : trials) {
      attempt(trial, [&] {
        trial.plan = plan_for(test, trial.candidate, manager_, device_);
        batch.add(*trial.plan, !test.placement.misalignment.empty());
      });
    }

    // A result of all zeros would let a kernel that computes nothing pass.
    tools::HostData data;
    std::optional<tools::Expectation> expectation;
    for (std::uint64_t round = 0; round < 8 && (!expectation || expectation->all_zero()); ++round) {
      data = make_data(test, test.seed * 8 + round);
      expectation.emplace(data, kReferenceBudget);
    }
    batch.wait();
    execute(item, test, data, trials);

    for (Trial& trial : trials) {
      if (trial.output) {
        tools::Accuracy accuracy = tools::accuracy_of(trial.candidate.name);
        // On other pointers or sizes a fallback may run, whose name isn't known.
        accuracy.folded_filter |= !test.placement.misalignment.empty() || is_resized(test);
        const tools::Verdict verdict = expectation->check(*trial.output, accuracy);
        if (!verdict.ok()) trial.failure = verdict.describe() + " " + trial.failure;
        if (test.exact &&
            !expectation->check(trial.output->at(output_of(test.call).id), accuracy).exact)
          trial.failure += "the reference allows an error";
        if (const auto folder = text_setting("KILN_TEST_SAVE"); !verdict.ok() && !folder.empty()) {
          data.save(fmt::format("{}/{}-{}", folder, test.name, trial.candidate.algorithm),
                    *trial.output);
        }
      }
      worker_.report(item, fmt::format("{}{}\n{}", trial.failure.empty() ? kPassed : kFailed,
                                       trial.candidate.name, trial.failure));
    }
  }

 private:
  template <class Step>
  static void attempt(Trial& trial, Step step) {
    try {
      if (trial.failure.empty()) step();
    } catch (const std::exception& error) {
      trial.failure = error.what();
    }
  }

  // One case has the GPU at a time, so that a fault is put down to the right one.
  void execute(std::size_t item, const Case& test, const tools::HostData& data,
               std::vector<Trial>& trials) {
    const conv::Problem& problem = test.call.problem;
    const conv::Sizes sizes{problem.x, problem.y, problem.epilogue.residual};
    const bool resized = is_resized(test);
    const auto workspace_of = [&](const conv::Plan& plan) {
      return resized ? plan.workspace_size(sizes) : plan.workspace_size();
    };
    tools::Placement placement = test.placement;
    for (Trial& trial : trials) {
      attempt(trial, [&] {
        placement.workspace = std::max(placement.workspace, workspace_of(*trial.plan));
      });
    }

    const std::scoped_lock lock(gpu_);
    const tools::DeviceData device(data, placement, memory_, stream_);
    conv::ExecuteOptions options = device.execute_options();
    if (resized) options.sizes = &sizes;
    for (Trial& trial : trials) {
      worker_.begin_step(item, trial.candidate.name);
      attempt(trial, [&] {
        const std::size_t workspace = workspace_of(*trial.plan);
        const auto run_once = [&] {
          device.reset(workspace);
          trial.plan->execute(device.operands(workspace), stream_, options);
          return device.outputs();
        };
        trial.output = run_once();
        trial.failure = device.check_guards(workspace);
        if (workspace > test.options.workspace_limit) trial.failure += "past the workspace limit";
        // Sums of integers are the same in any order, but their statistics aren't.
        if (trial.candidate.deterministic &&
            (test.fill == tools::Fill::kGaussian || problem.statistics) &&
            !same_bits(run_once(), *trial.output)) {
          trial.failure += "a second run gave other bits";
        }
      });
      if (!tools::is_alive(stream_)) worker_.abandon(trial.failure);
      worker_.end_step();
    }
  }

  tools::Worker& worker_;
  Tally tally_;  // as it stood when this worker began
  Coverage coverage_;
  KernelManager manager_{{.tune = false}};
  DeviceInfo device_ = manager_.device();
  std::mutex gpu_;
  OwnedStream stream_;
  DeviceBuffer memory_;
};

void print_tally(const Tally& tally, std::size_t run, std::size_t problems) {
  fmt::print("{:<20}{:<8}{:>8}{:>8}\n", "algorithm", "pass", "passed", "failed");
  for (const auto& [key, count] : tally) {
    fmt::print("{:<20}{:<8}{:>8}{:>8}{}\n", key.first, to_string(key.second), count.passed,
               count.failed, count.lost >= kMostLosses ? "  given up after faults or hangs" : "");
  }
  fmt::print("{} of {} problems\n", run, problems);
}

}  // namespace

std::string_view text_setting(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr ? value : "";
}

std::int64_t setting(const char* variable, std::int64_t fallback) {
  const std::string_view text = text_setting(variable);
  return text.empty() ? fallback : tools::parse_size(text);
}

std::optional<DeviceInfo> suite_device() {
  try {
    const bool in_process = setting("KILN_TEST_IN_PROCESS", 0) != 0;
    return in_process ? DeviceInfo::query(0) : tools::probe_device();
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

bool serves_only_parts(std::string_view algorithm) {
  const std::array rewrites = {
      &conv::kUpsampled,      &conv::kSourcePass,     &conv::kGathered,         &conv::kNormPass,
      &conv::kStatisticsPass, &conv::kDerivativePass, &conv::kNormBackwardPass, &conv::kWidened};
  return std::ranges::any_of(
      rewrites, [&](const conv::Rewrite* rewrite) { return rewrite->algorithm.name == algorithm; });
}

bool accepts(std::string_view algorithm, const Case& test, const DeviceInfo& device) {
  try {
    return !conv::rank(test.planned.value_or(test.call.problem), device,
                       tools::forcing(test.options, std::string(algorithm)))
                .empty();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kUnsupported) throw;
    return false;
  }
}

void run_suite(std::vector<Case> cases, Coverage coverage) {
  if (const std::string_view pass = text_setting("KILN_TEST_PASS"); !pass.empty()) {
    std::erase_if(cases, [&](const Case& c) { return to_string(c.call.problem.pass) != pass; });
  }
  const auto deadline = Clock::now() + std::chrono::seconds(setting("KILN_TEST_SECONDS", 86400));

  const bool huge = coverage == Coverage::kHuge;
  const bool in_process = setting("KILN_TEST_IN_PROCESS", 0) != 0;
  std::optional<tools::CacheWarmer> warmer;
  if (!in_process) {
    warmer.emplace(cases.size(), [&](auto& manager, const auto& device, std::size_t item) {
      return kernels_of(cases[item], manager, device, coverage);
    });
  }
  Tally tally;
  const auto work = [&](tools::Worker& worker, const std::vector<std::size_t>& items) {
    if (device_count() == 0) return worker.report(0, std::string(1, kNoGpu));
    Runner runner(worker, tally, coverage);
    const std::int64_t count = std::ssize(items);
    conv::parallel_for(count, huge ? count : 1, [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t i = begin; i < end && Clock::now() < deadline; ++i) {
        if (warmer) warmer->wait_for(items[i]);
        try {
          runner.run(items[i], cases[items[i]]);
        } catch (const std::exception& error) {
          worker.report(items[i], fmt::format("{}(none)\n{}", kFailed, error.what()));
        }
        worker.finish(items[i]);
      }
    });
  };

  std::set<std::size_t> seen;
  const auto record = [&](std::size_t item, std::string_view candidate,
                          std::string_view failure) -> Count& {
    seen.insert(item);
    Count& count = tally[{std::string(candidate.substr(0, candidate.find(':'))),
                          cases[item].call.problem.pass}];
    ++(failure.empty() ? count.passed : count.failed);
    // A broken algorithm fails hundreds of cases, and the first few tell the story.
    if (!failure.empty() && count.failed <= setting("KILN_TEST_SHOW", 12)) {
      fmt::print("FAIL {} | {} | {}\n", candidate, describe(cases[item]), failure);
      std::fflush(stdout);
    }
    return count;
  };
  bool no_gpu = false;
  tools::supervise({
      .items = cases.size(),
      .work = work,
      .on_report =
          [&](std::size_t item, std::string_view text) {
            no_gpu = text[0] == kNoGpu;
            const std::size_t split = text.find('\n');
            if (!no_gpu) record(item, text.substr(1, split - 1), text.substr(split + 1));
          },
      .on_lost =
          [&](std::size_t item, std::string_view candidate, std::string_view cause) {
            ++record(item, candidate, fmt::format("LOST: {}", cause)).lost;
          },
      .timeout = std::chrono::seconds(setting("KILN_TEST_TIMEOUT", huge ? 90 : 15)),
      .in_process = in_process,
  });
  if (no_gpu) GTEST_SKIP() << "no GPU";
  if (seen.empty()) GTEST_SKIP() << "the KILN_TEST_ variables leave no case";
  print_tally(tally, seen.size(), cases.size());
  int failed = 0;
  for (const auto& [key, count] : tally) failed += count.failed;
  EXPECT_EQ(failed, 0);
}

}  // namespace kiln::testing
