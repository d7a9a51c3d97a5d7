#include <algorithm>
#include <array>

#include "conv/problem/element.h"
#include "conv/problem/validation.h"

namespace kiln::conv {
namespace {

// Each product of two i8 is at most 2^14.
constexpr std::int64_t kMostExactTerms = (std::int64_t{1} << 17) - 1;

using Parts = std::initializer_list<std::pair<bool, std::string_view>>;

void refuse_any(Parts parts, std::string_view why) {
  for (const auto& [set, name] : parts) {
    if (set) refuse({"", name}, " is set, but {}", why);
  }
}

void check_output_type(DataType source, DataType output, Field field) {
  using enum DataType;
  constexpr std::array kTypes{kF32, kF16, kBF16, kE4M3, kI8};
  if (std::ranges::count(kTypes, output) > 0 || (output == kI32 && source == kI8)) return;
  refuse(field, ".type is {}, but {} inputs give f32, f16, bf16, e4m3{}", to_string(output),
         to_string(source), source == kI8 ? ", i8 or i32" : " or i8");
}

void check_bare_sum(const Problem& problem) {
  const Epilogue& epilogue = problem.epilogue;
  refuse_any({{epilogue.bias, "epilogue.bias"},
              {epilogue.scale, "epilogue.scale"},
              {epilogue.residual.has_value(), "epilogue.residual"},
              {epilogue.activation != Activation::kIdentity, "epilogue.activation"},
              {problem.quantization != Quantization{}, "quantization"},
              {problem.statistics.has_value(), "statistics"}},
             "an i32 output is the bare sum");
}

// A transposed convolution's output meets only some of the taps, unless it has copies.
std::int64_t count_terms(const Problem& problem) {
  const Dims& w = problem.w.shape;
  if (problem.pass == Pass::kForward) return w.product() / w[0];
  const Window& window = problem.window;
  double terms = static_cast<double>(w.product()) / static_cast<double>(w[1] * window.groups);
  for (std::size_t axis = 0; axis + 2 < w.size(); ++axis) {
    const std::int64_t pads = window.pad_low[axis] + window.pad_high[axis];
    const std::int64_t copies = window.padding == Padding::kZeros ? 0
                                : window.padding == Padding::kReplicate
                                    ? pads
                                    : std::min<int64_t>(pads, 2);
    terms *= static_cast<double>(window.upsample[axis] + copies);
  }
  return static_cast<std::int64_t>(std::min(terms, 0x1p62));
}

}  // namespace

void check_8_bit(const Problem& problem) {
  const bool forward = problem.pass == Pass::kForward;
  const DataType source = (forward ? problem.x : problem.y).type;
  const DataType output = (forward ? problem.y : problem.x).type;
  if (const DataType filter = element_of(source).filter; problem.w.type != filter) {
    refuse({"", "w"}, ".type is {}, but with {} of {} it must be {}", to_string(problem.w.type),
           forward ? "x" : "dy", to_string(source), to_string(filter));
  }
  check_output_type(source, output, {"", forward ? "y" : "x"});
  check_enum(problem.quantization.filter_scale, FilterScale::kChannel,
             {"quantization.", "filter_scale"});
  refuse_any({{problem.second.has_value(), "second"},
              {problem.prologue.has_value(), "prologue"},
              {problem.derivative.has_value(), "derivative"},
              {problem.norm_backward.has_value(), "norm_backward"}},
             "8-bit inputs take none");
  if (problem.channel_norm && (size_of(output) == 1 || output == DataType::kI32))
    refuse({"", "channel_norm"}, " is set, but an output of {} takes none", to_string(output));
  if (output == DataType::kI32) check_bare_sum(problem);
  if (source == DataType::kI8 && count_terms(problem) > kMostExactTerms) {
    refuse({"", "w"}, ".shape is {}, so a sum may have {} terms, but i32 holds only {} of i8",
           to_string(problem.w.shape), count_terms(problem), kMostExactTerms);
  }
}

}  // namespace kiln::conv
