// Kiln as ATen's convolution. Whatever Kiln doesn't run goes to PyTorch's kernel untouched, so bad
// arguments get PyTorch's own errors.
#include <algorithm>

#include "pytorch/arguments.h"
#include "pytorch/kernels.h"
#include "pytorch/router.h"
#include "pytorch/scope.h"

namespace kiln::pytorch {
namespace {

using conv::Layout;
using conv::Pass;

AtenWindow read_window(Arguments& arguments) {
  return {arguments.list(), arguments.list(), arguments.list(),
          arguments.flag(), arguments.list(), arguments.integer()};
}

// ATen runs a 1-D layer as a 2-D one of height 1.
conv::Tensor unsqueezed(const conv::Tensor& line) {
  const auto& [type, shape, strides] = line;
  return {type,
          {shape[0], shape[1], 1, shape[2]},
          {strides[0], strides[1], shape[2] * strides[2], strides[2]}};
}

// The format that PyTorch gives the output and both gradients, which compiled code relies on.
Layout memory_format(const conv::Tensor& input, const conv::Tensor& weight) {
  // ATen first makes a 1-D input contiguous, which leaves the strides of one that is.
  const bool last = weight.shape.size() > 3
                        ? looks_channels_last(input) || looks_channels_last(weight)
                        : (is_contiguous(input) && looks_channels_last(unsqueezed(input))) ||
                              looks_channels_last(unsqueezed(weight));
  return last && input.type != DataType::kF64 ? Layout::kChannelsLast : Layout::kChannelsFirst;
}

// The output, or none if the call is left to PyTorch.
Tensor offer(Call& call) { return Router::get().run(call) ? call.take_output() : Tensor(); }

// What a forward pass and its backward have in common. `other` is the bias, or the gradient.
class AtenLayer {
 public:
  AtenLayer(const Tensor& input, const Tensor& weight, const Tensor& other,
            const AtenWindow& window, Demand demand, const Switches& switches)
      : input_(input),
        weight_(weight),
        other_(other),
        transposed_(window.transposed),
        output_padding_(window.output_padding),
        window_{.stride = window.stride,
                .pad_low = window.padding,
                .dilation = window.dilation,
                .groups = window.groups},
        device_(input.device()),
        demand_(demand),
        switches_(switches) {}

  // None where it is left to PyTorch.
  Tensor forward();
  Gradients backward(GradientMask mask);

 private:
  [[nodiscard]] std::string_view refusal() const;
  [[nodiscard]] bool has_plain_output_padding() const;
  [[nodiscard]] conv::Tensor packed(const Dims& shape) const {
    return conv::Tensor::packed(input_.layout().type, shape, format_);
  }
  void refuse(Pass pass, std::string_view why) const {
    Router::get().refuse(pass, weight_.layout(), why);
  }
  // A pass from one activation and the weight to the other activation.
  Tensor gather(Pass pass, Operand& source, const Dims& shape, Operand* bias);
  Tensor filter_gradient(Operand& x, Operand& dy);
  Tensor bias_gradient(Operand& dy);

  Operand input_;
  Operand weight_;
  Operand other_;
  bool transposed_;
  Dims output_padding_;
  conv::Window window_;
  Device device_;
  Demand demand_;
  Switches switches_;
  Layout format_ = Layout::kChannelsFirst;
};

bool AtenLayer::has_plain_output_padding() const {
  const Dims& stride = window_.stride;
  const auto at = [](const Dims& values, std::size_t axis) {
    return values[std::min(axis, values.size() - 1)];
  };
  for (std::size_t axis = 0; axis + 2 < weight_.layout().shape.size(); ++axis) {
    const std::int64_t extra = at(output_padding_, axis);
    if (extra < 0 || extra >= (transposed_ ? at(stride, axis) : 1)) return false;
  }
  return true;
}

std::string_view AtenLayer::refusal() const {
  if (!switches_.cudnn) return "cudnn.enabled is False";
  if (!input_.is_plain() || !weight_.is_plain())
    return "Kiln takes f16, bf16, f32 and f64, with 1 to 3 spatial axes";
  const conv::Tensor& input = input_.layout();
  for (const Operand* operand : {&weight_, &other_}) {
    if (operand->source() && (!operand->is_plain() || operand->layout().type != input.type ||
                              operand->source().device() != device_))
      return "the tensors differ in type or device";
  }
  if (input.shape.size() < 3 || input.shape.size() != weight_.layout().shape.size() ||
      window_.stride.empty() || window_.pad_low.empty() || window_.dilation.empty() ||
      output_padding_.empty())
    return "the arguments are invalid";
  if (input.shape.product() == 0 || weight_.layout().shape.product() == 0)
    return "a tensor is empty";
  return has_plain_output_padding() ? "" : "the output padding isn't within a stride";
}

Tensor AtenLayer::gather(Pass pass, Operand& source, const Dims& shape, Operand* bias) {
  const bool forward = pass == Pass::kForward;
  Call call(device_, demand_, switches_);
  call.problem.pass = pass;
  (forward ? call.problem.x : call.problem.y) = source.layout();
  (forward ? call.problem.y : call.problem.x) = packed(shape);
  call.problem.w = weight_.layout();
  call.problem.window = window_;
  call.problem.epilogue.bias = bias != nullptr;
  call.apply_switches();
  call.bind(forward ? conv::kX : conv::kDy, source);
  call.bind(conv::kW, weight_);
  if (bias != nullptr) call.bind(conv::kBias, *bias);
  return offer(call);
}

Tensor AtenLayer::filter_gradient(Operand& x, Operand& dy) {
  Call call(device_, demand_, switches_);
  call.problem = {Pass::kBackwardFilter, x.layout(), packed(weight_.layout().shape), dy.layout(),
                  window_};
  call.apply_switches();
  call.bind(conv::kX, x);
  call.bind(conv::kDy, dy);
  return offer(call);
}

Tensor AtenLayer::bias_gradient(Operand& dy) {
  if (format_ == Layout::kChannelsFirst) {
    refuse(Pass::kBackwardBias, "channels-first sums are left to PyTorch");
    return {};
  }
  Call call(device_, demand_, switches_);
  call.problem = {.pass = Pass::kBackwardBias, .y = dy.layout()};
  call.bind(conv::kDy, dy);
  return offer(call);
}

Tensor AtenLayer::forward() {
  const Pass pass = transposed_ ? Pass::kBackwardData : Pass::kForward;
  if (const std::string_view why = refusal(); !why.empty()) {
    refuse(pass, why);
    return {};
  }
  const Dims& input = input_.layout().shape;
  const Dims& weight = weight_.layout().shape;
  Dims shape;
  try {
    shape = transposed_ ? conv::transposed_shape(input, weight, window_, output_padding_)
                        : conv::output_shape(input, weight, window_);
  } catch (const Error&) {
    shape = {};
  }
  Operand* bias = other_.source() ? &other_ : nullptr;
  if (shape.empty() || (bias != nullptr && bias->layout().shape != Dims{shape[1]})) {
    refuse(pass, "the arguments are invalid");
    return {};
  }
  format_ = memory_format(input_.layout(), weight_.layout());
  input_.use_as_activation(format_, pass);
  weight_.use_as_filter(input_.layout().type);
  if (bias != nullptr) bias->use_as_vector();
  return gather(pass, input_, shape, bias);
}

Gradients AtenLayer::backward(GradientMask mask) {
  const std::array passes = {transposed_ ? Pass::kForward : Pass::kBackwardData,
                             Pass::kBackwardFilter, Pass::kBackwardBias};
  Operand& gradient = other_;
  std::string_view why = refusal();
  if (why.empty() && gradient.layout().shape.size() != input_.layout().shape.size())
    why = "the arguments are invalid";
  Gradients results;
  if (!why.empty()) {
    for (std::size_t i = 0; i < mask.size(); ++i) {
      if (mask[i]) refuse(passes[i], why);
    }
    return results;
  }
  format_ = memory_format(input_.layout(), weight_.layout());
  input_.use_as_activation(format_, Pass::kBackwardFilter);
  gradient.use_as_activation(format_, Pass::kBackwardFilter);
  weight_.use_as_filter(input_.layout().type);
  if (mask[0]) results[0] = gather(passes[0], gradient, input_.layout().shape, nullptr);
  if (mask[1])
    results[1] =
        transposed_ ? filter_gradient(gradient, input_) : filter_gradient(input_, gradient);
  if (mask[2]) results[2] = bias_gradient(gradient);
  return results;
}

}  // namespace

void aten_convolution(IValue* stack, std::uint64_t /*arguments*/, std::uint64_t /*results*/) {
  Arguments arguments(stack);
  const Tensor input = arguments.tensor();
  const Tensor weight = arguments.tensor();
  const Tensor bias = arguments.optional_tensor();
  const AtenWindow window = read_window(arguments);
  const Switches switches{arguments.flag(), arguments.flag(), arguments.flag(), arguments.flag()};

  const DeviceGuard guard(input.device());
  Tensor output;
  if (const Demand demand = forward_demand(weight); demand != Demand::kNone)
    output = AtenLayer(input, weight, bias, window, demand, switches).forward();
  if (!output) output = stock_forward(input, weight, bias, window, switches);
  stack[0] = output.release();
}

void aten_convolution_backward(IValue* stack, std::uint64_t /*arguments*/,
                               std::uint64_t /*results*/) {
  Arguments arguments(stack);
  const Tensor gradient = arguments.tensor();
  const Tensor input = arguments.tensor();
  const Tensor weight = arguments.tensor();
  const std::optional<Dims> bias_sizes = arguments.optional_list();
  const AtenWindow window = read_window(arguments);
  const Dims flags = arguments.list();
  GradientMask mask = {(flags[0] & 1) != 0, (flags[1] & 1) != 0, (flags[2] & 1) != 0};

  const DeviceGuard guard(input.device());
  Gradients results;
  if (const Demand demand = backward_demand(weight); demand != Demand::kNone) {
    results =
        AtenLayer(input, weight, gradient, window, demand, Switches::current()).backward(mask);
  }
  for (std::size_t i = 0; i < mask.size(); ++i) mask[i] = mask[i] && !results[i];
  if (mask != GradientMask{}) {
    Gradients rest = stock_backward(gradient, input, weight, bias_sizes, window, mask);
    for (std::size_t i = 0; i < mask.size(); ++i) {
      if (!results[i]) results[i] = std::move(rest[i]);
    }
  }
  for (std::size_t i = 0; i < results.size(); ++i) stack[i] = results[i].release();
}

}  // namespace kiln::pytorch
