#include "conv/step.h"

#include <algorithm>

namespace kiln::conv {

void Step::add_map(const Operand& operand, std::size_t offset, const TensorMapRecipe& recipe) {
  const auto found =
      std::ranges::find(operands, operand.view.name, [](const Operand& o) { return o.view.name; });
  uses.push_back({static_cast<std::size_t>(found - operands.begin()), offset, recipe});
}

Step make_step(const KernelTemplate& kernel, const Request& request, Geometry geometry,
               std::span<const std::byte> params) {
  using device::Params;
  geometry.dependent = true;
  Step step{.kernel = instantiate(kernel, request),
            .geometry = geometry,
            .params = {params.begin(), params.end()},
            .operands = {request.out},
            .uses = {{0, offsetof(Params, out)}}};
  const auto bind = [&](const std::optional<Operand>& operand, std::size_t offset) {
    if (!operand) return;
    step.uses.push_back({step.operands.size(), offset});
    step.operands.push_back(*operand);
  };
  bind(request.x, offsetof(Params, x));
  bind(request.w, offsetof(Params, w));
  bind(request.y, offsetof(Params, y));
  bind(request.z, offsetof(Params, z));
  bind(request.bias, offsetof(Params, bias));
  bind(request.scale, offsetof(Params, scale));
  if (!request.z) step.uses.push_back({0, offsetof(Params, z)});
  return step;
}

std::size_t workspace_of(const Steps& steps) {
  std::size_t bytes = 0;
  for (const Step& step : steps) {
    for (const auto& [id, view] : step.operands) {
      if (id == kWorkspace) bytes = std::max(bytes, view.shape.product() * size_of(view.type));
    }
  }
  return workspace_for(bytes);
}

}  // namespace kiln::conv
