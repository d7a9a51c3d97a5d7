#include "conv/launch/tensor_maps.h"

#include <fmt/format.h>

#include <algorithm>

#include "conv/cost/model.h"
#include "conv/launch/filter_copy.h"
#include "conv/problem/layout.h"
#include "device/core/phases.h"
#include "device/core/sm90_tiling.h"

namespace kiln::conv::hopper {
namespace {

using device::kAxes;
using device::Shape;
using device::hopper::kBlockRows;
using device::hopper::kSwizzleBytes;

bool is_tma_stride(const Request& request, i64 stride) {
  const i64 bytes = stride * request.element_bytes();
  return bytes > 0 && bytes % kVectorBytes == 0 && bytes < i64{1} << 40;
}

int pitch_of(const Request& request, int alignment) {
  return round_up(request.shape.source_channels(), alignment / request.element_bytes());
}

// In a layer that loads its filter again for each tile, and is long enough not to notice the copy.
bool is_worth_padding(const Request& request) {
  constexpr double kLeastClocks = 35'000;
  constexpr std::size_t kMostKeptBytes = 100 << 10;
  const Shape& shape = request.shape;
  const i64 bytes = i64{shape.source_channels()} * request.element_bytes();
  // The padding is never written, so it must fill whole MMAs, which are left out.
  if (bytes % kSwizzleBytes == 0 || !fills_mmas(request) || chunk_bytes(request) < kSwizzleBytes)
    return false;
  if (shape.groups > 1 || shape.taps() == 1 || request.promotes) return false;
  if (request.runtime_shapes) return false;  // one kernel must serve every size
  const double blocks = ceil_div(shape.dest_channels(), +kBlockRows);
  const double mmas = blocks * static_cast<double>(shape.taps()) * static_cast<double>(bytes) / 32;
  const double clocks = mmas * static_cast<double>(shape.y_pixels()) / 2 / request.device.sm_count;
  const std::size_t copy = repacked_filter_bytes(request, pitch_of(request, kSwizzleBytes));
  return clocks >= kLeastClocks && copy > kMostKeptBytes &&
         copy <= std::min<std::size_t>(request.workspace_limit, 1 << 30);
}

}  // namespace

TensorMapRecipe start_map(const Request& request, int channels, int row_bytes) {
  return {.type = request.type,
          .round_to_tf32 = request.tf32,
          .rank = 1,
          .sizes = {static_cast<std::uint64_t>(channels)},
          .swizzle = row_bytes == 128  ? Swizzle::k128B
                     : row_bytes == 64 ? Swizzle::k64B
                                       : Swizzle::k32B,
          .box = {static_cast<std::uint32_t>(row_bytes / request.element_bytes())}};
}

void add_axis(TensorMapRecipe& map, i64 size, i64 stride, int box) {
  map.sizes.at(map.rank) = size;
  map.strides.at(map.rank) = stride * size_of(map.type);
  map.box.at(map.rank++) = box;
}

Activations Activations::x(const Shape& shape) {
  return {"x", shape.groups * shape.c, shape.extents.x, shape.extents.x_strides};
}
Activations Activations::y(const Shape& shape) {
  return {"dy", shape.groups * shape.k, shape.extents.y, shape.extents.y_strides};
}

std::string tma_refusal(const Request& request, const Activations& tensor) {
  if (tensor.strides.channel != 1) {
    return fmt::format("needs {} channels-last, but its channel stride is {}", tensor.name,
                       tensor.strides.channel);
  }
  for (int axis = 0; axis <= request.shape.rank; ++axis) {
    const i64 stride =
        axis < request.shape.rank ? tensor.strides.spatial[axis] : tensor.strides.outer;
    if (!is_tma_stride(request, stride)) {
      return fmt::format(
          "TMA needs strides that are positive multiples of 16 bytes, but {} has one of {}",
          tensor.name, stride * request.element_bytes());
    }
  }
  return {};
}

std::string planes_refusal(const Request& request, const Activations& tensor) {
  if (!has_contiguous_planes(tensor.strides, tensor.sizes))
    return fmt::format("needs {} channels-first, with contiguous planes", tensor.name);
  if (is_tma_stride(request, tensor.strides.channel) &&
      is_tma_stride(request, tensor.strides.outer))
    return {};
  return fmt::format("TMA needs the planes of {} a multiple of 16 bytes apart", tensor.name);
}

TensorMapRecipe planes_map(const Request& request, const Activations& tensor) {
  const i64 pixels = tensor.sizes[0] * tensor.sizes[1] * tensor.sizes[2];
  TensorMapRecipe map = start_map(request, static_cast<int>(pixels), kSwizzleBytes);
  add_axis(map, tensor.channels, tensor.strides.channel, kBlockRows);
  add_axis(map, request.shape.extents.batch, tensor.strides.outer, 1);
  return map;
}

int chunk_bytes(const Request& request) {
  const i64 bytes = i64{request.shape.source_channels()} * request.element_bytes();
  if (bytes <= 64) return bytes <= 32 ? 32 : 64;
  // Narrow chunks are slow to load and mean more steps. They pay only where they fit exactly, and
  // wide ones would leave a quarter of each tap's stages empty.
  return bytes == 192 && request.shape.taps() > 1 ? 64 : kSwizzleBytes;
}

WindowStream WindowStream::of_source(const Request& request) {
  const Shape& shape = request.shape;
  WindowStream stream(request, Activations::source(shape));
  for (int axis = 0; axis < kAxes; ++axis) {
    const device::Walk walk = device::walk_of(shape, axis);
    stream.axes_[axis] = {device::positions_on(shape, axis), walk.lower, walk.stride, walk.reach};
  }
  return stream;
}

WindowStream WindowStream::of_y(const Request& request) {
  WindowStream stream(request, Activations::y(request.shape));
  for (int axis = 0; axis < kAxes; ++axis)
    stream.axes_[axis].windows = request.shape.extents.y[axis];
  return stream;
}

i64 WindowStream::upper(int axis) const {
  const Axis& a = axes_[axis];
  return a.lower + (a.windows - 1) * a.stride + 1 - tensor_.sizes[axis];
}

bool WindowStream::is_flat() const {
  for (int axis = 0; axis < kAxes; ++axis) {
    const Axis& a = axes_[axis];
    if (a.lower != 0 || a.stride != 1 || a.reach != 0 || upper(axis) != 0) return false;
  }
  return conv::is_flat(tensor_.strides, tensor_.sizes);
}

std::string WindowStream::refusal() const {
  if (std::string why = tma_refusal(request_, tensor_); !why.empty()) return why;
  const int rank = request_.shape.rank;
  const int limit = 1 << (rank == 1 ? 15 : rank == 2 ? 7 : 4);  // the axes share 16 bits
  for (int axis = 0; axis < rank; ++axis) {
    const Axis& a = axes_[axis];
    if (a.stride > 8)
      return fmt::format("TMA's im2col mode takes strides up to 8, not {}", a.stride);
    if (std::min<i64>(a.lower, upper(axis)) < -limit ||
        std::max<i64>(a.lower, upper(axis)) >= limit || a.reach >= 2 * limit) {
      return fmt::format(
          "in {}-D, TMA's im2col mode takes corners within {} and offsets under {}, not {}, {} and "
          "{}",
          rank, limit, 2 * limit, a.lower, upper(axis), a.reach);
    }
  }
  return {};
}

TensorMapRecipe WindowStream::map(int chunk_bytes, int pixels) const {
  const i64 batch = request_.shape.extents.batch;
  TensorMapRecipe map = start_map(request_, tensor_.channels, chunk_bytes);
  if (is_flat()) {
    add_axis(map, batch * tensor_.sizes[0] * tensor_.sizes[1] * tensor_.sizes[2],
             tensor_.strides.spatial[0], pixels);
    return map;
  }
  map.im2col = true;
  for (int axis = 0; axis < request_.shape.rank; ++axis) {
    map.steps.at(map.rank) = axes_[axis].stride;
    map.lower.at(axis) = axes_[axis].lower;
    map.upper.at(axis) = static_cast<int>(upper(axis));
    add_axis(map, tensor_.sizes[axis], tensor_.strides.spatial[axis], axis == 0 ? pixels : 0);
  }
  add_axis(map, batch, tensor_.strides.outer, 0);
  return map;
}

TensorMapRecipe patch_map(const Request& request, int chunk_bytes, int width, int height) {
  const Activations source = Activations::source(request.shape);
  const int box[kAxes] = {width, height, 1};
  TensorMapRecipe map = start_map(request, source.channels, chunk_bytes);
  for (int axis = 0; axis < request.shape.rank; ++axis)
    add_axis(map, source.sizes[axis], source.strides.spatial[axis], box[axis]);
  add_axis(map, request.shape.extents.batch, source.strides.outer, 1);
  return map;
}

FilterRoute::FilterRoute(const Request& request) {
  const Shape& shape = request.shape;
  const i64(&taps)[kAxes] = shape.w_strides.spatial;
  const bool regular_taps = taps[1] == taps[0] * shape.axes[0].filter &&
                            taps[2] == taps[1] * shape.axes[1].filter &&
                            is_tma_stride(request, taps[0]);
  const bool along_rows =
      regular_taps && shape.w_source_stride() == 1 && is_tma_stride(request, shape.w_dest_stride());
  const bool down_rows = regular_taps && request.element().transposes &&
                         shape.w_dest_stride() == 1 &&
                         is_tma_stride(request, shape.w_source_stride());
  repacked = !along_rows && !down_rows;
  padded = is_worth_padding(request);
  transposed = down_rows && !along_rows && !padded;
  if (!repacked && !padded) return;
  pitch = pitch_of(request, padded ? kSwizzleBytes : kVectorBytes);
  workspace = repacked_filter_bytes(request, pitch);
  cost = {request.device, {KernelKind::kRepackFilter, 0, static_cast<double>(workspace)}};
}

std::string FilterRoute::refusal(const Request& request) const {
  if (repacked && request.shape.groups > 1)
    return "TMA can't read this grouped filter as it lies; to_nhwc copies it first";
  if (workspace > std::size_t{1} << 31) return "the filter is too large to lay out again for TMA";
  if (workspace <= request.workspace_limit) return {};
  return fmt::format(
      "needs {} bytes of workspace to lay the filter out for TMA, but the limit is {}", workspace,
      request.workspace_limit);
}

Request FilterRoute::prepare(Request request, Steps& steps) const {
  if (workspace > 0) steps.push_back(repack_filter(request, pitch));
  return request;
}

TensorMapRecipe FilterRoute::map(const Request& prepared, int chunk_bytes) const {
  Shape shape = prepared.shape;
  shape.k *= shape.groups;
  TensorMapRecipe map =
      transposed ? start_map(prepared, shape.dest_channels(), kSwizzleBytes)
                 : start_map(prepared, padded ? pitch : shape.source_channels(), chunk_bytes);
  map.type = prepared.element().filter;
  add_axis(map, shape.taps(), shape.w_strides.spatial[0], 1);
  if (transposed) {
    add_axis(map, shape.source_channels(), shape.w_source_stride(),
             chunk_bytes / prepared.element_bytes());
  } else {
    add_axis(map, shape.dest_channels(), shape.w_dest_stride(), kBlockRows);
  }
  return map;
}

}  // namespace kiln::conv::hopper
