#include "conv/launch/elementwise.h"
#include "conv/launch/statistics.h"
#include "conv/rewrite/rewrite.h"

// The derivative and its sums, as a pass over the output. With no workspace, the kernel that merges
// the sums reads the output itself.
namespace kiln::conv {
namespace {

// A request's pass, and how it is cut up.
struct Sweep {
  explicit Sweep(const Request& request);

  std::optional<Request> pass;  // none if it would have nothing to do
  Mapping mapping;
  int slices = 0;
  i64 slots = 0;  // none if the pass leaves no sums
};

Sweep::Sweep(const Request& request) {
  constexpr int kSteps = 4 * device::elementwise::kBatch, kStepsWithSums = 64;
  if (request.shape.extents.batch == 0) return;
  const Activations output = Activations::output(request);
  pass = elementwise_request(request, output, output);
  mapping = map_elements(*pass);
  slices = count_slices(*pass, mapping, request.sums_pixels() ? kStepsWithSums : kSteps);
  slots = slices * (request.sums_each_image() ? 1 : request.shape.extents.batch);

  DerivativePart part = *request.derivative;
  if (!request.sums_pixels() ||
      !workspace_refusal(request, moments_bytes(request, slots)).empty()) {
    slots = 0;
    part.config.norm_groups = 0;
    part.config.bias_gradient = false;
  }
  pass->derivative = part;
  if (part.config.multiplies()) {
    pass->out.view.role = Role::kInout;
  } else if (slots > 0) {
    pass->out = *pass->x;  // it is only read
  } else {
    pass.reset();
  }
}

std::size_t scratch_bytes(const Request& request) {
  return moments_bytes(request, Sweep(request).slots);
}

std::string refusal(const Request& request) {
  if (!request.derivative) return "serves a derivative";
  if (request.shape.extents.batch == 0) return "";
  const Activations output = Activations::output(request);
  return elementwise_refusal(request, output.channels, output.pixels());
}

std::vector<Request> without_derivative(const Request& original) {
  Request request = original.after_scratch(scratch_bytes(original));
  request.derivative.reset();
  request.keeps_source = true;
  return {request};
}

Steps sweeping_steps(const Request& request) {
  const Sweep sweep(request);
  Steps steps;
  if (sweep.pass)
    steps.push_back(elementwise_step("derivative_pass", *sweep.pass, sweep.mapping, sweep.slices));
  if (sweep.slots > 0) bind_moments(steps.back(), request, sweep.slots);
  if (request.sums_pixels()) steps.push_back(merge_step(request, sweep.slots));
  return steps;
}

Cost sweeping_cost(const Request& request) {
  const Sweep sweep(request);
  Cost cost = request.sums_pixels() ? merge_cost(request, sweep.slots) : Cost{};
  if (sweep.pass)
    cost += elementwise_cost(*sweep.pass, sweep.mapping.vector, sweep.pass->bytes_moved());
  return cost;
}

}  // namespace

extern const Rewrite kDerivativePass{.algorithm = {.name = "derivative_pass",
                                                   .uses_tensor_cores = true,
                                                   .takes_any_strides = true,
                                                   .fuses = kFusesAll,
                                                   .refusal = refusal},
                                     .parts = without_derivative,
                                     .scratch_bytes = scratch_bytes,
                                     .after = {sweeping_steps, sweeping_cost}};

}  // namespace kiln::conv
