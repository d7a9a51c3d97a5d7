#include "conv/problem/layout.h"

#include <algorithm>

namespace kiln::conv {

using device::kAxes;

int channel_vector(const Request& request, const device::Strides& strides, int channels,
                   DataType type) {
  if (!request.aligned || strides.channel != 1) return 1;
  i64 bits = channels | strides.outer | static_cast<i64>(kVectorBytes / size_of(type));
  for (const i64 stride : strides.spatial) bits |= stride;
  return static_cast<int>(bits & -bits);
}

bool fills_mmas(const Request& request) {
  return i64{request.shape.source_channels()} * request.element_bytes() % kMmaDepthBytes == 0;
}

int output_vector(const Request& request) {
  const device::Shape& shape = request.shape;
  const int channels = request.is_fprop() ? shape.dest_channels() : shape.c;
  const DataType type = request.out.view.type;
  return std::min(channel_vector(request, shape.dest_strides(), channels, type),
                  channel_vector(request, shape.extents.z_strides, channels, type));
}

// Changing sizes keep to one kernel, which can then count on no alignment.
int row_vector(const Request& request, const device::Strides& strides, i64 row, i64 strip,
               int most) {
  if (!request.aligned || request.runtime_shapes) return 1;
  const i64 bits = most | row | strip | strides.spatial[1] | strides.spatial[2] | strides.outer |
                   strides.channel;
  return static_cast<int>(bits & -bits);
}

i64 count_phases(const device::Shape& shape) {
  if (!shape.transposed()) return 1;
  i64 phases = 1;
  for (const device::Axis& axis : shape.axes) phases = std::min(phases * axis.stride, i64{1} << 31);
  return phases;
}

bool has_flat_dest(const Request& request) {
  const device::Shape& shape = request.shape;
  if (request.any_strides) return false;
  // One channels-first image is flat, but a batch of them isn't, and one kernel must serve both.
  if (request.runtime_shapes && shape.dest_strides().channel != 1) return false;
  const auto& sizes = shape.transposed() ? shape.extents.x : shape.extents.y;
  return request.is_fprop() && count_phases(shape) == 1 && is_flat(shape.dest_strides(), sizes) &&
         is_flat(shape.extents.z_strides, sizes);
}

bool is_pointwise(const device::Shape& shape) {
  for (int axis = 0; axis < kAxes; ++axis) {
    const device::Axis& a = shape.axes[axis];
    if (a.filter != 1 || a.stride != 1 || shape.extents.x[axis] != shape.extents.y[axis])
      return false;
  }
  return true;
}

bool has_contiguous_planes(const device::Strides& strides, const i64 (&sizes)[kAxes]) {
  return strides.spatial[0] == 1 && strides.spatial[1] == sizes[0] &&
         strides.spatial[2] == sizes[0] * sizes[1];
}

bool has_contiguous_nchw_filter(const device::Shape& shape) {
  const device::Strides& w = shape.w_strides;
  return has_contiguous_planes(
             w, {shape.axes[0].filter, shape.axes[1].filter, shape.axes[2].filter}) &&
         w.channel == shape.taps() && w.outer == shape.taps() * shape.c;
}

bool is_flat(const device::Strides& strides, const i64 (&sizes)[kAxes]) {
  return strides.spatial[1] == strides.spatial[0] * sizes[0] &&
         strides.spatial[2] == strides.spatial[1] * sizes[1] &&
         strides.outer == strides.spatial[2] * sizes[2];
}

}  // namespace kiln::conv
