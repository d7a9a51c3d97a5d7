#include "conv/launch/elementwise.h"
#include "conv/rewrite/rewrite.h"

// The data gradient of padding and upsampling. That of the resampled x goes to the workspace,
// unrounded, and a pass adds up each pixel's places.
namespace kiln::conv {
namespace {

Activations places_of(const Request& request) {
  return Activations::scratch(request, "resampled dx", request.element().accumulator,
                              Activations::output(request), resampled_sizes(request.shape));
}

std::size_t scratch_bytes(const Request& request) { return places_of(request).bytes(); }

std::string refusal(const Request& request) {
  if (!request.shape.transposed() || !request.shape.resamples())
    return "serves the data gradient of padding other than zeros, and of upsampling";
  const int channels = Activations::output(request).channels;
  for (const auto& sizes : {Activations::output(request).sizes, resampled_sizes(request.shape)}) {
    const double pixels = Activations{.sizes = sizes}.pixels();
    if (std::string why = elementwise_refusal(request, channels, pixels); !why.empty()) return why;
  }
  return workspace_refusal(request, scratch_bytes(request));
}

std::vector<Request> at_places(const Request& original) {
  const Activations places = places_of(original);
  Request request = original.after_scratch(places.bytes());
  request.out = places.operand;
  request.epilogue = {.raw = true};
  request.expression.clear();
  request.z = request.bias = request.scale = std::nullopt;
  places.put_as_x(request);
  request.shape.extents.z_strides = places.strides;
  drop_resampling(request.shape);
  return {request};
}

Request pass_of(const Request& original) {
  const Activations places = places_of(original);
  Request pass = original;
  device::Shape& shape = pass.shape;
  pass.type = places.operand.view.type;
  pass.tf32 = false;
  pass.y = places.operand;
  pass.w.reset();
  pass.prologue.reset();
  places.put_as_y(pass);
  shape.c = shape.k = places.channels;
  shape.groups = 1;
  shape.w_strides = {};
  for (device::Axis& axis : shape.axes)
    axis = {.pad = shape.padding == device::Padding::kZeros ? 0 : axis.pad,
            .upsample = axis.upsample};
  return pass;
}

Steps gathering_steps(const Request& request) {
  const Request pass = pass_of(request);
  const Mapping mapping = map_elements(pass);
  const int slices = count_slices(pass, mapping, device::elementwise::kBatch);
  return {elementwise_step("gathered", pass, mapping, slices)};
}

Cost gathering_cost(const Request& request) {
  const Request pass = pass_of(request);
  return elementwise_cost(pass, map_elements(pass).vector, pass.bytes_moved());
}

}  // namespace

extern const Rewrite kGathered{.algorithm = {.name = "gathered",
                                             .uses_tensor_cores = true,
                                             .takes_8_bit = true,
                                             .fuses = {.prologue = true, .resampling = true},
                                             .refusal = refusal},
                               .parts = at_places,
                               .scratch_bytes = scratch_bytes,
                               .after = {gathering_steps, gathering_cost}};

}  // namespace kiln::conv
