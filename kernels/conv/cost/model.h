#pragma once

#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <vector>

#include "conv/cost/fit.h"
#include "conv/cost/rates.h"

// An algorithm counts its work, and time_us() turns that into time.
namespace kiln::conv {

// The time of several things that overlap, but not perfectly: a norm of order 2^kSquarings.
template <int kSquarings>
double overlapped(std::initializer_list<double> times) {
  double sum = 0;
  for (double time : times) {
    for (int i = 0; i < kSquarings; ++i) time *= time;
    sum += time;
  }
  for (int i = 0; i < kSquarings; ++i) sum = std::sqrt(sum);
  return sum;
}

// What an H100's L2 can keep for all SMs, since each of its halves has its own copy.
inline constexpr std::int64_t kKeptInL2Bytes = 25'000'000;

struct LaunchWork {
  KernelKind kind;
  double sm_clocks = 0;  // of the busiest SM
  double dram_bytes = 0;
  double serial_clocks = 0;  // that overlap with neither
};

double time_us(const LaunchWork& work, const Rates& rates, const Fit& fit);

// Some launches' work, and their estimated time one after another.
class Cost {
 public:
  Cost() = default;
  Cost(const DeviceInfo& device, const LaunchWork& work);

  [[nodiscard]] double us() const { return us_; }
  [[nodiscard]] std::span<const LaunchWork> launches() const { return launches_; }

  Cost& operator+=(const Cost& other);
  friend Cost operator+(Cost a, const Cost& b) { return std::move(a += b); }

 private:
  double us_ = 0;
  std::vector<LaunchWork> launches_;
};

}  // namespace kiln::conv
