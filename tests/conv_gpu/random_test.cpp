#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "conv/plan/registry.h"
#include "conv_gpu/random_case.h"
#include "formats/table.h"

namespace kiln::testing {
namespace {

using conv::Pass;
using conv::Problem;

std::vector<Case> table_cases(std::string_view suite) {
  std::vector<Case> cases;
  for (const tools::Workload& row : tools::read_table("tools/bench/workloads/awkward.csv")) {
    if (row.suite != suite) continue;
    cases.push_back(
        {.name = row.name + "-" + row.pass, .call = {row.problem}, .seed = cases.size()});
  }
  return cases;
}

// `each` random cases for each algorithm in each pass that it serves, of at most `most_work`
// multiply-adds. Pairs count as a pass of their own.
std::vector<Case> cases_for_each_algorithm(const DeviceInfo& device, std::uint64_t first_seed,
                                           std::int64_t each, double most_work) {
  constexpr std::uint64_t kSeedsForEach = 4000;
  std::map<std::tuple<std::string_view, Pass, bool>, int> counts;
  std::vector<Case> cases;
  for (std::uint64_t seed = first_seed; seed < first_seed + kSeedsForEach * (each + 1); ++seed) {
    Case test = random_case(seed);
    const Problem& problem = test.call.problem;
    if (tools::multiply_adds(problem) > most_work || problem.y.shape.product() == 0) continue;
    for (const conv::Algorithm* algorithm : conv::kAlgorithms) {
      int& count = counts[{algorithm->name, problem.pass, problem.second.has_value()}];
      if (count == each || serves_only_parts(algorithm->name) ||
          !accepts(algorithm->name, test, device))
        continue;
      ++count;
      test.algorithm = algorithm->name;
      cases.push_back(test);
    }
  }
  for (const auto& [key, count] : counts) {
    EXPECT_TRUE(count == 0 || count == each) << "only " << count << " random problems reach "
                                             << get<0>(key) << " in " << to_string(get<1>(key));
  }
  for (const conv::Algorithm* algorithm : conv::kAlgorithms) {
    EXPECT_TRUE(device.arch.major != 9 || serves_only_parts(algorithm->name) ||
                std::ranges::count(cases, algorithm->name, &Case::algorithm) > 0)
        << "no random problem reaches " << algorithm->name;
  }
  return cases;
}

TEST(ConvSuite, RandomProblems) {
  std::vector<Case> cases;
  const std::int64_t first = setting("KILN_TEST_FIRST", 0);
  const std::int64_t count = setting("KILN_TEST_PROBLEMS", 2000);
  for (std::int64_t seed = first; seed < first + count; ++seed) cases.push_back(random_case(seed));
  run_suite(cases, Coverage::kOneAlgorithm);
}

// Few and small enough for compute-sanitizer.
TEST(ConvSuite, SmallProblems) {
  std::vector<Case> cases;
  for (std::uint64_t seed = 1'000'000; cases.size() < 48; ++seed) {
    const Case test = random_case(seed);
    if (tools::multiply_adds(test.call.problem) < 2e7) cases.push_back(test);
  }
  run_suite(cases);
}

// A floor under the random problems, which reach some algorithms seldom or never.
TEST(ConvSuite, RandomProblemsForEachAlgorithm) {
  const std::optional<DeviceInfo> device = suite_device();
  if (!device) GTEST_SKIP() << "no GPU";
  run_suite(cases_for_each_algorithm(*device, 3'000'000, setting("KILN_TEST_EACH", 12), HUGE_VAL));
}

// Few and small enough for the emulator.
TEST(ConvSuite, EachAlgorithmInEachPass) {
  const std::optional<DeviceInfo> device = suite_device();
  if (!device) GTEST_SKIP() << "no GPU";
  run_suite(cases_for_each_algorithm(*device, 2'000'000, setting("KILN_TEST_EACH", 3), 2e7));
}

TEST(ConvSuite, AwkwardProblems) { run_suite(table_cases("awkward")); }

TEST(ConvSuite, HugeProblems) { run_suite(table_cases("huge"), Coverage::kHuge); }

}  // namespace
}  // namespace kiln::testing
