#include <fmt/format.h>

#include <utility>

#include "conv/shared/patches.h"
#include "conv/shared/restated.h"

// The filter gradient of a head. At stride 1, x and dy can trade places if the filter is flipped
// and transposed. That gives the gradient of a stem, whose few channels share products by taps.
namespace kiln::conv {
namespace {

using device::kAxes;
using device::Shape;
using planar::kFewChannels;

int reach_of(const device::Axis& a) { return (a.filter - 1) * a.dilation; }

std::string refusal(const Request& request) {
  const Shape& shape = request.shape;
  if (shape.pass != device::Pass::kBackwardFilter) return "serves the filter gradient";
  if (shape.groups != 1) return fmt::format("needs one group, not {}", shape.groups);
  if (shape.k >= kFewChannels || shape.c < kFewChannels) {
    return fmt::format("takes at least {0} channels to under {0}, not {1} to {2}", kFewChannels,
                       shape.c, shape.k);
  }
  if (shape.taps() == 1) return "needs a filter larger than 1x1";
  for (int axis = 0; axis < kAxes; ++axis) {
    const device::Axis& a = shape.axes[axis];
    if (a.stride != 1) return fmt::format("needs stride 1, not {}", a.stride);
    if (a.pad > reach_of(a) || shape.extents.y[axis] > shape.extents.x[axis] + a.pad)
      return "needs padding that is less than the filter's extent";
  }
  if (std::string why = tensor_type_refusal(request); !why.empty()) return why;
  return request.contain_nan
             ? "spreads a NaN in x through dy's padding, which contain_nan rules out"
             : "";
}

Request as_stem(Request request) {
  Shape& shape = request.shape;
  std::swap(request.x, request.y);
  std::swap(shape.c, shape.k);
  std::swap(shape.extents.x, shape.extents.y);
  std::swap(shape.extents.x_strides, shape.extents.y_strides);
  std::swap(shape.w_strides.outer, shape.w_strides.channel);
  shape.flip = !shape.flip;
  for (device::Axis& a : shape.axes) a.pad = reach_of(a) - a.pad;
  make_regular(request);
  return request;
}

std::vector<Variant> variants(const Request& request) {
  return restated_variants(request, as_stem);
}

}  // namespace

const Algorithm kSwapped{.name = "swapped",
                         .uses_tensor_cores = true,
                         .spreads_nan = true,
                         .refusal = refusal,
                         .variants = variants};

}  // namespace kiln::conv
