#include <fmt/format.h>

#include "conv/problem/layout.h"
#include "conv/rewrite/rewrite.h"

// A few input channels, as the planes of a single one. That makes a depthwise layer, whose kernel
// reuses each value from registers where an implicit GEMM would gather it again for every tap.
namespace kiln::conv {
namespace {

std::string refusal(const Request& request) {
  const device::Shape& shape = request.shape;
  if (shape.pass == device::Pass::kBackwardBias) return "doesn't serve the bias gradient";
  if (request.type != DataType::kF32 || request.tf32) return "serves strict f32";
  if (shape.c == 1 || shape.c >= kFewChannels)
    return fmt::format("takes 2 to {} input channels in a group, not {}", kFewChannels - 1,
                       shape.c);
  if (shape.rank == device::kAxes || shape.taps() == 1 || shape.flip)
    return "needs a 1-D or 2-D filter of several taps, and no flip";
  if (shape.transposed() && (request.bias || request.scale || request.z))
    return "takes no bias, scale or residual in the data gradient";
  return {};
}

std::vector<Request> as_planes(const Request& original) {
  Request request = original;
  stack_channels(request.shape);
  make_regular(request);
  return {request};
}

}  // namespace

extern const Rewrite kStacked{.algorithm = {.name = "stacked", .refusal = refusal},
                              .parts = as_planes,
                              .target = "depthwise"};

}  // namespace kiln::conv
