#pragma once

#include "conv/cost/model.h"
#include "conv/launch/step.h"

// A request's statistics take two launches. One kernel leaves Moments (device/store/moments.cuh) in
// the workspace, in every one of its slots, and a small one merges those. `slots` is what
// device::Params says. A derivative's sums take the same way, as GradientSums.
namespace kiln::conv {

// Of the Moments, which lie at the start of the request's free workspace.
std::size_t moments_bytes(const Request& request, i64 slots);
// Gives them to a kernel, whose device::Params are `offset` bytes into the step's params.
void bind_moments(Step& step, const Request& request, i64 slots, std::size_t offset = 0);

// With no slots, it reads the output itself.
Step merge_step(const Request& request, i64 slots);
Cost merge_cost(const Request& request, i64 slots);

}  // namespace kiln::conv
