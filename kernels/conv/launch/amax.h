#pragma once

#include "conv/launch/step.h"

namespace kiln::conv {

// Kernels only raise amax, so one launch must clear it before all of these steps.
void clear_amax_first(const Request& request, Steps& steps);

}  // namespace kiln::conv
