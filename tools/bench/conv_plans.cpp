// The survey's view of a workload table's untuned plans. Neither command launches a kernel.
//
//   estimate TABLE GPU [N]   prints each one's estimated microseconds and name, and needs no GPU
//   compile TABLE [N]        compiles their kernels for this machine's GPU into the disk cache
//
// With N, both also take the candidates that `kiln bench --tune --candidates N` would time.
#include <fmt/format.h>

#include <vector>

#include "formats/notation.h"
#include "formats/table.h"
#include "kiln/conv/algorithms.h"
#include "kiln/error.h"
#include "reference/parallel.h"
#include "verify/cache_warmer.h"
#include "verify/compile.h"

namespace kiln::tools {
namespace {

void estimate(const std::vector<Workload>& workloads, const DeviceInfo& device,
              std::size_t candidates) {
  std::vector<std::string> lines(workloads.size());
  conv::parallel_for(std::ssize(workloads), 1, [&](std::int64_t row, std::int64_t) {
    for (const conv::Candidate& choice :
         conv::shortlist(workloads[row].problem, device, {}, {.max_candidates = candidates})) {
      lines[row] += fmt::format("{}{:.2f} {}", lines[row].empty() ? "" : " ", choice.estimated_us,
                                choice.name);
    }
  });
  for (const std::string& line : lines) fmt::print("{}\n", line);
}

void compile(const std::vector<Workload>& workloads, std::optional<std::size_t> candidates) {
  const CacheWarmer warmer(workloads.size(), [&](auto& manager, const auto& device, auto row) {
    const conv::Problem& problem = workloads[row].problem;
    std::vector<conv::KernelRef> kernels =
        conv::Plan(manager, problem, {.device = device}).kernels();
    if (!candidates) return kernels;
    for (const conv::Candidate& candidate :
         conv::shortlist(problem, device, {}, {.max_candidates = *candidates})) {
      const conv::Plan plan(manager, problem, forcing({.device = device}, candidate.name));
      std::ranges::move(plan.kernels(), std::back_inserter(kernels));
    }
    return kernels;
  });
  warmer.wait_for(workloads.size() - 1);
}

}  // namespace
}  // namespace kiln::tools

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  if ((words.size() == 3 || words.size() == 4) && words[0] == "estimate") {
    kiln::tools::estimate(kiln::tools::read_table(words[1]), kiln::DeviceInfo::named(words[2]),
                          words.size() == 4 ? kiln::tools::parse_size(words[3]) : 1);
  } else if ((words.size() == 2 || words.size() == 3) && words[0] == "compile") {
    std::optional<std::size_t> candidates;
    if (words.size() == 3) candidates = kiln::tools::parse_size(words[2]);
    kiln::tools::compile(kiln::tools::read_table(words[1]), candidates);
  } else {
    fmt::print(stderr, "usage: bench_conv_plans estimate TABLE GPU [N] | compile TABLE [N]\n");
    return 2;
  }
  return 0;
} catch (const kiln::Error& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
