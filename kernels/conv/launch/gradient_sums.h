#pragma once

#include "conv/cost/model.h"
#include "conv/launch/step.h"

// What merge_step() and merge_cost() are for a derivative's sums.
namespace kiln::conv {

Step gradient_merge_step(const Request& request, i64 slots);
Cost gradient_merge_cost(const Request& request, i64 slots);

}  // namespace kiln::conv
