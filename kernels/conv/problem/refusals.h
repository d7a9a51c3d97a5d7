#pragma once

#include <string>

#include "conv/problem/request.h"

// Reasons to turn a request down that several algorithms share. Each is empty if it doesn't apply.
namespace kiln::conv {

// The GPU lacks mma.sync, or wgmma.
std::string sm80_refusal(const Request& request);
std::string sm90_refusal(const Request& request);
// The tensor cores can't take the request's type.
std::string tensor_type_refusal(const Request& request);
// Sums in f32 might round, where those of i8 must be exact. A term is at most 2^14.
inline constexpr int kMostI8TermsInF32 = 1 << 10;
std::string f32_sums_refusal(const Request& request);
// One kernel can't run both convolutions of a pair. Empty for a single convolution.
std::string fusion_refusal(const Request& request);
// The pass isn't an implicit GEMM that 32-bit coordinates can index.
std::string gemm_refusal(const Request& request);
// The same, on mma.sync.
std::string sm80_gemm_refusal(const Request& request);

}  // namespace kiln::conv
