#include "verify/host_data.h"

#include <fmt/format.h>

#include "base/output.h"
#include "reference/gradients.h"
#include "reference/host_element.h"
#include "reference/norms.h"
#include "verify/scales.h"

namespace kiln::tools {
namespace {

using conv::Pass;

std::vector<Operand> operands_with(Role role, const conv::Problem& problem) {
  std::vector<Operand> list;
  for (const conv::OperandInfo& operand : conv::operands_of(problem)) {
    if (operand.role == role) list.push_back({operand.id, operand.name, operand.tensor});
  }
  return list;
}

std::string describe(const conv::Scalars& scalars) {
  const auto text = [](std::optional<double> value) {
    return value ? fmt::format("{}", *value) : "default";
  };
  return fmt::format(
      "alpha={} beta={} gamma={} coefficient={} prologue_coefficient={} norm_coefficient={} "
      "epsilon={} derivative_coefficient={} output_scale={}",
      scalars.alpha, text(scalars.beta), scalars.gamma, text(scalars.coefficient),
      text(scalars.prologue_coefficient), text(scalars.norm_coefficient), scalars.epsilon,
      text(scalars.derivative_coefficient), scalars.output_scale);
}

}  // namespace

std::vector<Operand> inputs_of(const Call& call) {
  const conv::Problem& problem = call.problem;
  std::vector<Operand> list = operands_with(Role::kInput, problem);
  const conv::Epilogue& last = problem.second ? problem.second->epilogue : problem.epilogue;
  const conv::Scalars& scalars = problem.second ? call.second : call.scalars;
  if (!last.residual && scalars.beta.value_or(0) != 0) list.push_back(output_of(call));
  return list;
}

std::vector<Operand> outputs_of(const Call& call) {
  return operands_with(Role::kOutput, call.problem);
}

Operand output_of(const Call& call) { return outputs_of(call).front(); }

bool has_reference(const conv::Problem& problem) {
  return problem.epilogue.expression.empty() &&
         (!problem.second || problem.second->epilogue.expression.empty()) &&
         (!problem.prologue || problem.prologue->expression.empty());
}

double multiply_adds(const conv::Problem& problem) {
  const auto count = [](const conv::Tensor& w, const conv::Tensor& y) {
    const std::int64_t terms = w.shape.product() / w.shape[0];
    return static_cast<double>(y.shape.product()) * static_cast<double>(terms);
  };
  if (problem.pass == Pass::kBackwardBias) return static_cast<double>(problem.y.shape.product());
  return count(problem.w, problem.y) +
         (problem.second ? count(problem.second->w, problem.second->y) : 0);
}

std::int64_t tensor_bytes(const conv::Problem& problem) {
  std::int64_t bytes = 0;
  for (const conv::OperandInfo& operand : conv::operands_of(problem))
    bytes += operand.tensor.span_bytes();
  return bytes;
}

HostData HostData::generate(const Call& call, Fill fill, std::uint64_t seed) {
  HostData data{.call = call, .small_integers = fill != Fill::kGaussian};
  for (const auto& [id, name, tensor] : inputs_of(call)) {
    const bool filter = id == conv::kW || id == conv::kW1;
    data.inputs.emplace(id, tensor)
        .first->second.fill(fill == Fill::kIdentity && !filter ? Fill::kIntegers : fill,
                            mix(seed) + static_cast<std::uint64_t>(id));
  }
  if (data.inputs.contains(conv::kVariance)) {
    HostTensor& variance = data.inputs.at(conv::kVariance);
    for (std::int64_t i = 0; i < variance.layout().shape.product(); ++i) {
      const Dims index = conv::unravel(i, variance.layout().shape);
      variance.set(index, std::abs(variance.at(index)));
    }
  }
  if (is_8_bit(call.problem)) choose_scales(data, fill, seed);
  return data;
}

conv::ReferenceInputs HostData::reference_inputs(conv::Accuracy accuracy) const {
  conv::ReferenceInputs given{{}, call.scalars, call.second, small_integers, accuracy};
  for (const auto& [id, tensor] : inputs) given.operands[id] = tensor.data();
  return given;
}

conv::Reference HostData::reference(conv::Accuracy accuracy) const {
  return {call.problem, reference_inputs(accuracy)};
}

Outputs HostData::expected() const {
  const conv::Problem& problem = call.problem;
  Outputs outputs;
  for (const Operand& output : outputs_of(call)) outputs.emplace(output.id, output.tensor);
  HostTensor& main = outputs.at(conv::output_id(problem.pass));
  reference().write(main.data());
  if (outputs.contains(conv::kNormalized)) {
    conv::ReferenceChannelNorm(problem, reference_inputs())
        .write(main.layout(), main.data(), outputs.at(conv::kNormalized).data());
  }
  if (problem.norm_backward)
    write_raw_gradient(problem, reference_inputs(), outputs.at(conv::kRawGradient).data());
  if (problem.quantization.amax) outputs.at(conv::kAmax).set({0}, reference().amax().value);
  if (!problem.statistics && !problem.derivative) return outputs;
  for (const auto& [id, values] :
       problem.statistics ? reference_statistics(problem, reference_inputs(), main.data())
                          : reference_gradient_sums(problem, reference_inputs(), main.data())) {
    if (!outputs.contains(id)) continue;
    HostTensor& tensor = outputs.at(id);
    for (std::int64_t i = 0; i < std::ssize(values); ++i)
      conv::store_element(tensor.layout().type, tensor.data(), i, values[i].value);
  }
  return outputs;
}

void HostData::save(const std::filesystem::path& folder, const Outputs& actual) const {
  std::string text = fmt::format("{}\n{}\n", describe(call.problem), describe(call.scalars));
  if (call.problem.second) text += describe(call.second) + '\n';
  write_output(folder / "problem.txt", text);
  for (const Operand& input : inputs_of(call)) {
    write_npy(folder / fmt::format("{}.npy", input.name), inputs.at(input.id).to_array());
  }
  const Outputs right = expected();
  for (const auto& [id, name, tensor] : outputs_of(call)) {
    const std::string suffix =
        id == conv::output_id(call.problem.pass) ? ".npy" : fmt::format("_{}.npy", name);
    write_npy(folder / ("actual" + suffix), actual.at(id).to_array());
    write_npy(folder / ("expected" + suffix), right.at(id).to_array());
  }
}

}  // namespace kiln::tools
