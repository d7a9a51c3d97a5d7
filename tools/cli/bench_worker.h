#pragma once

#include <vector>

#include "formats/table.h"
#include "kiln/conv/algorithms.h"
#include "kiln/memory.h"
#include "verify/supervisor.h"

namespace kiln::cli {

struct BenchOptions {
  conv::PlanOptions plan;
  std::optional<conv::FindOptions> find;  // set to tune
  TimingOptions timing;
};

// Compiles all that run_benchmarks() will need, with several processes.
void warm_cache(const std::vector<tools::Workload>& workloads, const BenchOptions& options);

// Measures workloads `items`, and reports each result as one JSON object. A pair has several
// results: the whole, each half alone, and the main ways of running it.
void run_benchmarks(const std::vector<tools::Workload>& workloads,
                    const std::vector<std::size_t>& items, const BenchOptions& options,
                    tools::Worker& worker);

}  // namespace kiln::cli
