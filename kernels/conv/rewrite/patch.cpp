#include <fmt/format.h>

#include "conv/problem/layout.h"
#include "conv/rewrite/rewrite.h"

// A filter as wide as its stride, over a few channels, as in a patch embedding. Each row of a patch
// lies in one piece, so it can stand for a pixel with enough channels to fill an MMA.
namespace kiln::conv {
namespace {

using device::Shape;
using device::Strides;

bool is_cut_into_patches(const Shape& shape, int axis) {
  const device::Axis& a = shape.axes[axis];
  return a.filter == a.stride && a.pad == 0 && a.dilation == 1 &&
         shape.extents.x[axis] == shape.extents.y[axis] * a.stride;
}

bool has_packed_pixels(const Shape& shape) {
  const auto packed = [&](const Strides& s) { return s.channel == 1 && s.spatial[0] == shape.c; };
  return packed(shape.extents.x_strides) && packed(shape.w_strides);
}

// The channels then need a spatial axis. Only the data gradient gains by that.
bool has_planes_to_stack(const Shape& shape) {
  return shape.transposed() && shape.rank < device::kAxes &&
         shape.extents.x_strides.spatial[0] == 1 && shape.w_strides.spatial[0] == 1;
}

std::string refusal(const Request& request) {
  const Shape& shape = request.shape;
  if (shape.pass == device::Pass::kBackwardBias) return "doesn't serve the bias gradient";
  if (request.runtime_shapes) return "needs sizes that are compiled in";
  if (shape.axes[0].filter == 1 || !is_cut_into_patches(shape, 0))
    return "needs rows cut into whole patches: a filter as wide as its stride, and no padding";
  if (shape.groups != 1 || shape.flip) return "needs one group, and no flip";
  if (shape.c >= kFewChannels)
    return fmt::format("takes under {} input channels, not {}", kFewChannels, shape.c);
  if (!has_packed_pixels(shape) && !has_planes_to_stack(shape))
    return "needs x and the filter channels-last, or channels-first in a 1-D or 2-D data gradient";
  const i64 row = i64{shape.axes[0].filter} * (has_packed_pixels(shape) ? shape.c : 1);
  const i64 least = shape.transposed() ? 8 : 16;  // an MMA's width, or its depth
  if (constexpr i64 kMostRow = 1 << 20; row < least || row > kMostRow)
    return fmt::format("takes {} to {} elements in a row of a patch, not {}", least, kMostRow, row);
  if (shape.transposed() && (request.bias || request.scale || request.z))
    return "takes no bias, scale or residual in the data gradient";
  return {};
}

void join_rows(Shape& shape) {
  const int width = shape.axes[0].filter;
  shape.c *= width;
  shape.axes[0] = {};
  shape.extents.x[0] = shape.extents.y[0];
  shape.extents.x_strides.spatial[0] *= width;
  shape.extents.x_strides.channel = shape.w_strides.channel = 1;
}

// TMA has no stride as long as a patch, so each band of patches becomes an image, where images
// follow each other as bands do.
void part_bands(Shape& shape) {
  device::Extents& extents = shape.extents;
  const i64 bands = extents.y[1];
  const auto follow = [](const Strides& s, i64 rows) { return s.outer == s.spatial[1] * rows; };
  if (shape.rank != 2 || !is_cut_into_patches(shape, 1) ||
      !follow(extents.x_strides, extents.x[1]) || !follow(extents.y_strides, bands) ||
      (shape.pass == device::Pass::kForward && !follow(extents.z_strides, bands)))
    return;
  for (Strides* strides : {&extents.x_strides, &extents.y_strides, &extents.z_strides})
    strides->outer /= bands;
  extents.batch *= bands;
  extents.x[1] /= bands;
  extents.y[1] = 1;
  shape.axes[1].stride = 1;
}

std::vector<Request> as_rows(const Request& original) {
  Request request = original;
  Shape& shape = request.shape;
  if (!has_packed_pixels(shape)) stack_channels(shape);
  join_rows(shape);
  if (!shape.transposed()) part_bands(shape);
  make_regular(request);
  return {request};
}

}  // namespace

extern const Rewrite kPatch{.algorithm = {.name = "patch",
                                          .uses_tensor_cores = true,
                                          .takes_8_bit = true,
                                          .refusal = refusal},
                            .parts = as_rows};

}  // namespace kiln::conv
