#include <bit>

#include "conv/launch/elementwise.h"
#include "conv/problem/layout.h"
#include "conv/rewrite/norm_pass/config.h"
#include "conv/rewrite/rewrite.h"

// The channel norm, as a pass over the output.
namespace kiln::conv {
namespace {

using device::norm_pass::Config, device::norm_pass::kMostHeld, device::norm_pass::kThreads;

std::string refusal(const Request& request) {
  return request.channel_norm ? "" : "serves a channel norm";
}

std::vector<Request> without_norm(const Request& original) {
  Request request = original;
  request.channel_norm.reset();
  request.keeps_source = true;
  return {request};
}

Request pass_of(const Request& request) {
  const Activations output = Activations::output(request);
  Request pass = elementwise_request(request, output, output);
  pass.channel_norm = request.channel_norm;
  pass.out = request.channel_norm->normalized.value_or(request.out);
  if (!request.channel_norm->normalized) pass.out.view.role = Role::kInout;
  return pass;
}

Config configure(const Request& pass) {
  const device::Shape& shape = pass.shape;
  const device::Strides& strides = shape.extents.y_strides;
  Config config{.vector = channel_vector(pass, strides, shape.k, pass.type),
                .flat = !pass.runtime_shapes && is_flat(strides, shape.extents.y),
                .wide = pass.any_strides || shape.y_pixels() >= 1 << 30};
  // Channels-first, neighbouring threads are better spent on neighbouring pixels.
  const int most = pass.any_strides || strides.channel == 1 ? 32 : 4;
  const int vectors = shape.k / config.vector;
  const int wanted = std::max(ceil_div(vectors, kMostHeld), std::min(vectors, 4));
  config.lanes = static_cast<int>(std::bit_ceil<unsigned>(std::min(wanted, most)));
  return config;
}

Steps norm_steps(const Request& request) {
  constexpr i64 kBlocksPerSm = 16;
  const Request pass = pass_of(request);
  const Config config = configure(pass);
  const i64 blocks = std::min(ceil_div<i64>(pass.shape.y_pixels(), kThreads / config.lanes),
                              kBlocksPerSm * pass.device.sm_count);
  if (blocks == 0) return {};
  return {make_step({"norm_pass", "conv/rewrite/norm_pass/kernel.cuh", initialiser(config)}, pass,
                    {.grid = {blocks}, .block = {kThreads}},
                    device::Params{.extents = pass.shape.extents})};
}

Cost norm_cost(const Request& request) {
  const Request pass = pass_of(request);
  const auto bytes = static_cast<double>(Activations::output(request).bytes());
  return elementwise_cost(pass, configure(pass).vector, 2 * bytes);
}

}  // namespace

extern const Rewrite kNormPass{
    .algorithm = {.name = "norm_pass",
                  .serves = Serves::kBoth,
                  .uses_tensor_cores = true,
                  .takes_any_strides = true,
                  .takes_8_bit = true,
                  .fuses = {.prologue = true, .resampling = true, .channel_norm = true},
                  .refusal = refusal},
    .parts = without_norm,
    .after = {norm_steps, norm_cost}};

}  // namespace kiln::conv
