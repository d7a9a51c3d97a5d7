// Prints, for each pass of a workload table, the estimated microseconds and the name of the untuned
// choice. It needs no GPU.
#include <fmt/format.h>

#include <vector>

#include "formats/table.h"
#include "kiln/conv/algorithms.h"
#include "kiln/error.h"
#include "reference/parallel.h"

int main(int argc, char** argv) try {
  using namespace kiln;
  if (argc != 3) {
    fmt::print(stderr, "usage: bench_conv_estimates TABLE GPU\n");
    return 2;
  }
  const std::vector<tools::Workload> workloads = tools::read_table(argv[1]);
  const DeviceInfo device = DeviceInfo::named(argv[2]);
  std::vector<conv::Candidate> choices(workloads.size());
  conv::parallel_for(std::ssize(workloads), 1, [&](std::int64_t row, std::int64_t) {
    choices[row] = conv::shortlist(workloads[row].problem, device, {}, {.max_candidates = 1}).at(0);
  });
  for (const conv::Candidate& choice : choices) {
    fmt::print("{:.2f} {}\n", choice.estimated_us, choice.name);
  }
  return 0;
} catch (const kiln::Error& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
