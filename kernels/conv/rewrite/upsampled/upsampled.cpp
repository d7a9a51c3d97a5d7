#include <fmt/format.h>

#include <utility>

#include "conv/launch/filter_copy.h"
#include "conv/rewrite/rewrite.h"
#include "conv/rewrite/upsampled/config.h"

// Upsampling by u and a filter of r taps are a transposed convolution of stride u with r + u - 1
// taps. For 2x and 3x3 that is 4/9 of the work. The data gradient likewise becomes a strided
// forward pass.
namespace kiln::conv {
namespace {

using device::kAxes, device::Shape;
using device::upsampled::Config, device::upsampled::kThreads;

int reach_of(const device::Axis& a) { return (a.filter - 1) * a.dilation; }

// The source's channels are innermost, with rows that TMA can read.
i64 pitch_of(const Request& request) {
  const Shape& shape = request.shape;
  return round_up<i64>(shape.transposed() ? shape.k : i64{shape.groups} * shape.c,
                       kVectorBytes / request.element_bytes());
}

Shape folded_shape(const Request& request) {
  Shape shape = request.shape;
  device::Extents& extents = shape.extents;
  shape.pass = shape.transposed() ? device::Pass::kForward : device::Pass::kBackwardData;
  shape.flip = false;
  std::swap(shape.c, shape.k);
  std::swap(extents.x, extents.y);
  std::swap(extents.x_strides, extents.y_strides);
  for (device::Axis& a : shape.axes)
    a = {device::upsampled::folded_taps(a), a.upsample, reach_of(a) - a.pad, a.dilation};
  shape.w_strides = packed_filter(shape, pitch_of(request));
  if (shape.transposed()) std::swap(shape.w_strides.outer, shape.w_strides.channel);
  return shape;
}

Operand folded_filter(const Request& request) {
  const Shape shape = folded_shape(request);
  const i64 rows = shape.transposed() ? shape.c : i64{shape.groups} * shape.k;
  return request.scratch("folded w", request.type, {rows, shape.taps(), pitch_of(request)});
}

std::size_t scratch_bytes(const Request& request) {
  return folded_filter(request).view.shape.product() * request.element_bytes();
}

std::string refusal(const Request& request) {
  const Shape& shape = request.shape;
  if (!request.is_fprop() || !shape.resamples())
    return "serves upsampling, in the forward pass and the data gradient";
  if (shape.padding != device::Padding::kZeros) return "needs zero padding";
  double elements = 1.0 * shape.groups * shape.c * shape.k;
  for (int axis = 0; axis < kAxes; ++axis) {
    const device::Axis& a = shape.axes[axis];
    if (a.stride != 1) return fmt::format("needs stride 1, not {}", a.stride);
    if (a.upsample > 1 && a.dilation > 1) return "needs no dilation on an axis that is upsampled";
    if (a.pad > reach_of(a) || shape.extents.y[axis] > shape.extents.x[axis] * a.upsample + a.pad)
      return "needs padding that is less than the filter's extent";
    elements *= 1.0 * a.filter + a.upsample - 1;
  }
  if (elements >= 0x1p30) return "counts the filter's elements in 30 bits";
  return workspace_refusal(request, scratch_bytes(request));
}

std::vector<Request> as_transposed(const Request& original) {
  Request request = original.after_scratch(scratch_bytes(original));
  request.shape = folded_shape(original);
  request.w = folded_filter(original);
  std::swap(request.x, request.y);
  make_regular(request);
  return {request};
}

Steps folding_steps(const Request& request) {
  const Shape& shape = request.shape;
  Request fold = filter_request(request, shape, *request.w, folded_filter(request));
  fold.epilogue.raw = true;
  for (int axis = 0; axis < kAxes; ++axis)
    fold.shape.axes[axis].upsample = shape.axes[axis].upsample;
  const Config config{folded_shape(request).w_strides};
  return {make_step(
      {"upsampled", "conv/rewrite/upsampled/kernel.cuh", initialiser(config)}, fold,
      {.grid = {ceil_div(shape.groups * shape.c * shape.k, kThreads)}, .block = {kThreads}},
      device::Params{})};
}

Cost folding_cost(const Request& request) {
  return {request.device,
          {KernelKind::kRepackFilter, 0, static_cast<double>(scratch_bytes(request))}};
}

}  // namespace

extern const Rewrite kUpsampled{.algorithm = {.name = "upsampled",
                                              .uses_tensor_cores = true,
                                              .fuses = kFusesAll,
                                              .refusal = refusal},
                                .parts = as_transposed,
                                .scratch_bytes = scratch_bytes,
                                .before = {folding_steps, folding_cost}};

}  // namespace kiln::conv
