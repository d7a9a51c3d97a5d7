#include "formats/notation.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>

#include "base/text.h"
#include "kiln/error.h"

namespace kiln::tools {
namespace {

[[noreturn]] void refuse(std::string_view text, std::string_view expected) {
  throw Error(ErrorCode::kInvalidArgument,
              fmt::format("expected {}, but got {}", expected, quote(text)));
}

std::optional<std::int64_t> to_size(std::string_view text) {
  text = trim(text);
  std::int64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  // Spreadsheets write 64.0 and 64.00. But 64.000 is sixty-four thousand in much of the world.
  const std::string_view rest = text.substr(end - text.data());
  const bool whole = rest.empty() || rest == ".0" || rest == ".00" || rest == ",0" || rest == ",00";
  return error == std::errc() && whole && value >= 0 ? std::optional(value) : std::nullopt;
}

// Also as NumPy and PyTorch name it: "float16", "int8", "float8_e4m3fn".
std::optional<DataType> to_type(std::string_view text) {
  std::string name = lower_case(text);
  for (const std::string_view longer : {"float", "fp", "int"}) {
    const std::size_t at = name.find(longer);
    if (at != std::string::npos) name.erase(at + 1, longer.size() - 1);
  }
  if (name.starts_with("f8_e")) name.erase(0, 3);
  return name == "e4m3fn" ? DataType::kE4M3 : parse_data_type(name);
}

// Words joined by underscores, some of which have underscores of their own.
class Words {
 public:
  explicit Words(std::string_view text) : rest_(lower_case(text)) {}

  [[nodiscard]] bool empty() const { return rest_.empty(); }
  [[noreturn]] void refuse_rest(std::string_view expected) const { refuse(rest_, expected); }

  bool take(std::string_view word) {
    if (!rest_.starts_with(word) || (rest_.size() > word.size() && rest_[word.size()] != '_')) {
      return false;
    }
    rest_.erase(0, word.size() + 1);
    return true;
  }

  // Takes the name of any value up to `last`.
  template <class Enum>
  bool take_name(Enum& value, Enum last) {
    for (int i = 0; i <= static_cast<int>(last); ++i) {
      if (!take(to_string(static_cast<Enum>(i)))) continue;
      value = static_cast<Enum>(i);
      return true;
    }
    return false;
  }

  // Takes none if there is one already.
  bool take_activation(conv::Activation& activation) {
    return activation == conv::Activation::kIdentity &&
           take_name(activation, conv::Activation::kExpression);
  }

 private:
  std::string rest_;
};

}  // namespace

std::string lower_case(std::string_view text) {
  std::string result(text);
  for (char& c : result) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return result;
}

std::int64_t parse_size(std::string_view text) {
  const std::optional<std::int64_t> size = to_size(text);
  if (!size) refuse(text, "a whole number with no sign and no separators");
  return *size;
}

Dims parse_sizes(std::string_view text) {
  constexpr std::string_view kTimes = "\xc3\x97";
  std::string_view rest = trim(text);
  if ((rest.starts_with('(') && rest.ends_with(')')) ||
      (rest.starts_with('[') && rest.ends_with(']'))) {
    rest = trim(rest.substr(1, rest.size() - 2));
    if (rest.ends_with(',')) rest.remove_suffix(1);  // Python's tuple of one
  }
  for (Dims sizes;;) {
    const std::size_t end = std::min(rest.find_first_of("xX,"), rest.find(kTimes));
    const std::string_view part = rest.substr(0, end);
    // The "024" of "1,024" is no size of its own.
    const bool digit_group = !sizes.empty() && part.size() == 3 && part.starts_with('0') &&
                             text.find(',') != std::string_view::npos;
    const std::optional<std::int64_t> size = digit_group ? std::nullopt : to_size(part);
    if (!size || sizes.size() == Dims::kMaxRank) refuse(text, "whole numbers such as 3 or 56x56");
    sizes.push_back(*size);
    if (end == std::string_view::npos) return sizes;
    rest.remove_prefix(end + (rest.substr(end).starts_with(kTimes) ? kTimes.size() : 1));
  }
}

void parse_padding(std::string_view text, conv::Window& window) {
  if (std::ranges::count(text, ':') > 1) refuse(text, "low or low:high, such as 1 or 1x0:1x2");
  const std::size_t colon = text.find(':');
  window.pad_low = parse_sizes(text.substr(0, colon));
  if (colon != std::string_view::npos) window.pad_high = parse_sizes(text.substr(colon + 1));
}

conv::Padding parse_padding_mode(std::string_view text) {
  const std::optional<conv::Padding> padding = conv::parse_padding(lower_case(text));
  if (!padding) refuse(text, "zeros, reflect, replicate or circular");
  return *padding;
}

conv::Layout parse_layout(std::string_view text) {
  const std::string name = lower_case(text);
  if (name == "channels_first" || name == "nchw") return conv::Layout::kChannelsFirst;
  if (name == "channels_last" || name == "nhwc") return conv::Layout::kChannelsLast;
  refuse(text, "channels_first or channels_last");
}

Precision parse_precision(std::string_view text) {
  if (lower_case(text) == "tf32") return {DataType::kF32, conv::MathMode::kAllowTf32};
  const std::optional<DataType> type = to_type(text);
  if (!type || (*type < DataType::kF16 && *type != DataType::kI8))
    refuse(text, "f16, bf16, tf32, f32, f64, e4m3, e5m2 or i8");
  return {*type};
}

DataType parse_output_type(std::string_view text) {
  using enum DataType;
  const std::optional<DataType> type = to_type(text);
  for (const DataType known : {kF32, kF16, kBF16, kE4M3, kI8, kI32}) {
    if (type == known) return known;
  }
  refuse(text, "f32, f16, bf16, e4m3, i8 or i32");
}

Types types_of(conv::Pass pass, DataType source, DataType output) {
  const DataType filter = source == DataType::kE5M2 ? DataType::kE4M3 : source;
  if (pass == conv::Pass::kForward) return {source, filter, output};
  return {pass == conv::Pass::kBackwardData ? output : source, filter, source};
}

conv::Epilogue parse_epilogue(std::string_view words, const conv::Tensor& output) {
  conv::Epilogue epilogue;
  for (Words rest(words); !rest.empty();) {
    if (rest.take("bias")) {
      epilogue.bias = true;
    } else if (rest.take("scale")) {
      epilogue.scale = true;
    } else if (rest.take("residual")) {
      epilogue.residual = output;
      epilogue.residual_after_activation = rest.take("after");
    } else if (rest.take("f32")) {
      epilogue.vector_type = DataType::kF32;
    } else if (rest.take("dropnan")) {
      epilogue.propagate_nan = false;
    } else if (!rest.take_activation(epilogue.activation)) {
      rest.refuse_rest("bias, scale, residual, f32, dropnan or one activation, such as relu");
    }
  }
  if (epilogue.residual_after_activation && epilogue.activation == conv::Activation::kIdentity) {
    refuse(words, "an activation beside residual_after");
  }
  return epilogue;
}

conv::Prologue parse_prologue(std::string_view words) {
  conv::Prologue prologue;
  for (Words rest(words); !rest.empty();) {
    if (rest.take("a")) {
      prologue.a = true;
    } else if (rest.take("b")) {
      prologue.b = true;
    } else if (!rest.take_name(prologue.per, conv::Per::kImageAndChannel) &&
               !rest.take_activation(prologue.activation)) {
      rest.refuse_rest("a, b, image or one activation, as in a_b_image_silu");
    }
  }
  if (prologue.per != conv::Per::kChannel && !prologue.a && !prologue.b) {
    refuse(words, "a or b beside image");
  }
  return prologue;
}

conv::ChannelNorm parse_channel_norm(std::string_view words) {
  conv::ChannelNorm norm;
  Words rest(words);
  if (!rest.take_name(norm.norm, conv::Norm::kL2)) {
    rest.refuse_rest("rms, layer or l2 first, as in rms_weight_silu");
  }
  while (!rest.empty()) {
    if (rest.take("weight")) {
      norm.weight = true;
    } else if (rest.take("bias")) {
      norm.bias = true;
    } else if (rest.take("inplace")) {
      norm.in_place = true;
    } else if (!rest.take_activation(norm.activation)) {
      rest.refuse_rest("weight, bias, inplace or one activation, such as silu");
    }
  }
  return norm;
}

conv::Statistics parse_statistics(std::string_view words) {
  conv::Statistics statistics;
  Words rest(words);
  const bool named = rest.take_name(statistics.per, conv::Per::kImageAndChannel);
  statistics.affine = rest.take("affine");
  if (!named || !rest.empty()) refuse(words, "channel, image, channel_affine or image_affine");
  return statistics;
}

conv::Derivative parse_derivative(std::string_view words) {
  conv::Derivative derivative;
  for (Words rest(words); !rest.empty();) {
    if (rest.take("a_b")) {
      derivative.a_and_b = true;
    } else if (rest.take("result")) {
      derivative.from_result = true;
    } else if (rest.take("affine")) {
      derivative.affine = true;
    } else if (rest.take("bias")) {
      derivative.bias_gradient = true;
    } else if (!rest.take_name(derivative.per, conv::Per::kImageAndChannel) &&
               !rest.take_activation(derivative.activation)) {
      rest.refuse_rest("a_b, result, image, affine, bias or one activation, as in a_b_relu_affine");
    }
  }
  if (derivative.a_and_b && derivative.from_result) refuse(words, "a_b or result, but not both");
  if ((derivative.a_and_b || derivative.from_result) &&
      derivative.activation == conv::Activation::kIdentity) {
    refuse(words, "an activation beside a_b or result");
  }
  return derivative;
}

conv::NormBackward parse_norm_backward(std::string_view words) {
  conv::NormBackward norm;
  Words rest(words);
  if (!rest.take_name(norm.per, conv::Per::kImageAndChannel) || !rest.empty())
    refuse(words, "channel or image");
  return norm;
}

conv::Quantization parse_quantization(std::string_view words) {
  conv::Quantization scales;
  for (Words rest(words); !rest.empty();) {
    const bool first_of_filter = scales.filter_scale == conv::FilterScale::kNone;
    if (rest.take("source")) {
      scales.source_scale = true;
    } else if (first_of_filter && rest.take("filter")) {
      scales.filter_scale = conv::FilterScale::kTensor;
    } else if (first_of_filter && rest.take("channel")) {
      scales.filter_scale = conv::FilterScale::kChannel;
    } else if (rest.take("residual")) {
      scales.residual_scale = true;
    } else if (rest.take("output")) {
      scales.output_scale = true;
    } else if (rest.take("amax")) {
      scales.amax = true;
    } else {
      rest.refuse_rest(
          "source, either filter or channel, residual, output or amax, as in "
          "source_channel_output");
    }
  }
  return scales;
}

}  // namespace kiln::tools
