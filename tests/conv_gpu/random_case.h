#pragma once

#include "conv_gpu/suite.h"

// A problem, its data, its options and where its tensors lie, all from a seed.
namespace kiln::testing {

Case random_case(std::uint64_t seed);
// With some of a prologue, a padding mode, upsampling, a channel norm and statistics.
Case random_case_with_parts(std::uint64_t seed);
// With 8-bit inputs, and half the time some of the parts that those take.
Case random_quantized_case(std::uint64_t seed);

// The same layer in other types.
conv::Problem quantized(conv::Problem problem, DataType source, DataType output,
                        const conv::Quantization& quantization = {});

// Makes the mean of each channel of the output about 1,000 times its deviation.
void move_mean_far(Case& test);

}  // namespace kiln::testing
