#pragma once

#include "verify/host_data.h"

namespace kiln::tools {

// Sets the scales of an 8-bit problem whose tensors were given `fill`. Gaussian data then stands
// for a source, a residual and sums of deviation 1. Integers get powers of two, so that results
// stay exact. Either way an 8-bit output uses its range, and little of it saturates. The other
// fills get scales of 1.
void choose_scales(HostData& data, Fill fill, std::uint64_t seed);

}  // namespace kiln::tools
