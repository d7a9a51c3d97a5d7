#include <algorithm>
#include <utility>

#include "conv/problem/layout.h"
#include "conv/rewrite/packed/packed.h"

// A layer that is one matrix product, as the pointwise channels-last layer with the same matrices.
//
//   - A filter as large as its image, as in the embedding of patches that are already cut. Image
//     and filter are then vectors.
//   - The TF32 data gradient of one channels-first image, by a 1x1 filter. Both inputs have the
//     reduction across their rows, and only a filter gradient's kernel transposes TF32 in passing.
//     Where the filter is the largest tensor, any batch is copied to one such image.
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

bool is_tf32_pointwise_gradient(const Request& request) {
  const Shape& shape = request.shape;
  return request.tf32 && shape.transposed() && is_pointwise(shape) && shape.groups == 1 &&
         shape.w_strides.channel == 1 && shape.y_pixels() > 1 && shape.y_pixels() <= 1 << 30;
}

bool is_gradient_of_one_image(const Request& request) {
  const Shape& shape = request.shape;
  const device::Extents& e = shape.extents;
  // A filter gradient has no epilogue, and is as large as its buffer.
  if (request.epilogue.activation != device::Activation::kIdentity || request.bias ||
      request.scale || request.z || request.out.view.shape.product() != shape.c * shape.y_pixels())
    return false;
  return is_tf32_pointwise_gradient(request) && e.batch == 1 &&
         has_contiguous_planes(e.x_strides, e.x) && has_contiguous_planes(e.y_strides, e.y);
}

bool joins_images(const Request& request) {
  const Shape& shape = request.shape;
  return is_tf32_pointwise_gradient(request) && shape.y_pixels() < std::min(shape.c, shape.k) &&
         !is_gradient_of_one_image(request) && packing_refusal(request).empty() &&
         request.y->id != kWorkspace && request.w->id != kWorkspace;
}

// The image ends with the zeros that fill up its copy's rows.
Restatement joined(const Request& request) {
  Restatement result{.names = {"dx as one image", "", "dy as one image"}, .shape = request.shape};
  if (!joins_images(request)) return result;
  device::Extents& extents = result.shape.extents;
  result.x = result.y = Arrangement::of(extents.y);
  result.x->along = result.y->along = Along::kBatch;
  const i64 pixels = round_up<i64>(request.shape.y_pixels(), kVectorBytes / sizeof(float));
  extents = {.batch = 1, .x = {pixels, 1, 1}, .y = {pixels, 1, 1}};
  return result;
}

std::string refusal(const Request& request) {
  const Shape& shape = request.shape;
  if (shape.pass == device::Pass::kBackwardBias) return "doesn't serve the bias gradient";
  if (request.runtime_shapes) return "needs sizes that are compiled in";
  if (joins_images(request)) return of_packed<joined, &Packed::refusal>(request);
  if (is_gradient_of_one_image(request)) return {};
  if (is_tf32_pointwise_gradient(request))
    return "needs fewer pixels than both C and K, or one channels-first image with no epilogue";
  if (shape.transposed() && (request.bias || request.scale || request.z))
    return "takes no bias, scale or residual in this data gradient";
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
  return {};
}

// The rows of dy and of the filter become the pixels of x and of dy.
Request as_filter_gradient(Request request) {
  const Shape old = request.shape;
  const auto rows = [](i64 pitch) { return Strides{.channel = 1, .spatial = {pitch}}; };
  request.shape = {.pass = device::Pass::kBackwardFilter, .rank = 1};
  Shape& shape = request.shape;
  shape.c = static_cast<int>(old.y_pixels());
  shape.k = old.c;
  shape.w_strides = {.outer = old.extents.x_strides.channel, .channel = 1};
  shape.extents = {.batch = 1,
                   .x = {old.k, 1, 1},
                   .y = {old.k, 1, 1},
                   .x_strides = rows(old.extents.y_strides.channel),
                   .y_strides = rows(old.w_strides.outer)};
  request.x = request.y;
  request.y = std::exchange(request.w, std::nullopt);
  make_regular(request);
  return request;
}

std::vector<Request> as_pointwise(const Request& original) {
  if (joins_images(original))
    return {as_filter_gradient(of_packed<joined, &Packed::part>(original))};
  if (is_gradient_of_one_image(original)) return {as_filter_gradient(original)};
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

extern const Rewrite kMatmul{
    .algorithm = {.name = "matmul",
                  .uses_tensor_cores = true,
                  .takes_8_bit = true,
                  .refusal = refusal},
    .parts = as_pointwise,
    .scratch_bytes = of_packed<joined, &Packed::scratch_bytes>,
    .before = {of_packed<joined, &Packed::pack>, of_packed<joined, &Packed::pack_cost>},
    .after = {of_packed<joined, &Packed::unpack>, of_packed<joined, &Packed::unpack_cost>}};

}  // namespace kiln::conv
