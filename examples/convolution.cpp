// Every pass of one layer, as a framework's training step runs them: forward with bias and ReLU,
// then the gradients of the data, the filter and the bias. With no GPU it only plans them.
#include <kiln/conv.h>
#include <kiln/memory.h>

#include <exception>
#include <iostream>
#include <vector>

namespace conv = kiln::conv;

namespace {

kiln::DeviceBuffer ones(std::int64_t count, kiln::Stream stream) {
  const std::vector<float> values(count, 1.0F);
  kiln::DeviceBuffer buffer(values.size() * sizeof(float), stream);
  kiln::copy_to_device(buffer.get(), values.data(), buffer.size(), stream);
  return buffer;
}

conv::Problem layer(conv::Pass pass) {
  const auto tensor = [](const kiln::Dims& shape) {
    return conv::Tensor::packed(kiln::DataType::kF32, shape, conv::Layout::kChannelsLast);
  };
  conv::Problem problem{.pass = pass,
                        .x = tensor({2, 16, 12, 10}),
                        .w = tensor({32, 16, 3, 3}),
                        .window = {.pad_low = {1}},
                        .math = conv::MathMode::kAllowTf32};
  problem.y = tensor(conv::output_shape(problem.x.shape, problem.w.shape, problem.window));
  if (pass == conv::Pass::kForward) {
    problem.epilogue = {.bias = true, .activation = conv::Activation::kRelu};
  }
  return problem;
}

// Runs a plan on tensors of ones, and returns the first element of its output.
float run(const conv::Plan& plan, kiln::OperandId output) {
  const conv::Problem& problem = plan.problem();
  const kiln::OwnedStream stream;
  // A gradient has the id and the shape of the tensor that it belongs to.
  const kiln::DeviceBuffer x = ones(problem.x.shape.product(), stream);
  const kiln::DeviceBuffer w = ones(problem.w.shape.product(), stream);
  const kiln::DeviceBuffer y = ones(problem.y.shape.product(), stream);
  const kiln::DeviceBuffer bias = ones(problem.y.shape[1], stream);
  const kiln::DeviceBuffer workspace(plan.workspace_size(), stream);

  kiln::Operands operands;
  operands.set(conv::kX, x.get()).set(conv::kW, w.get()).set(conv::kY, y.get());
  operands.set(conv::kBias, bias.get()).workspace(workspace.get(), workspace.size());
  plan.execute(operands, stream);

  float first = 0;
  kiln::copy_to_host(&first, operands.at(output), sizeof first, stream);
  return first;
}

}  // namespace

int main() try {
  struct Step {
    conv::Pass pass;
    kiln::OperandId output;
    float expected;  // at a corner, where four of the nine taps meet the image
  };
  const std::vector<Step> steps = {{conv::Pass::kForward, conv::kY, 4 * 16 + 1},
                                   {conv::Pass::kBackwardData, conv::kDx, 4 * 32},
                                   {conv::Pass::kBackwardFilter, conv::kDw, 2 * 11 * 9},
                                   {conv::Pass::kBackwardBias, conv::kDbias, 2 * 12 * 10}};
  kiln::KernelManager manager;
  conv::PlanOptions options{.workspace_limit = 16 << 20};
  const bool has_gpu = kiln::device_count() > 0;
  if (!has_gpu) options.device = kiln::DeviceInfo::named("h100");

  bool right = true;
  for (const auto& [pass, output, expected] : steps) {
    const conv::Plan plan(manager, layer(pass), options);
    std::cout << conv::to_string(pass) << ": " << plan.name() << '\n';
    if (!has_gpu) continue;
    const float first = run(plan, output);
    std::cout << "  its first output is " << first << ", and should be " << expected << '\n';
    right = right && first == expected;
  }
  if (!has_gpu) std::cout << "There is no GPU, so nothing was launched.\n";
  return right ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
