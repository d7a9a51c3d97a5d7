#include <fmt/format.h>

#include "conv/cost/model.h"
#include "conv/problem/layout.h"
#include "conv/problem/refusals.h"
#include "conv/rewrite/rewrite.h"
#include "conv/rewrite/to_nhwc/config.h"

// A 16-bit NCHW filter gradient, as that of NHWC copies in the workspace. TMA can then load both
// operands, which pays for the copies where rows are unaligned or channels are many.
namespace kiln::conv {
namespace {

namespace to_nhwc = device::to_nhwc;

struct NhwcCopy {
  Operand operand;
  device::Strides strides;
  i64 tiles = 0;  // none if the tensor is NHWC already
  std::size_t bytes = 0;
};

NhwcCopy copy_of(const Request& request, std::string_view name, i64 channels,
                 const i64 (&sizes)[device::kAxes], const device::Strides& strides) {
  const i64 batch = request.shape.extents.batch, pitch = round_up<i64>(channels, to_nhwc::kVector);
  const i64 row = pitch * sizes[0], plane = row * sizes[1], image = plane * sizes[2];
  NhwcCopy copy{request.scratch(name, request.type, {batch, image}),
                {image, 1, {pitch, row, plane}}};
  if (strides.channel == 1) return copy;
  copy.tiles = to_nhwc::count_tiles(batch, sizes, channels);
  copy.bytes = round_up<std::size_t>(batch * image * request.element_bytes(), kWorkspaceAlignment);
  return copy;
}

std::pair<NhwcCopy, NhwcCopy> copies_of(const Request& request) {
  const device::Shape& shape = request.shape;
  const device::Extents& extents = shape.extents;
  const NhwcCopy x =
      copy_of(request, "x as NHWC", i64{shape.groups} * shape.c, extents.x, extents.x_strides);
  NhwcCopy dy =
      copy_of(request, "dy as NHWC", i64{shape.groups} * shape.k, extents.y, extents.y_strides);
  dy.operand.offset += x.bytes;
  return {x, dy};
}

std::size_t copied_bytes(const Request& request) {
  const auto [x, dy] = copies_of(request);
  return x.bytes + dy.bytes;
}

std::string refusal(const Request& request) {
  const device::Shape& shape = request.shape;
  if (shape.pass != device::Pass::kBackwardFilter) return "serves the filter gradient";
  if (std::string why = sm90_refusal(request); !why.empty()) return why;
  if (!request.element().transposes) return "needs f16 or bf16";
  if (request.runtime_shapes) return "needs sizes that are compiled in";
  if (shape.c < kFewChannels || shape.k < kFewChannels)
    return fmt::format("needs {} channels or more in a group", kFewChannels);
  if (shape.extents.x_strides.channel == 1 && shape.extents.y_strides.channel == 1)
    return "needs x or dy channels-first";
  const i64 x = request.x->view.shape.product(), dy = request.y->view.shape.product();
  if (x == 0 || dy == 0) return "has nothing to sum";
  if (std::max(x, dy) >= i64{1} << 34) return "counts pixels in 30 bits";
  return workspace_refusal(request, copied_bytes(request));
}

std::vector<Request> of_copies(const Request& original) {
  const auto [x, dy] = copies_of(original);
  Request request = original;
  device::Extents& extents = request.shape.extents;
  if (x.tiles > 0) std::tie(request.x, extents.x_strides) = std::tie(x.operand, x.strides);
  if (x.tiles > 0) request.prologue.reset();  // the copy has applied it
  if (dy.tiles > 0) std::tie(request.y, extents.y_strides) = std::tie(dy.operand, dy.strides);
  return {request.after_scratch(x.bytes + dy.bytes)};
}

Steps copying_steps(const Request& original) {
  using to_nhwc::Config, to_nhwc::kSide, to_nhwc::kThreads, to_nhwc::kVector;
  const auto [x, dy] = copies_of(original);
  Request request = original;
  request.out = x.tiles > 0 ? x.operand : dy.operand;
  request.z.reset();
  Step step = make_step(
      {"to_nhwc", "conv/rewrite/to_nhwc/kernel.cuh", initialiser(Config{x.tiles > 0})}, request,
      {.grid = {x.tiles + dy.tiles},
       .block = {kThreads},
       .shared = kSide * (kSide + kVector) * request.element_bytes()},
      to_nhwc::Params{{.extents = request.shape.extents}});
  if (dy.tiles > 0) step.bind(dy.operand, offsetof(to_nhwc::Params, dy_copy));
  return {step};
}

// The part's rows are channels, so it writes an NCHW filter a sector for every element or two.
Cost copying_cost(const Request& request) {
  const bool scatters = request.shape.w_strides.channel != 1;
  const auto elements = static_cast<double>(request.out.view.shape.product());
  return {request.device,
          {KernelKind::kToNhwc, 0,
           2 * static_cast<double>(copied_bytes(request)) + (scatters ? 16 * elements : 0)}};
}

}  // namespace

extern const Rewrite kToNhwc{
    .algorithm = {.name = "to_nhwc", .uses_tensor_cores = true, .refusal = refusal},
    .parts = of_copies,
    .scratch_bytes = copied_bytes,
    .before = {copying_steps, copying_cost}};

}  // namespace kiln::conv
