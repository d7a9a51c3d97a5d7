#include <fmt/format.h>

#include "cli/conv_inputs.h"

namespace kiln::cli {
namespace {

void declare_layer(Command& command, ConvInputs::Layer& layer, const std::string& suffix) {
  const auto add = [&](const std::string& name, Command::Target target, const std::string& help) {
    command.optional(fmt::format(fmt::runtime(name), suffix), target,
                     suffix.empty() ? help : "The same, for a second convolution");
  };
  add("--weight{}", &layer.weight, "The filter: K, C/groups, then its sizes");
  add("--weight{}-shape", &layer.weight_shape,
      "Its shape, such as 64x3x7x7, where there is no file");
  add("--bias{}", &layer.bias, "A value to add to each output channel");
  add("--scale{}", &layer.scale, "A factor for each output channel");
  add("--stride{}", &layer.stride, "For all axes, or for each, as in 2x1");
  add("--pad{}", &layer.pad, "low or low:high, as in 1x0:1x2");
  add("--padding-mode{}", &layer.padding_mode, "zeros, reflect, replicate or circular");
  add("--upsample{}", &layer.upsample,
      "How often each pixel of the input is repeated, as in 1x2x2");
  add("--dilation{}", &layer.dilation, "For all axes, or for each");
  add("--groups{}", &layer.groups, "How many groups the channels form");
  add("--activation{}", &layer.activation,
      "relu, clipped_relu, leaky_relu, elu, sigmoid, tanh, gelu or silu");
}

std::vector<OperandFile> joined(std::initializer_list<std::vector<OperandFile>> lists) {
  std::vector<OperandFile> files;
  for (const auto& list : lists) files.insert(files.end(), list.begin(), list.end());
  return files;
}

}  // namespace

void ConvInputs::declare(Command& command) {
  command.optional("--pass", &pass, "fwd, dgrad, wgrad or bgrad")
      .optional("--input", &input, "x, as .npy: N, C, then 1 to 3 spatial axes")
      .optional("--input-shape", &input_shape,
                "Its shape, such as 8x3x224x224, where there is no file")
      .optional("--grad-output", &grad_output, "dy, for the gradients");
  declare_layer(command, first, "");
  declare_layer(command, second, "1");
  command.optional("--residual", &residual, "z, added before the last activation")
      .optional("--residual-after-activation", &residual_after_activation,
                "Add it after that instead")
      .optional("--alpha", &alpha, "The factor of the last sum")
      .optional("--beta", &beta, "The factor of the residual; 1 by default")
      .optional("--coefficient", &coefficient, "The activation's limit or slope")
      .optional("--expression", &expression, "An activation in CUDA C++, over v and coefficient")
      .optional("--output-padding", &output_padding,
                "Extra size of a transposed convolution's result")
      .optional("--flip", &flip, "True convolution, not cross-correlation")
      .optional(
          "--dtype", &dtype,
          "f16, bf16, tf32, f32, f64, e4m3, e5m2 or i8; a float that holds the files by default")
      .optional("--layout", &layout,
                "channels_last puts the channel axis last in arrays and shapes")
      .optional("--fill", &fill,
                "Makes each tensor with no file, or the file 'fill': integers, gaussian, identity, "
                "sequential, zeros or ones")
      .optional("--seed", &seed, "For --fill")
      .needs({"--beta", "--residual-after-activation"}, "--residual")
      .needs({"--seed"}, "--fill");
  scales.declare(command);
  fusions.declare(command);
  gradients.declare(command);
}

bool ConvInputs::is_pair() const { return !second.weight.empty() || !second.weight_shape.empty(); }

std::vector<OperandFile> ConvInputs::inputs() const {
  const std::vector<OperandFile> own = {{conv::kX, "--input", input},
                                        {conv::kW, "--weight", first.weight},
                                        {conv::kDy, "--grad-output", grad_output},
                                        {conv::kBias, "--bias", first.bias},
                                        {conv::kScale, "--scale", first.scale},
                                        {conv::kW1, "--weight1", second.weight},
                                        {conv::kBias1, "--bias1", second.bias},
                                        {conv::kScale1, "--scale1", second.scale},
                                        {is_pair() ? conv::kZ1 : conv::kZ, "--residual", residual}};
  return joined({own, scales.inputs(), fusions.inputs(), gradients.inputs()});
}

std::vector<OperandFile> ConvInputs::outputs() const {
  return joined({scales.outputs(), fusions.outputs(), gradients.outputs()});
}

std::vector<std::filesystem::path> ConvInputs::files() const {
  std::vector<std::filesystem::path> paths;
  for (const OperandFile& file : inputs()) {
    if (!file.path.empty() && file.path != kFill && !scale_as_number(file))
      paths.emplace_back(file.path);
  }
  return paths;
}

}  // namespace kiln::cli
