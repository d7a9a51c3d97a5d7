#pragma once

#include "conv_gpu/suite.h"

// A problem, its data, its options and where its tensors lie, all from a seed.
namespace kiln::testing {

Case random_case(std::uint64_t seed);
// With some of a prologue, a padding mode, upsampling, a channel norm and statistics.
Case random_case_with_parts(std::uint64_t seed);

// Makes the mean of each channel of the output about 1,000 times its deviation.
void move_mean_far(Case& test);

}  // namespace kiln::testing
