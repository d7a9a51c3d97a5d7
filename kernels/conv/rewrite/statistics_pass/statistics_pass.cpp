#include "conv/launch/elementwise.h"
#include "conv/launch/statistics.h"
#include "conv/rewrite/rewrite.h"

// Statistics, from a pass over the output. With a small output or no workspace, the kernel that
// merges Moments reads the output itself.
namespace kiln::conv {
namespace {

// A request's pass, and how it is cut up.
struct Gathering {
  explicit Gathering(const Request& request);
  [[nodiscard]] Cost cost(const Request& request) const;

  Request pass;
  Mapping mapping;
  int slices = 0;
  i64 slots = 0;  // none if there is no pass
};

Gathering::Gathering(const Request& request) {
  constexpr int kMostSteps = 256;  // for PivotedSums
  constexpr int kMostVector = 8;   // for the shared memory in which its channels' Moments merge
  const Activations output = Activations::output(request);
  if (!elementwise_refusal(request, output.channels, output.pixels()).empty()) return;
  pass = elementwise_request(request, output, output);
  pass.out = *pass.x;  // it is only read
  mapping = map_elements(pass, kMostVector);
  slices = count_slices(pass, mapping, kMostSteps);
  slots = slices * (request.statistics->config.per_image ? 1 : request.shape.extents.batch);
  const bool reads_well = output.strides.channel == 1 || output.channels == 1;
  if (!workspace_refusal(request, moments_bytes(request, slots)).empty() ||
      (!request.runtime_shapes && reads_well && merge_cost(request, 0).us() < cost(request).us())) {
    slots = 0;
  }
}

Cost Gathering::cost(const Request& request) const {
  if (slots == 0) return merge_cost(request, 0);
  return elementwise_cost(pass, mapping.vector, pass.bytes_moved() / 2) +
         merge_cost(request, slots);
}

std::size_t scratch_bytes(const Request& request) {
  return moments_bytes(request, Gathering(request).slots);
}

std::string refusal(const Request& request) {
  return request.statistics ? "" : "serves statistics";
}

std::vector<Request> without_statistics(const Request& original) {
  Request request = original.after_scratch(scratch_bytes(original));
  request.statistics.reset();
  request.keeps_source = true;
  return {request};
}

Steps gathering_steps(const Request& request) {
  if (request.shape.extents.batch == 0) return {};
  const Gathering gathering(request);
  Steps steps;
  if (gathering.slots > 0) {
    steps.push_back(
        elementwise_step("statistics_pass", gathering.pass, gathering.mapping, gathering.slices));
    bind_moments(steps.back(), request, gathering.slots);
  }
  steps.push_back(merge_step(request, gathering.slots));
  return steps;
}

Cost gathering_cost(const Request& request) { return Gathering(request).cost(request); }

}  // namespace

extern const Rewrite kStatisticsPass{.algorithm = {.name = "statistics_pass",
                                                   .serves = Serves::kBoth,
                                                   .uses_tensor_cores = true,
                                                   .takes_any_strides = true,
                                                   .takes_8_bit = true,
                                                   .fuses = kFusesAll,
                                                   .refusal = refusal},
                                     .parts = without_statistics,
                                     .scratch_bytes = scratch_bytes,
                                     .after = {gathering_steps, gathering_cost}};

}  // namespace kiln::conv
