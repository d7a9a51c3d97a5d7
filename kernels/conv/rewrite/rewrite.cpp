#include "conv/rewrite/rewrite.h"

#include <fmt/format.h>

#include "device/core/resampling.h"

namespace kiln::conv {

std::string workspace_refusal(const Request& request, std::size_t bytes) {
  const std::size_t needed = workspace_for(round_up(bytes, kWorkspaceAlignment));
  if (needed <= request.workspace_limit) return {};
  return fmt::format("needs {} bytes of workspace, but the limit is {}", needed,
                     request.workspace_limit);
}

std::array<i64, device::kAxes> resampled_sizes(const device::Shape& shape) {
  std::array<i64, device::kAxes> sizes{};
  for (int axis = 0; axis < device::kAxes; ++axis) {
    sizes.at(axis) = shape.padding == device::Padding::kZeros
                         ? shape.extents.x[axis] * shape.axes[axis].upsample
                         : reached(shape, axis);
  }
  return sizes;
}

void drop_resampling(device::Shape& shape) {
  for (device::Axis& axis : shape.axes) {
    axis.upsample = 1;
    if (shape.padding != device::Padding::kZeros) axis.pad = 0;
  }
  shape.padding = device::Padding::kZeros;
}

void stack_channels(device::Shape& shape) {
  const int axis = shape.rank++;
  // With one window any stride serves, and at this one a data gradient's phases have a tap each.
  shape.axes[axis] = {.filter = shape.c, .stride = shape.transposed() ? shape.c : 1};
  shape.extents.x[axis] = shape.c;
  for (device::Strides* strides : {&shape.extents.x_strides, &shape.w_strides}) {
    strides->spatial[axis] = strides->channel;
    strides->channel *= shape.c;
  }
  shape.c = 1;
}

void make_regular(Request& request) {
  device::Shape& shape = request.shape;
  device::Extents& extents = shape.extents;
  const i64 c = i64{shape.groups} * shape.c, k = i64{shape.groups} * shape.k;
  const i64 taps[] = {shape.axes[0].filter, shape.axes[1].filter, shape.axes[2].filter};
  shape.w_strides = regular(shape.w_strides, k, shape.c, taps);
  extents.x_strides = regular(extents.x_strides, extents.batch, c, extents.x);
  extents.y_strides = regular(extents.y_strides, extents.batch, k, extents.y);
  if (!request.z) {
    extents.z_strides = shape.dest_strides();
  } else if (shape.transposed()) {
    extents.z_strides = regular(extents.z_strides, extents.batch, c, extents.x);
  } else {
    extents.z_strides = regular(extents.z_strides, extents.batch, k, extents.y);
  }
}

}  // namespace kiln::conv
