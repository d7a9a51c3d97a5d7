#include <fmt/format.h>

#include "conv/grouped/tiling.h"
#include "conv/problem/refusals.h"

namespace kiln::conv {
namespace {

// Past these a slab of the filter, or a patch, would be too large for shared memory anyway.
constexpr int kMostChannels = 128;
constexpr int kMostWideChannels = 2048;
constexpr int kMostTaps = 128;
constexpr int kMostStride = 8;
constexpr int kMostReach = 255;

std::string window_refusal(const device::Shape& shape) {
  for (const device::Axis& a : shape.axes) {
    if (a.filter > kMostTaps)
      return fmt::format("takes up to {} taps on an axis, not {}", kMostTaps, a.filter);
    if (a.stride > kMostStride)
      return fmt::format("takes strides up to {}, not {}", kMostStride, a.stride);
    if (const int reach = (a.filter - 1) * a.dilation; reach > kMostReach)
      return fmt::format("takes a halo of up to {}, not {}", kMostReach, reach);
  }
  return {};
}

std::string refusal(const Request& request) {
  const device::Shape& shape = request.shape;
  if (std::string why = sm80_gemm_refusal(request); !why.empty()) return why;
  if (request.is_fprop() && request.out.view.type != request.type && !request.is_widened())
    return "needs an output of the inputs' type";
  if (std::min(shape.c, shape.k) > kMostChannels ||
      std::max(shape.c, shape.k) > kMostWideChannels) {
    return fmt::format("takes groups of up to {} channels by {}, not {} by {}", kMostChannels,
                       kMostWideChannels, std::min(shape.c, shape.k), std::max(shape.c, shape.k));
  }
  // Those have algorithms that needn't transpose the tensor.
  if (narrow::reads_rows(request) && (shape.groups == 1 || shape.c == 1)) {
    return fmt::format("needs channels-last inputs in a {} layer",
                       shape.groups == 1 ? "dense" : "depthwise");
  }
  const double pixels = 1.0 * shape.extents.batch * shape.dest_size(2) * positions_on(shape, 0) *
                        positions_on(shape, 1);
  if (pixels > 0x1p30) return "counts pixels in 30 bits";
  return window_refusal(shape);
}

std::vector<Variant> variants(const Request& request) {
  return request.is_fprop() ? narrow::fprop_variants(request) : narrow::wgrad_variants(request);
}

}  // namespace

extern const Algorithm kNarrow{.name = "narrow",
                               .uses_tensor_cores = true,
                               .quantizes = true,
                               .fuses = {.prologue = true, .statistics = true},
                               .refusal = refusal,
                               .variants = variants};

}  // namespace kiln::conv
