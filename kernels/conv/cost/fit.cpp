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
  {kTmaGemm,                  kTight,  1.35, 0.738, 0.840},
  {kNchwFprop,                kTight,  1.18, 0.665, 0.857},
  {kNchwWgradGather,          kTight,  2.01, 0.755, 0.754},
  {kNchwWgradTranspose,       kTight,  3.00, 0.777, 0.436},
  {kNchwWgradSm80,            kTight,  2.24, 0.612, 0.945},
  {kNchwWgradSm80Tf32,        kTight,  2.03, 0.564, 0.820},
  {kNchwWgradSm80FewChannels, kTight,  2.50, 0.670, 0.755},
  {kGenericGemm,              kLoose,  0.79, 0.725, 0.915},
  {kGenericGemmShortRuns,     kLoose,  2.80, 0.543, 0.671},
  {kSplitMma,                 kLoose,  1.15, 0.718, 1.336},
  {kFma,                      kLoose,  1.23, 0.723, 0.865},
  {kGrouped,                  kTight,  1.00, 0.736, 0.847},
  {kGroupedByElement,         kTight,  0.85, 0.366, 0.824},
  {kDepthwise,                kTight,  0.90, 0.954, 0.855},
  {kWindow,                   kLoose,  2.00, 0.810, 0.776},
  {kFft,                      kLoose,  4.85, 0.976, 0.595},
  {kDirect,                   kNone,   1.90, 0.884, 0.597},
  {kBiasSum,                  kNone,   3.70, 0.884, 0.852},
  {kSplitKReduce,             kNone,   1.75, 0.884, 0.928},
  {kRepackFilter,             kNone,   2.00, 0.884, 0.298},
  {kRepackNchwFilter,         kNone,   2.16, 0.884, 0.445},
  {kFinishSwapped,            kNone,   1.00, 0.884, 0.820},
  {kPack,                     kNone,   1.19, 0.884, 0.887},
  {kUnpack,                   kTight,  0.98, 0.518, 0.832},
  {kElementwise,              kTight,  1.24, 0.884, 0.850},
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
