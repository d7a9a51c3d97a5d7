#include "conv/launch/elementwise.h"
#include "conv/rewrite/rewrite.h"

// The prologue, upsampling and padding, as a pass that copies the source to the workspace. Padding
// with zeros is left to the convolution, and a data gradient's resampling to `gathered`.
namespace kiln::conv {
namespace {

bool resamples_source(const Request& request) {
  return request.shape.resamples() && !request.shape.transposed();
}

std::array<i64, device::kAxes> copied_sizes(const Request& request) {
  return resamples_source(request) ? resampled_sizes(request.shape)
                                   : Activations::source(request).sizes;
}

Activations copy_of(const Request& request) {
  return Activations::scratch(request, "source", request.type, Activations::source(request),
                              copied_sizes(request));
}

std::size_t scratch_bytes(const Request& request) { return copy_of(request).bytes(); }

std::string refusal(const Request& request) {
  if (!request.prologue && !resamples_source(request))
    return "serves a prologue, padding other than zeros, and upsampling";
  if (request.keeps_source) return "comes before the passes over the output";
  const int channels = Activations::source(request).channels;
  const double pixels = Activations{.sizes = copied_sizes(request)}.pixels();
  if (std::string why = elementwise_refusal(request, channels, pixels); !why.empty()) return why;
  return workspace_refusal(request, scratch_bytes(request));
}

std::vector<Request> of_copy(const Request& original) {
  const Activations copy = copy_of(original);
  Request request = original.after_scratch(copy.bytes());
  request.prologue.reset();
  if (request.shape.transposed()) {
    request.y = copy.operand;
    copy.put_as_y(request);
  } else {
    request.x = copy.operand;
    copy.put_as_x(request);
    drop_resampling(request.shape);
  }
  return {request};
}

Request pass_of(const Request& request) {
  Request pass = elementwise_request(request, Activations::source(request), copy_of(request));
  pass.prologue = request.prologue;
  if (!resamples_source(request)) return pass;
  const device::Shape& shape = request.shape;
  pass.shape.padding = shape.padding;
  for (int axis = 0; axis < device::kAxes; ++axis) {
    pass.shape.axes[axis].upsample = shape.axes[axis].upsample;
    if (shape.padding != device::Padding::kZeros) pass.shape.axes[axis].pad = shape.axes[axis].pad;
  }
  return pass;
}

Steps copying_steps(const Request& request) {
  constexpr int kSteps = 4 * device::elementwise::kBatch;  // which repays loading a and b
  const Request pass = pass_of(request);
  const Mapping mapping = map_elements(pass);
  return {elementwise_step("source_pass", pass, mapping, count_slices(pass, mapping, kSteps))};
}

Cost copying_cost(const Request& request) {
  const Request pass = pass_of(request);
  return elementwise_cost(pass, map_elements(pass).vector, pass.bytes_moved());
}

}  // namespace

extern const Rewrite kSourcePass{.algorithm = {.name = "source_pass",
                                               .serves = Serves::kBoth,
                                               .uses_tensor_cores = true,
                                               .takes_8_bit = true,
                                               .fuses = kFusesAll,
                                               .refusal = refusal},
                                 .parts = of_copy,
                                 .scratch_bytes = scratch_bytes,
                                 .before = {copying_steps, copying_cost}};

}  // namespace kiln::conv
