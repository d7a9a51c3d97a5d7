#pragma once

#include "conv/gemm_tma/tiling.h"

namespace kiln::conv::hopper {

// The workspace and the launch that a request's statistics add to a GEMM, if it has any. This is
// the host's half of device::hopper::Slot.
class MomentSlots {
 public:
  MomentSlots(const Request& request, const Tiling& tiling, const TileCounts& tiles);

  // The request with what is left of its workspace.
  [[nodiscard]] Request rest() const { return request_.after_scratch(bytes_); }
  // Adds the merge to the GEMM's variant, and keeps that in `all` if its workspace is allowed.
  void offer(Variant gemm, std::vector<Variant>& all) const;
  // The same for steps that end in the GEMM, and were made for rest().
  [[nodiscard]] std::optional<Steps> finish(Steps steps) const;

 private:
  const Request& request_;
  i64 slots_ = 0;
  std::size_t bytes_ = 0;
};

}  // namespace kiln::conv::hopper
