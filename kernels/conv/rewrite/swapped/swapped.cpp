#include <fmt/format.h>

#include <utility>

#include "conv/cost/model.h"
#include "conv/launch/filter_copy.h"
#include "conv/problem/layout.h"
#include "conv/rewrite/rewrite.h"
#include "conv/rewrite/swapped/config.h"

// The filter gradient of a head. At stride 1, x and dy can trade places if the filter is flipped
// and transposed. That gives the gradient of a stem, whose few channels share MMAs by taps. Its
// result goes to the workspace, and a small kernel turns it back.
namespace kiln::conv {
namespace {

using device::kAxes;
using device::Shape;

int reach_of(const device::Axis& a) { return (a.filter - 1) * a.dilation; }

Operand sums_of(const Request& request) {
  return request.scratch("swapped sums", DataType::kF32, {request.out.view.shape.product()});
}

std::size_t scratch_bytes(const Request& request) {
  return request.out.view.shape.product() * sizeof(float);
}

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
  if (request.real_type() != DataType::kF32)
    return fmt::format("accumulates in f32, so doesn't take {}", to_string(request.type));
  if (request.out.view.shape.product() > 1 << 30) return "counts the filter's elements in 30 bits";
  return workspace_refusal(request, scratch_bytes(request));
}

std::vector<Request> as_stem(const Request& original) {
  Request request = original.after_scratch(scratch_bytes(original));
  Shape& shape = request.shape;
  request.out = sums_of(original);
  request.epilogue = {.raw = true};

  std::swap(request.x, request.y);
  std::swap(shape.c, shape.k);
  std::swap(shape.extents.x, shape.extents.y);
  std::swap(shape.extents.x_strides, shape.extents.y_strides);
  shape.w_strides = packed_filter(shape, shape.c);
  for (device::Axis& a : shape.axes) a.pad = reach_of(a) - a.pad;
  make_regular(request);
  return {request};
}

Steps finishing_steps(const Request& request) {
  using device::swapped::Params;
  constexpr int kThreads = device::swapped::Config{}.threads;
  Step step = make_step(
      {"swapped", "conv/rewrite/swapped/kernel.cuh", "{}"}, request,
      {.grid = {ceil_div<i64>(request.out.view.shape.product(), kThreads)}, .block = {kThreads}},
      Params{{.extents = request.shape.extents}});
  step.bind(sums_of(request), offsetof(Params, sums));
  return {step};
}

Cost finishing_cost(const Request& request) {
  return {request.device, {KernelKind::kFinishSwapped}};
}

}  // namespace

extern const Rewrite kSwapped{
    .algorithm = {.name = "swapped", .uses_tensor_cores = true, .refusal = refusal},
    .parts = as_stem,
    .scratch_bytes = scratch_bytes,
    .after = {finishing_steps, finishing_cost},
    .repairs = true};

}  // namespace kiln::conv
