#include <fmt/format.h>

#include "conv/rewrite/rewrite.h"

// Any pair, as two convolutions with the tensor between them in the workspace.
namespace kiln::conv {
namespace {

std::size_t scratch_bytes(const Request& request) {
  return request.second->x->view.shape.product() * request.element_bytes();
}

std::string refusal(const Request& request) {
  const std::size_t needed = workspace_for(scratch_bytes(request));
  if (needed <= request.workspace_limit) return {};
  return fmt::format(
      "needs {} bytes of workspace for the tensor between the two, but the limit is {}", needed,
      request.workspace_limit);
}

std::vector<Request> halves(const Request& request) {
  return {request.first_half(), request.second_half()};
}

}  // namespace

extern const Rewrite kUnfused{.algorithm = {.name = "unfused",
                                            .serves = Serves::kPairs,
                                            .uses_tensor_cores = true,
                                            .takes_any_strides = true,
                                            .fuses = kFusesAll,
                                            .refusal = refusal},
                              .parts = halves,
                              .candidates = 6,
                              .scratch_bytes = scratch_bytes};

}  // namespace kiln::conv
