#include "conv/cost/fit.h"

#include <array>
#include <cstddef>

namespace kiln::conv {
namespace {

using enum KernelKind;
using enum Overlap;

// From timings of an H100 SXM. Every GPU uses them, with its own rates.
// clang-format off
constexpr auto kFits = std::to_array<Fit>({
  //                                  start SM     DRAM
  {kTmaGemm,                  kTight,  1.32, 0.742, 0.820},
  {kNchwFprop,                kTight,  2.58, 0.663, 0.899},
  {kNchwWgradGather,          kTight,  4.92, 0.859, 0.794},
  {kNchwWgradTranspose,       kTight,  3.00, 0.849, 0.474},
  {kNchwWgradSm80,            kTight,  2.50, 0.606, 0.820},
  {kNchwWgradSm80Tf32,        kTight,  2.50, 0.564, 0.820},
  {kNchwWgradSm80FewChannels, kTight,  2.50, 0.658, 0.755},
  {kGenericGemm,              kLoose,  2.00, 0.736, 0.865},
  {kGenericGemmShortRuns,     kLoose,  2.80, 0.493, 0.669},
  {kSplitMma,                 kLoose,  3.50, 0.770, 0.865},
  {kGrouped,                  kTight,  1.40, 0.783, 0.824},
  {kGroupedByElement,         kTight,  1.40, 0.343, 0.824},
  {kDepthwise,                kTight,  1.00, 0.888, 0.874},
  {kWindow,                   kLoose,  2.00, 0.810, 0.776},
  {kFft,                      kLoose,  5.00, 0.884, 0.776},
  {kDirect,                   kNone,   2.00, 0.884, 0.597},
  {kBiasSum,                  kNone,   3.70, 0.884, 0.852},
  {kSplitKReduce,             kNone,   1.90, 0.884, 1.002},
  {kRepackFilter,             kNone,   2.00, 0.884, 0.298},
  {kRepackNchwFilter,         kNone,   2.00, 0.884, 0.447},
  {kFinishSwapped,            kNone,   1.00, 0.884, 0.820},
  {kPack,                     kNone,   1.60, 0.884, 0.780},
  {kUnpack,                   kNone,   1.60, 0.884, 0.780},
  {kElementwise,              kTight,  1.50, 0.884, 0.850},
  {kMergeStatistics,          kNone,   2.50, 0.884, 0.850},
});
// clang-format on

constexpr bool is_in_order() {
  for (std::size_t i = 0; i < kFits.size(); ++i) {
    if (kFits[i].kind != static_cast<KernelKind>(i)) return false;
  }
  return true;
}
static_assert(is_in_order());

}  // namespace

std::span<const Fit> fits() { return kFits; }

}  // namespace kiln::conv
