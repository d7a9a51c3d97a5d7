// The survey's view of a workload table's untuned plans. Neither command launches a kernel.
//
//   estimate TABLE GPU   prints each one's estimated microseconds and name, and needs no GPU
//   compile TABLE        compiles their kernels for this machine's GPU into the disk cache
#include <fmt/format.h>

#include <vector>

#include "formats/table.h"
#include "kiln/conv/algorithms.h"
#include "kiln/error.h"
#include "reference/parallel.h"
#include "verify/cache_warmer.h"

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

void compile(const std::vector<Workload>& workloads) {
  const CacheWarmer warmer(workloads.size(), [&](auto& manager, const auto& device, auto row) {
    return conv::Plan(manager, workloads[row].problem, {.device = device}).kernels();
  });
  warmer.wait_for(workloads.size() - 1);
}

}  // namespace
}  // namespace kiln::tools

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.size() == 3 && words[0] == "estimate") {
    kiln::tools::estimate(kiln::tools::read_table(words[1]), kiln::DeviceInfo::named(words[2]));
  } else if (words.size() == 2 && words[0] == "compile") {
    kiln::tools::compile(kiln::tools::read_table(words[1]));
  } else {
    fmt::print(stderr, "usage: bench_conv_plans estimate TABLE GPU | compile TABLE\n");
    return 2;
  }
  return 0;
} catch (const kiln::Error& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
