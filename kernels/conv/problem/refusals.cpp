#include "conv/problem/refusals.h"

#include <fmt/format.h>

#include <algorithm>

#include "conv/problem/layout.h"
#include "device/core/phases.h"

namespace kiln::conv {

std::string sm80_refusal(const Request& request) {
  if (request.device.arch.major >= 8) return {};
  return fmt::format("needs sm_80 or later, not {}", request.device.arch.name());
}

std::string sm90_refusal(const Request& request) {
  if (request.device.arch == Arch{9, 0, 'a'}) return {};
  return fmt::format("needs sm_90a, not {}", request.device.arch.name());
}

std::string tensor_type_refusal(const Request& request) {
  const Arch& arch = request.device.arch;
  if (request.element().filter == DataType::kE4M3 && 10 * arch.major + arch.minor < 89)
    return fmt::format("needs sm_89 or later for {}, not {}", to_string(request.type), arch.name());
  if (request.element().mma == device::Mma::kNative || request.tf32) return {};
  return fmt::format("needs f16, bf16, or f32 with TF32 allowed, not strict {}",
                     to_string(request.type));
}

std::string f32_sums_refusal(const Request& request) {
  const i64 terms = request.shape.taps() * request.shape.source_channels();
  if (request.type != DataType::kI8 || terms <= kMostI8TermsInF32) return {};
  return fmt::format("sums in f32, which holds {} terms of i8 exactly, not {}", kMostI8TermsInF32,
                     terms);
}

std::string fusion_refusal(const Request& request) {
  constexpr int kMostChannels = 256;
  if (!request.second) return {};
  const device::Shape& second = request.second->shape;
  if (!is_pointwise(second))
    return "fuses a second convolution only if it is 1x1, with stride 1 and no padding";
  if (second.groups != 1)
    return fmt::format("fuses a second convolution of one group, not {}", second.groups);
  if (second.c > kMostChannels)
    return fmt::format("fuses up to {} middle channels, not {}", kMostChannels, second.c);
  if (!request.element().transposes)
    return fmt::format("fuses f16 and bf16, not {}", to_string(request.type));
  return request.z ? "doesn't fuse a first convolution that has a residual" : "";
}

std::string gemm_refusal(const Request& request) {
  const device::Shape& shape = request.shape;
  if (shape.pass == device::Pass::kBackwardBias) return "doesn't serve the bias gradient";
  if (shape.extents.batch == 0) return "the batch is empty";
  constexpr double kLimit = 0x1p29;
  for (int axis = 0; axis < device::kAxes; ++axis) {
    const device::Axis& a = shape.axes[axis];
    const i64 size = std::max(shape.extents.x[axis], shape.extents.y[axis] * a.stride);
    if (static_cast<double>(size + a.pad + i64{a.filter} * a.dilation) > kLimit)
      return "takes padded sizes up to 2^29";
  }
  constexpr i64 kSmallestTile = 32;
  const auto [rows, columns, depth] = device::gemm_sizes(shape);
  const double tiles = 1.0 * ceil_div(rows, kSmallestTile) * ceil_div(columns, kSmallestTile) *
                       shape.groups * count_phases(shape);
  if (std::max({tiles, 1.0 * rows, 1.0 * columns, 1.0 * depth}) > 0x1p31 - 0x1p16)
    return "counts pixels, tiles and a filter's elements in 31 bits";
  return fusion_refusal(request);
}

std::string sm80_gemm_refusal(const Request& request) {
  if (std::string why = sm80_refusal(request); !why.empty()) return why;
  if (std::string why = tensor_type_refusal(request); !why.empty()) return why;
  return gemm_refusal(request);
}

}  // namespace kiln::conv
