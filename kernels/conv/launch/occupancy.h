#pragma once

#include <algorithm>

#include "kiln/device.h"

// What each CTA can have of an SM.
namespace kiln::conv {

inline constexpr int kReservedShared = 1024;  // the driver's, for each CTA
inline constexpr int kSchedulers = 4;
inline constexpr int kMostRegisters = 255;  // of a thread

// The shared memory that each of an SM's `resident` CTAs can have.
inline long long shared_budget(const DeviceInfo& device, int resident) {
  return static_cast<long long>(
      std::min(device.shared_per_block, device.shared_per_sm / resident - kReservedShared));
}

// How many CTAs fit an SM. `registers` are each thread's, and those past the most would spill.
inline int count_resident(const DeviceInfo& device, int threads, int registers, long long shared) {
  if (shared > shared_budget(device, 1)) return 0;
  // Each scheduler has a quarter of the registers, and gives them out eight at a time.
  const int each = (std::min(registers, kMostRegisters) + 7) / 8 * 8;
  const int warps = device.registers_per_sm / kSchedulers / 32 / each * kSchedulers;
  return std::min({warps * 32 / threads, device.max_threads_per_sm / threads,
                   static_cast<int>(device.shared_per_sm / (shared + kReservedShared))});
}

// A dependent launch fills whichever SMs the kernel before it leaves first, and those would then
// finish late. CTAs that ask for this much shared memory keep an SM from taking over `share`.
inline long long shared_to_limit(const DeviceInfo& device, long long share) {
  const long long too_much = static_cast<long long>(device.shared_per_sm) / (share + 1) + 1;
  return (too_much + 127) / 128 * 128 - kReservedShared;
}

// The same, for an even share of `ctas`.
inline long long shared_to_spread(const DeviceInfo& device, long long ctas) {
  return shared_to_limit(device, (ctas + device.sm_count - 1) / device.sm_count);
}

}  // namespace kiln::conv
