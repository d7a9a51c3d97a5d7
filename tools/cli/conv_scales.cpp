#include "cli/conv_scales.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "cli/selection.h"
#include "formats/notation.h"

namespace kiln::cli {

void ConvScales::declare(Command& command) {
  command
      .optional(
          "--output-dtype", &output_dtype,
          "With 8-bit inputs: f32 (the default), f16, bf16, e4m3, i8, or i32 for the bare sum")
      .optional("--source-scale", &source,
                "What the elements of x or dy are multiplied by: a number or a file")
      .optional("--filter-scale", &filter,
                "The same for the filter; a file may have one for each output channel")
      .optional("--residual-scale", &residual, "The same for the residual")
      .optional("--output-scale", &output, "What the result is divided by before it is rounded")
      .optional("--amax", &amax, "Where its largest magnitude before that division goes, as .npy")
      .needs({"--residual-scale"}, "--residual");
}

std::vector<OperandFile> ConvScales::inputs() const {
  return {{conv::kSourceScale, "--source-scale", source},
          {conv::kFilterScale, "--filter-scale", filter},
          {conv::kResidualScale, "--residual-scale", residual},
          {conv::kOutputScale, "--output-scale", output}};
}

std::vector<OperandFile> ConvScales::outputs() const { return {{conv::kAmax, "--amax", amax}}; }

DataType ConvScales::output_type(DataType source_type) const {
  if (size_of(source_type) == 1) {
    return output_dtype.empty()
               ? DataType::kF32
               : parse_option("--output-dtype", output_dtype, tools::parse_output_type);
  }
  std::vector<OperandFile> options = inputs();
  options.push_back({.option = "--amax", .path = amax});
  options.push_back({.option = "--output-dtype", .path = output_dtype});
  for (const OperandFile& given : options) {
    if (!given.path.empty()) throw UsageError(given.option + " needs --dtype e4m3, e5m2 or i8");
  }
  return source_type;
}

conv::Quantization ConvScales::quantization(bool one_filter_scale) const {
  using enum conv::FilterScale;
  const conv::FilterScale per = one_filter_scale ? kTensor : kChannel;
  return {.source_scale = !source.empty(),
          .filter_scale = filter.empty() ? kNone : per,
          .residual_scale = !residual.empty(),
          .output_scale = !output.empty(),
          .amax = !amax.empty()};
}

std::optional<tools::Array> scale_as_number(const OperandFile& file) {
  constexpr std::array kScales = {conv::kSourceScale, conv::kFilterScale, conv::kResidualScale,
                                  conv::kOutputScale};
  float number = 0;
  const char* const last = file.path.data() + file.path.size();
  const auto [end, error] = std::from_chars(file.path.data(), last, number);
  if (std::ranges::count(kScales, file.id) == 0 || file.path.empty() || end != last)
    return std::nullopt;
  if (error != std::errc() || !std::isnormal(number) || number < 0) {
    throw UsageError(fmt::format("{} must be a positive number in the range of f32, not {}",
                                 file.option, file.path));
  }
  return tools::Array{DataType::kF32, {}, {reinterpret_cast<const char*>(&number), sizeof number}};
}

}  // namespace kiln::cli
