#include <fmt/format.h>

#include <algorithm>

#include "kiln/conv/problem.h"

namespace kiln::conv {
namespace {

std::string describe(const Tensor& tensor) {
  return fmt::format("{}[{}/{}]", to_string(tensor.type), to_string(tensor.shape),
                     to_string(tensor.strides));
}

std::string describe(const Window& window) {
  std::string text =
      fmt::format(" stride={} pad={}:{} dilation={} groups={}{}", to_string(window.stride),
                  to_string(window.pad_low), to_string(window.pad_high), to_string(window.dilation),
                  window.groups, window.flip ? " flip" : "");
  if (window.padding != Padding::kZeros) text += fmt::format(" {}", to_string(window.padding));
  if (!window.upsample.empty() && std::ranges::max(window.upsample) > 1)
    text += " upsample=" + to_string(window.upsample);
  return text;
}

// Escaped, so that the text stays on one line and can't pass for another field.
std::string in_quotes(std::string_view text) {
  std::string result = "\"";
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    if (byte < ' ' || c == '"' || c == '\\') {
      result += fmt::format("\\x{:02x}", byte);
    } else {
      result += c;
    }
  }
  return result + '"';
}

std::string describe(const Epilogue& epilogue, DataType data) {
  std::string text;
  if (epilogue.scale) text += " scale";
  if (epilogue.bias) text += " bias";
  if (epilogue.vector_type.value_or(data) != data) {
    text += fmt::format(" vectors={}", to_string(*epilogue.vector_type));
  }
  if (epilogue.residual) text += " z=" + describe(*epilogue.residual);
  if (epilogue.activation != Activation::kIdentity) {
    text += fmt::format(" {}", to_string(epilogue.activation));
  }
  if (!epilogue.expression.empty()) text += "=" + in_quotes(epilogue.expression);
  if (epilogue.residual_after_activation) text += " z_last";
  if (!epilogue.propagate_nan) text += " drop_nan";
  return text;
}

std::string describe(const Prologue& prologue) {
  return fmt::format(" prologue=({}{}{} {}{})", prologue.a ? "a " : "", prologue.b ? "b " : "",
                     to_string(prologue.per), to_string(prologue.activation),
                     prologue.expression.empty() ? "" : "=" + in_quotes(prologue.expression));
}

std::string describe(const ChannelNorm& norm) {
  return fmt::format(" channel_norm=({}{}{} {}{})", to_string(norm.norm),
                     norm.weight ? " weight" : "", norm.bias ? " bias" : "",
                     to_string(norm.activation), norm.in_place ? " in_place" : "");
}

std::string describe(const Statistics& statistics) {
  return fmt::format(" statistics=({} norm_groups={}{})", to_string(statistics.per),
                     statistics.norm_groups, statistics.affine ? " affine" : "");
}

std::string describe(const Derivative& derivative) {
  return fmt::format(" derivative=({}{}{} {} norm_groups={}{}{})", to_string(derivative.activation),
                     derivative.from_result ? " from_result" : "", derivative.a_and_b ? " a b" : "",
                     to_string(derivative.per), derivative.norm_groups,
                     derivative.affine ? " affine" : "",
                     derivative.bias_gradient ? " bias_gradient" : "");
}

std::string describe(const Quantization& scales) {
  return fmt::format(" scales=({}filter={}{}{}{})", scales.source_scale ? "source " : "",
                     to_string(scales.filter_scale), scales.residual_scale ? " residual" : "",
                     scales.output_scale ? " output" : "", scales.amax ? " amax" : "");
}

}  // namespace

std::string describe(const Problem& problem) {
  std::string text(to_string(problem.pass));
  // The bias gradient may leave these two out.
  if (problem.x != Tensor{}) text += " x=" + describe(problem.x);
  if (problem.w != Tensor{}) text += " w=" + describe(problem.w);
  text += " y=" + describe(problem.y) + describe(problem.window) +
          describe(problem.epilogue,
                   (problem.pass == Pass::kBackwardData ? problem.x : problem.y).type);
  if (problem.math == MathMode::kAllowTf32) text += " tf32";
  if (const auto& second = problem.second) {
    text += fmt::format(" then w={} y={}{}{}", describe(second->w), describe(second->y),
                        describe(second->window), describe(second->epilogue, second->y.type));
  }
  if (problem.prologue) text += describe(*problem.prologue);
  if (problem.channel_norm) text += describe(*problem.channel_norm);
  if (problem.statistics) text += describe(*problem.statistics);
  if (problem.derivative) text += describe(*problem.derivative);
  if (problem.norm_backward)
    text += fmt::format(" norm_backward=({})", to_string(problem.norm_backward->per));
  if (problem.quantization != Quantization{}) text += describe(problem.quantization);
  return text;
}

}  // namespace kiln::conv
