#include "cli/bench_worker.h"

#include <future>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "cli/progress.h"
#include "kiln/error.h"
#include "verify/cache_warmer.h"
#include "verify/compile.h"
#include "verify/device_data.h"

namespace kiln::cli {
namespace {

using Json = nlohmann::ordered_json;

// A row this large is checked on samples.
constexpr double kRowReferenceBudget = 2e7;
// A pair is also timed unfused, and with this many of the algorithms that fuse it.
constexpr std::size_t kFusedRivals = 2;

struct Job {
  std::size_t item = 0;
  std::string part;  // of a pair; empty for a whole workload
  conv::Problem problem;
  conv::PlanOptions options;
};

struct Prepared {
  tools::HostData data;
  std::optional<tools::Expectation> expectation;  // the reference can't evaluate expressions
};

std::unique_ptr<Prepared> prepare(const conv::Problem& problem) {
  auto prepared = std::make_unique<Prepared>();
  prepared->data = tools::HostData::generate({problem}, tools::Fill::kGaussian, 1);
  if (tools::has_reference(problem)) {
    prepared->expectation.emplace(prepared->data, kRowReferenceBudget);
  }
  return prepared;
}

void add_jobs(std::vector<Job>& jobs, std::size_t item, const conv::Problem& problem,
              const conv::PlanOptions& options, const DeviceInfo& device) {
  if (problem.second && options.algorithm.empty()) {
    const conv::SecondConvolution& second = *problem.second;
    conv::Problem half = problem;
    half.second.reset();
    half.channel_norm.reset();
    half.statistics.reset();
    jobs.push_back({item, "first", half, options});
    half = {half.pass, half.y, second.w, second.y, second.window, second.epilogue, half.math};
    half.channel_norm = problem.channel_norm;
    half.statistics = problem.statistics;
    jobs.push_back({item, "second", half, options});
    std::set<std::string> seen;
    std::size_t fused = 0;
    for (const conv::Candidate& candidate : conv::rank(problem, device, options)) {
      const std::string& name = candidate.algorithm;
      if (seen.insert(name).second && (name == "unfused" || fused++ < kFusedRivals)) {
        jobs.push_back({item, name, problem, tools::forcing(options, name)});
      }
    }
  }
  jobs.push_back({item, "", problem, options});
}

// The untuned choices, and all that tuning would time.
std::vector<conv::KernelRef> kernels_of(std::span<const Job> jobs, const BenchOptions& options,
                                        KernelManager& manager, const DeviceInfo& device) {
  std::vector<conv::KernelRef> kernels;
  for (const Job& job : jobs) {
    const auto add = [&](const std::string& name) {
      conv::PlanOptions forced = tools::forcing(job.options, name);
      forced.device = device;
      std::ranges::move(conv::Plan(manager, job.problem, forced).kernels(),
                        std::back_inserter(kernels));
    };
    add(job.options.algorithm);
    if (!options.find) continue;
    for (const auto& candidate : conv::shortlist(job.problem, device, job.options, *options.find)) {
      add(candidate.name);
    }
  }
  return kernels;
}

Json to_json(const conv::FindResult& result) {
  constexpr std::array kStatus = {"ok", "wrong", "failed"};
  Json json = {{"name", result.candidate.name},
               {"estimated_us", result.candidate.estimated_us},
               {"status", kStatus.at(static_cast<std::size_t>(result.status))},
               {"us", result.microseconds}};
  if (!result.message.empty()) json["message"] = result.message;
  return json;
}

class Bench {
 public:
  explicit Bench(const BenchOptions& options) : options_(options) {}

  [[nodiscard]] const DeviceInfo& device() const { return manager_.device(); }
  [[nodiscard]] bool alive() const { return tools::is_alive(stream_); }

  void compile(const std::vector<Job>& jobs) {
    tools::CompileBatch batch(manager_);
    for (const Job& job : jobs) {
      try {
        batch.add(kernels_of({&job, 1}, options_, manager_, device()), device().arch);
      } catch (const Error&) {
        continue;  // the row meets the same error when its turn comes, and reports it
      }
    }
    const Progress progress("compiling");
    batch.wait(std::cref(progress));
  }

  // Fills `row` as it goes, so that a failure keeps what came before. `quiet` waits for the work
  // on the CPU that could disturb a timing.
  void measure(const Job& job, std::future<std::unique_ptr<Prepared>> inputs,
               const std::function<void()>& quiet, Json& row) {
    const std::vector<conv::Candidate> ranked = conv::rank(job.problem, device(), job.options);
    const bool tunes = options_.find && !ranked.empty();
    const conv::Plan plan(manager_, job.problem, tunes ? tune(job, row) : job.options);
    // By name, since a plain plan would take a winner that is on record.
    const conv::Plan untuned =
        tunes ? conv::Plan(manager_, job.problem, tools::forcing(job.options, ranked[0].name))
              : plan;
    row["kernel"] = plan.name();
    row["workspace"] = plan.workspace_size();

    const std::unique_ptr<Prepared> prepared = inputs.get();
    const std::int64_t bytes = tools::tensor_bytes(job.problem);
    const tools::DeviceData data(
        prepared->data,
        {.workspace = std::max(plan.workspace_size(), untuned.workspace_size()),
         .sets = tools::sets_for_timing(bytes)},
        memory_, stream_);
    row["status"] = "unchecked";
    if (prepared->expectation) {
      const tools::Verdict verdict = data.verify(plan, *prepared->expectation);
      row["status"] = verdict.ok() ? "ok" : "wrong";
      row["error"] = verdict.relative_error;
      if (!verdict.ok()) row["message"] = verdict.describe();
    }

    quiet();
    const double us = data.time(plan, options_.timing);
    row["us"] = us;
    row["tflops"] = us > 0 ? 2e-6 * tools::multiply_adds(job.problem) / us : 0;
    row["gbps"] = us > 0 ? 1e-3 * static_cast<double>(bytes) / us : 0;
    for (const conv::Candidate& candidate : ranked) {
      if (candidate.name == plan.name()) row["estimated_us"] = candidate.estimated_us;
    }
    if (!tunes) return;
    row["untuned_kernel"] = untuned.name();
    row["untuned_us"] = untuned.name() == plan.name() ? us : data.time(untuned, options_.timing);
  }

 private:
  conv::PlanOptions tune(const Job& job, Json& row) {
    const std::vector<conv::FindResult> results =
        conv::find(manager_, job.problem, job.options, *options_.find);
    for (const conv::FindResult& result : results) row["candidates"].push_back(to_json(result));
    if (results.empty()) return job.options;
    if (results[0].status != conv::FindResult::Status::kOk) {
      throw Error(ErrorCode::kKernelFailed, "no candidate works: " + results[0].message);
    }
    return tools::forcing(job.options, results[0].candidate.name);
  }

  const BenchOptions& options_;
  KernelManager manager_;
  OwnedStream stream_;
  DeviceBuffer memory_;
};

}  // namespace

void warm_cache(const std::vector<tools::Workload>& workloads, const BenchOptions& options) {
  const tools::CacheWarmer warmer(
      workloads.size(), [&](auto& manager, const auto& device, auto item) {
        std::vector<Job> jobs;
        add_jobs(jobs, item, workloads[item].problem, options.plan, device);
        return kernels_of(jobs, options, manager, device);
      });
  const Progress progress("compiling rows");
  warmer.wait(std::cref(progress));
}

void run_benchmarks(const std::vector<tools::Workload>& workloads,
                    const std::vector<std::size_t>& items, const BenchOptions& options,
                    tools::Worker& worker) {
  Bench bench(options);
  std::vector<Job> jobs;
  for (const std::size_t item : items) {
    add_jobs(jobs, item, workloads[item].problem, options.plan, bench.device());
  }
  bench.compile(jobs);

  // A row's data and reference are made while the GPU works on the row before.
  auto next = std::async(std::launch::async, prepare, jobs.at(0).problem);
  for (std::size_t i = 0; i < jobs.size(); ++i) {
    const Job& job = jobs[i];
    auto inputs = std::exchange(next, {});
    inputs.wait();
    if (i + 1 < jobs.size()) next = std::async(std::launch::async, prepare, jobs[i + 1].problem);
    Json row = {
        {"part", job.part}, {"device", bench.device().name}, {"problem", describe(job.problem)}};
    worker.begin_step(job.item, job.part);
    try {
      bench.measure(
          job, std::move(inputs),
          [&] {
            if (next.valid()) next.wait();
          },
          row);
    } catch (const std::exception& error) {
      if (!bench.alive()) worker.abandon(row.value("kernel", "tuning") + ": " + error.what());
      row["status"] = "failed";
      row["message"] = error.what();
    }
    worker.end_step();
    worker.report(job.item, row.dump(-1, ' ', false, Json::error_handler_t::replace));
    if (job.part.empty()) worker.finish(job.item);
  }
}

}  // namespace kiln::cli
