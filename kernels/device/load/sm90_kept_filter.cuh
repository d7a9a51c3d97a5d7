#pragma once

#include "device/core/numeric.cuh"

namespace kiln::device::hopper {

// A ring whose stages hold both operands. If each tile's kSteps divide a lap, a stage gets the same
// piece of the filter on every lap, so a CTA that stays with the same channels loads it only once.
// A small filter's few lines of the L2 are otherwise what every SM waits for.
// kIsRegular says that every tile has all those steps.
template <int kStages, i64 kSteps, bool kIsRegular>
class KeptFilter {
 public:
  // Call it once for each step. `part` tells the tiles' filters apart.
  KILN_INLINE bool needs_load(int part) {
    if constexpr (!kIsRegular || kStages % kSteps != 0) {
      return true;
    } else {
      if (part != part_) loaded_ = 0;
      part_ = part;
      if (loaded_ == kStages) return false;
      ++loaded_;
      return true;
    }
  }

 private:
  int part_ = 0;
  int loaded_ = 0;
};

}  // namespace kiln::device::hopper
