#include "conv/launch/moment_slots.h"

#include "conv/launch/statistics.h"

namespace kiln::conv {

MomentSlots::MomentSlots(const Request& request, i64 slots)
    : request_(request),
      slots_(slots),
      bytes_(slots == 0 ? 0 : round_up(moments_bytes(request, slots), kWorkspaceAlignment)) {}

Cost MomentSlots::cost() const { return slots_ == 0 ? Cost() : merge_cost(request_, slots_); }

void MomentSlots::offer(Variant variant, std::vector<Variant>& all) const {
  variant.cost += cost();
  variant.workspace = variant.workspace == 0 ? workspace() : bytes_ + variant.workspace;
  if (variant.workspace <= request_.workspace_limit) all.push_back(std::move(variant));
}

std::optional<Steps> MomentSlots::finish(Steps steps, std::size_t offset) const {
  if (slots_ == 0) return steps;
  bind_moments(steps.back(), request_, slots_, offset);
  steps.push_back(merge_step(request_, slots_));
  if (workspace_of(steps) - request_.workspace_offset > request_.workspace_limit)
    return std::nullopt;
  return steps;
}

}  // namespace kiln::conv
