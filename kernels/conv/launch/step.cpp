#include "conv/launch/step.h"

#include <algorithm>

namespace kiln::conv {

namespace {

using device::Params;

void bind_inputs(Step& step, const Request& request, std::size_t base) {
  const auto bind = [&](const std::optional<Operand>& operand, std::size_t offset) {
    if (operand) step.bind(*operand, base + offset);
  };
  bind(request.x, offsetof(Params, x));
  bind(request.w, offsetof(Params, w));
  bind(request.y, offsetof(Params, y));
  bind(request.z, offsetof(Params, z));
  bind(request.bias, offsetof(Params, bias));
  bind(request.scale, offsetof(Params, scale));
  const device::EpilogueConfig& epilogue = request.epilogue;
  if (epilogue.source_scale) bind(request.scales.source, offsetof(Params, source_scale));
  if (epilogue.filter_scale != device::FilterScale::kNone)
    bind(request.scales.filter, offsetof(Params, filter_scale));
  if (epilogue.residual_scale) bind(request.scales.residual, offsetof(Params, residual_scale));
  if (epilogue.output_scale) bind(request.scales.output, offsetof(Params, output_scale));
  if (epilogue.amax) {
    Operand amax = *request.scales.amax;
    amax.view.role = Role::kInout;
    step.bind(amax, base + offsetof(Params, amax));
  }
  if (const auto& prologue = request.prologue) {
    bind(prologue->a, offsetof(Params, a));
    bind(prologue->b, offsetof(Params, b));
  }
  if (const auto& norm = request.channel_norm; norm && !request.second) {
    bind(norm->normalized.value_or(request.out), offsetof(Params, normalized));
    bind(norm->weight, offsetof(Params, norm_weight));
    bind(norm->bias, offsetof(Params, norm_bias));
  }
  if (const auto& derivative = request.derivative) {
    bind(derivative->raw, offsetof(Params, raw));
    bind(derivative->activated, offsetof(Params, activated));
    bind(derivative->a, offsetof(Params, raw_a));
    bind(derivative->b, offsetof(Params, raw_b));
    bind(derivative->mean, offsetof(Params, raw_mean));
  }
  step.scalars.at(request.is_second ? 1 : 0) = base + offsetof(Params, scalars);
}

}  // namespace

void Step::bind(const Operand& operand, std::size_t offset,
                const std::optional<TensorMapRecipe>& map) {
  const auto found =
      std::ranges::find(operands, operand.view.name, [](const Operand& o) { return o.view.name; });
  uses.push_back({static_cast<std::size_t>(found - operands.begin()), offset, map});
  if (found == operands.end()) operands.push_back(operand);
}

Step make_step(const KernelTemplate& kernel, const Request& request, Geometry geometry,
               std::span<const std::byte> params) {
  geometry.dependent = true;
  Step step{.kernel = instantiate(kernel, request),
            .geometry = geometry,
            .params = {params.begin(), params.end()}};
  const std::size_t last = request.second ? params.size() / 2 : 0;
  step.bind(request.out, last + offsetof(Params, out));
  const Request& stored = request.second ? *request.second : request;
  step.output_is_z = !stored.z && !stored.epilogue.raw;
  if (!stored.z) step.bind(request.out, last + offsetof(Params, z));
  bind_inputs(step, request, 0);
  if (request.second) {
    Request second = request.second_half();
    second.x.reset();  // it never leaves the chip
    bind_inputs(step, second, last);
  }
  return step;
}

std::size_t workspace_of(const Steps& steps) {
  std::size_t bytes = 0;
  for (const Step& step : steps) {
    for (const auto& [id, view, offset] : step.operands) {
      if (id == kWorkspace)
        bytes = std::max(bytes, offset + view.shape.product() * size_of(view.type));
    }
  }
  return workspace_for(bytes);
}

}  // namespace kiln::conv
