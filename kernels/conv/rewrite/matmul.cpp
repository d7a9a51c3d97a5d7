#include <algorithm>

#include "conv/rewrite/rewrite.h"

// A filter as large as its image, as in the embedding of patches that are already cut. Image and
// filter are then vectors, and the convolution a pointwise one on channels-last tensors.
namespace kiln::conv {
namespace {

using device::kAxes;
using device::Shape;
using device::Strides;

// Whether one image and one filter are contiguous, with their axes in the same order.
bool are_like_vectors(const Shape& shape) {
  const Strides &x = shape.extents.x_strides, &w = shape.w_strides;
  struct Axis {
    i64 x_stride, w_stride, size;
  };
  std::vector<Axis> axes{{x.channel, w.channel, shape.c}};
  for (int axis = 0; axis < kAxes; ++axis)
    axes.push_back({x.spatial[axis], w.spatial[axis], shape.axes[axis].filter});
  std::erase_if(axes, [](const Axis& axis) { return axis.size == 1; });
  std::ranges::sort(axes, {}, &Axis::x_stride);
  i64 next = 1;
  for (const Axis& axis : axes) {
    if (axis.x_stride != next || axis.w_stride != next) return false;
    next *= axis.size;
  }
  return true;
}

std::string refusal(const Request& request) {
  const Shape& shape = request.shape;
  if (shape.pass == device::Pass::kBackwardBias) return "doesn't serve the bias gradient";
  if (request.runtime_shapes) return "needs sizes that are compiled in";
  for (int axis = 0; axis < kAxes; ++axis) {
    const device::Axis& a = shape.axes[axis];
    if (a.filter != shape.extents.x[axis] || a.pad != 0 || a.dilation != 1 ||
        shape.extents.y[axis] != 1)
      return "needs a filter as large as the image, and no padding";
  }
  if (shape.taps() == 1) return "the convolution is pointwise already";
  if (shape.groups != 1 || shape.flip) return "needs one group, and no flip";
  if (shape.taps() * shape.c > 1 << 30 || !are_like_vectors(shape))
    return "needs each image and each filter contiguous, in the same layout";
  if (shape.transposed() && (request.bias || request.scale || request.z))
    return "takes no bias, scale or residual in the data gradient";
  return {};
}

std::vector<Request> as_pointwise(const Request& original) {
  Request request = original;
  Shape& shape = request.shape;
  device::Extents& extents = shape.extents;
  const i64 batch = extents.batch;
  const auto as_line = [&](const Strides& strides, i64 channel) {
    const i64 all = strides.outer * std::max<i64>(batch, 1);
    return Strides{all, channel, {strides.outer, all, all}};
  };
  shape.c *= static_cast<int>(shape.taps());
  shape.rank = 1;
  for (device::Axis& axis : shape.axes) axis = {};
  const i64 row = shape.k > 1 ? shape.w_strides.outer : shape.c;
  shape.w_strides = {row, 1, {row, row, row}};
  extents = {.batch = std::min<i64>(batch, 1),
             .x = {std::max<i64>(batch, 1), 1, 1},
             .y = {std::max<i64>(batch, 1), 1, 1},
             .x_strides = as_line(extents.x_strides, 1),
             .y_strides = as_line(extents.y_strides, extents.y_strides.channel),
             .z_strides = as_line(extents.z_strides, extents.z_strides.channel)};
  if (shape.pass != device::Pass::kForward) extents.z_strides = shape.dest_strides();
  return {request};
}

}  // namespace

extern const Rewrite kMatmul{.algorithm = {.name = "matmul",
                                           .uses_tensor_cores = true,
                                           .takes_8_bit = true,
                                           .refusal = refusal},
                             .parts = as_pointwise};

}  // namespace kiln::conv
