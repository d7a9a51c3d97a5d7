#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "kiln/operands.h"

// The scales of an 8-bit problem. As in ONNX and TensorRT, a tensor stands for its elements times
// its scale. The source is x, or dy in a transposed convolution.
namespace kiln::conv {

// All are f32, and have one element, but for a filter's scale for each channel of the output.
inline constexpr OperandId kSourceScale = '1', kFilterScale = '2', kResidualScale = '3';
inline constexpr OperandId kOutputScale = '4', kAmax = 'A';

enum class FilterScale : std::uint8_t { kNone, kTensor, kChannel };

// Which scales lie in device memory. They multiply the host's: Scalars::alpha is that of the source
// and the filter, beta the residual's, and output_scale the output's.
struct Quantization {
  bool source_scale = false;
  FilterScale filter_scale = FilterScale::kNone;
  bool residual_scale = false;
  bool output_scale = false;  // divides the epilogue's result
  bool amax = false;          // writes the largest magnitude of that result, before the division
  bool operator==(const Quantization&) const = default;
};

// "none", "tensor", "channel".
KILN_API std::string_view to_string(FilterScale scale);
KILN_API std::optional<FilterScale> parse_filter_scale(std::string_view name);

}  // namespace kiln::conv
