#include "conv/launch/elementwise.h"
#include "conv/rewrite/rewrite.h"

// A norm's backward, as a pass that writes the raw tensor's gradient for the convolution to read.
namespace kiln::conv {
namespace {

bool gradient_is_x(const Request& request) { return request.shape.pass == device::Pass::kForward; }

Activations gradient_of(const Request& request) {
  if (request.is_fprop()) return Activations::source(request);
  const device::Shape& shape = request.shape;
  return {*request.y, shape.groups * shape.k, std::to_array(shape.extents.y),
          shape.extents.y_strides};
}

std::string refusal(const Request& request) {
  if (!request.norm_backward) return "serves a norm's backward";
  if (request.shape.extents.batch == 0) return "";
  const Activations gradient = gradient_of(request);
  return elementwise_refusal(request, gradient.channels, gradient.pixels());
}

std::vector<Request> of_raw_gradient(const Request& original) {
  Request request = original;
  Operand source = original.norm_backward->raw_gradient;
  source.view.role = Role::kInput;
  (gradient_is_x(request) ? request.x : request.y) = source;
  request.norm_backward.reset();
  return {request};
}

Request pass_of(const Request& request) {
  const Activations gradient = gradient_of(request);
  Request pass = elementwise_request(request, gradient, gradient);
  pass.out = request.norm_backward->raw_gradient;
  pass.norm_backward = request.norm_backward;
  return pass;
}

Steps backward_steps(const Request& request) {
  using device::Params;
  constexpr int kSteps = 4 * device::elementwise::kBatch;  // which repays loading the coefficients
  if (request.shape.extents.batch == 0) return {};
  const Request pass = pass_of(request);
  const Mapping mapping = map_elements(pass);
  Step step =
      elementwise_step("norm_backward_pass", pass, mapping, count_slices(pass, mapping, kSteps));
  const NormBackwardPart& part = *request.norm_backward;
  step.bind(part.raw, offsetof(Params, raw));
  step.bind(part.mean, offsetof(Params, raw_mean));
  step.bind(part.p, offsetof(Params, a));
  step.bind(part.q, offsetof(Params, scale));
  step.bind(part.r, offsetof(Params, b));
  return {step};
}

Cost backward_cost(const Request& request) {
  const Request pass = pass_of(request);
  const auto bytes = static_cast<double>(gradient_of(request).bytes());
  return elementwise_cost(pass, map_elements(pass).vector, 3 * bytes);
}

}  // namespace

extern const Rewrite kNormBackwardPass{.algorithm = {.name = "norm_backward_pass",
                                                     .uses_tensor_cores = true,
                                                     .takes_any_strides = true,
                                                     .fuses = {true, true, true, true, true, true},
                                                     .refusal = refusal},
                                       .parts = of_raw_gradient,
                                       .before = {backward_steps, backward_cost}};

}  // namespace kiln::conv
