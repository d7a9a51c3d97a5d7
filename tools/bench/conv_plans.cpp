// The survey's view of a workload table's untuned plans. Neither command launches a kernel.
//
//   estimate TABLE GPU   prints each one's estimated microseconds and name, and needs no GPU
//   compile TABLE [N]    compiles their kernels for this machine's GPU into the disk cache, and
//                        those that `kiln bench --tune --candidates N` would time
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

void estimate(const std::vector<Workload>& workloads, const DeviceInfo& device) {
  std::vector<conv::Candidate> choices(workloads.size());
  conv::parallel_for(std::ssize(workloads), 1, [&](std::int64_t row, std::int64_t) {
    choices[row] = conv::rank(workloads[row].problem, device).at(0);
  });
  for (const conv::Candidate& choice : choices) {
    fmt::print("{:.2f} {}\n", choice.estimated_us, choice.name);
  }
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
  if (words.size() == 3 && words[0] == "estimate") {
    kiln::tools::estimate(kiln::tools::read_table(words[1]), kiln::DeviceInfo::named(words[2]));
  } else if ((words.size() == 2 || words.size() == 3) && words[0] == "compile") {
    std::optional<std::size_t> candidates;
    if (words.size() == 3) candidates = kiln::tools::parse_size(words[2]);
    kiln::tools::compile(kiln::tools::read_table(words[1]), candidates);
  } else {
    fmt::print(stderr, "usage: bench_conv_plans estimate TABLE GPU | compile TABLE [N]\n");
    return 2;
  }
  return 0;
} catch (const kiln::Error& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
