#include "conv/gemm_tma/moment_slots.h"

#include <numeric>

#include "conv/launch/statistics.h"

namespace kiln::conv::hopper {
namespace {

// Tiles of a row that are this many columns apart go to the same consumer of the same CTA.
i64 period_of(const Tiling& tiling, const TileCounts& tiles, const DeviceInfo& device) {
  if (tiling.split > 1) return tiles.columns;
  const int stride = capacity(tiling, device) / tiling.cluster() * (tiling.pingpong ? 2 : 1);
  const int period = stride / std::gcd(stride, tiles.paired(tiling.multicast).rows);
  return i64{period} * (tiling.multicast == Multicast::kRows ? 2 : 1);
}

}  // namespace

MomentSlots::MomentSlots(const Request& request, const Tiling& tiling, const TileCounts& tiles)
    : request_(request) {
  if (!request.sums_pixels()) return;
  const i64 sets = request.sums_each_image() ? request.shape.extents.batch : 1;
  slots_ = std::min(tiles.columns / sets, period_of(tiling, tiles, request.device)) * tiles.layers *
           tiling.split;
  bytes_ = round_up(moments_bytes(request_, slots_), kWorkspaceAlignment);
}

void MomentSlots::offer(Variant gemm, std::vector<Variant>& all) const {
  if (slots_ > 0) {
    gemm.cost += merge_cost(request_, slots_);
    gemm.workspace = gemm.workspace == 0 ? workspace_for(bytes_) : bytes_ + gemm.workspace;
  }
  if (gemm.workspace <= request_.workspace_limit) all.push_back(std::move(gemm));
}

std::optional<Steps> MomentSlots::finish(Steps steps) const {
  if (slots_ == 0) return steps;
  bind_moments(steps.back(), request_, slots_,
               request_.second ? sizeof(device::hopper::Params) : 0);
  steps.push_back(merge_step(request_, slots_));
  if (workspace_of(steps) - request_.workspace_offset > request_.workspace_limit)
    return std::nullopt;
  return steps;
}

}  // namespace kiln::conv::hopper
