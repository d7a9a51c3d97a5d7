#pragma once

#include <span>

namespace kiln::conv {

enum class KernelKind {
  kTmaGemm,
  kNchwFprop,
  kNchwWgradGather,
  kNchwWgradTranspose,
  kNchwWgradSm80,
  kNchwWgradSm80Tf32,
  kNchwWgradSm80FewChannels,
  kGenericGemm,
  kGenericGemmShortRuns,
  kSplitMma,
  kFma,
  kGrouped,
  kGroupedByElement,
  kDepthwise,
  kWindow,
  kFft,
  kDirect,
  kBiasSum,
  kSplitKReduce,
  kRepackFilter,
  kRepackNchwFilter,
  kFinishSwapped,
  kPack,
  kUnpack,
  kElementwise,
  kMergeStatistics,
};

// How the time on the SMs and that of device memory combine: as a norm of order 1, 2 or 4.
enum class Overlap { kNone, kLoose, kTight };

// How near one kind of kernel comes to a GPU's rates. The efficiencies take up whatever its count
// of work leaves out.
struct Fit {
  KernelKind kind;
  Overlap overlap;
  double start_us;
  double sm_efficiency;
  double dram_efficiency;  // over 1 where the L2 serves the data
};

// One for each KernelKind, in that order.
std::span<const Fit> fits();

}  // namespace kiln::conv
