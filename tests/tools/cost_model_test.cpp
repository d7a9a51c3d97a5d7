#include <gtest/gtest.h>

#include "cost_model/fitting.h"
#include "kiln/error.h"

namespace kiln::tools {
namespace {

const DeviceInfo& h100() {
  static const DeviceInfo device = DeviceInfo::named("h100");
  return device;
}

Timings recorded_timings(std::initializer_list<std::string> names) {
  std::vector<std::filesystem::path> tables, results;
  for (const std::string& name : names) {
    tables.emplace_back("tools/bench/workloads/" + name + ".csv");
    results.emplace_back("tools/cost_model/h100/" + name + ".json");
  }
  return read_timings(tables, results, h100());
}

// If this fails after a change to an algorithm's candidates or count of work, time the tables again
// and refit, as docs/architecture.md describes.
TEST(CostModel, AgreesWithTheRecordedTimings) {
  const Timings timings = recorded_timings({"conv", "others", "nchw", "rare", "sampled"});
  EXPECT_LT(timings.stale, timings.rows.size() / 2);
  const Score got = score(timings.rows, conv::rates_of(h100()), conv::fits());
  EXPECT_LT(got.error, 1.13);
  EXPECT_LT(got.regret, 1.05);
}

TEST(CostModel, ARefitFindsTheEfficiencyThatMadeTheTimings) {
  const conv::Rates rates = conv::rates_of(h100());
  constexpr auto kChanged = static_cast<std::size_t>(conv::KernelKind::kNchwFprop);
  constexpr auto kUntimed = static_cast<std::size_t>(conv::KernelKind::kFft);
  std::vector<conv::Fit> truth(conv::fits().begin(), conv::fits().end());
  truth[kChanged].sm_efficiency *= 0.7;
  Timings timings = recorded_timings({"nchw"});
  for (TimedRow& row : timings.rows) {
    for (Timing& timing : row.timings) timing.us = estimate_us(timing, rates, truth);
  }

  const std::vector<conv::Fit> fitted = refit(timings.rows, rates, conv::fits());
  EXPECT_NEAR(fitted[kChanged].sm_efficiency / truth[kChanged].sm_efficiency, 1, 0.05);
  EXPECT_EQ(fitted[kUntimed].sm_efficiency, truth[kUntimed].sm_efficiency);
  EXPECT_LT(score(timings.rows, rates, fitted).error, 1.02);
}

TEST(CostModel, TimeFollowsTheDevicesRates) {
  DeviceInfo slow = h100();
  slow.clock_mhz /= 2;
  const auto growth = [&](const conv::LaunchWork& work) {
    return conv::Cost(slow, work).us() / conv::Cost(h100(), work).us();
  };
  constexpr conv::LaunchWork kOnTheSms{conv::KernelKind::kTmaGemm, 1e9, 1e3};
  constexpr conv::LaunchWork kInMemory{conv::KernelKind::kTmaGemm, 1e3, 1e12};
  EXPECT_NEAR(growth(kOnTheSms), 2, 1e-3);
  EXPECT_NEAR(growth(kInMemory), 1, 1e-3);
  slow.memory_gb_per_s /= 4;
  EXPECT_NEAR(growth(kInMemory), 4, 1e-3);

  // As a program describes a device that doesn't know of the rates.
  slow.clock_mhz = slow.memory_gb_per_s = 0;
  EXPECT_EQ(growth(kOnTheSms), 1);
}

TEST(CostModel, TimingsOfAnotherCardAreRefused) {
  const std::filesystem::path table = "tools/bench/workloads/nchw.csv";
  const std::filesystem::path results = "tools/cost_model/h100/nchw.json";
  EXPECT_THROW(read_timings({&table, 1}, {&results, 1}, DeviceInfo::named("a100")), Error);
  EXPECT_THROW(read_timings({&table, 1}, {&table, 1}, h100()), Error);
}

}  // namespace
}  // namespace kiln::tools
