#pragma once

#include <string>
#include <string_view>

#include "kiln/conv/problem.h"

// How tables and the command line spell the parts of a problem. Case doesn't matter. Each function
// throws an Error that says what was expected, and leaves it to the caller to say where.
namespace kiln::tools {

std::string lower_case(std::string_view text);

std::int64_t parse_size(std::string_view text);
// "3", "8x56x56", "8,56,56" or "(8, 56, 56)".
Dims parse_sizes(std::string_view text);
// "1", "1x0" or "1x0:1x2", which is low:high.
void parse_padding(std::string_view text, conv::Window& window);
conv::Padding parse_padding_mode(std::string_view text);
conv::Layout parse_layout(std::string_view text);

struct Precision {
  DataType type = DataType::kF32;
  conv::MathMode math = conv::MathMode::kStrict;
};
// A floating-point type, "tf32" or "i8".
Precision parse_precision(std::string_view text);
// What 8-bit inputs can give.
DataType parse_output_type(std::string_view text);

struct Types {
  DataType x = DataType::kF32, w = x, y = x;
};
// Of a pass that reads a source of one type and writes another. They differ only with 8-bit inputs.
Types types_of(conv::Pass pass, DataType source, DataType output);

// Words joined by underscores, such as "bias_residual_leaky_relu". The residual, if it is named,
// is a copy of `output`, and "residual_after" adds it after the activation. The word "f32" sets the
// vector type.
conv::Epilogue parse_epilogue(std::string_view words, const conv::Tensor& output);
// Such as "a_b_image_silu", where "image" says that a and b are for each image and channel.
conv::Prologue parse_prologue(std::string_view words);
// Such as "rms_weight_bias_silu_inplace". The norm comes first.
conv::ChannelNorm parse_channel_norm(std::string_view words);
// "channel" or "image", which "_affine" may follow.
conv::Statistics parse_statistics(std::string_view words);
// Such as "a_b_image_silu_affine_bias", or "result_relu".
conv::Derivative parse_derivative(std::string_view words);
// "channel" or "image".
conv::NormBackward parse_norm_backward(std::string_view words);
// Such as "source_channel_output_amax". The filter has one scale with "filter", and one for each
// channel with "channel".
conv::Quantization parse_quantization(std::string_view words);

}  // namespace kiln::tools
