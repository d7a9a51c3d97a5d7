// The kiln:: operators, which state what ATen's convolutions can't.
#include "pytorch/arguments.h"
#include "pytorch/binding.h"
#include "pytorch/kernels.h"
#include "pytorch/router.h"

namespace kiln::pytorch {
namespace {

using conv::Layout;
using conv::Pass;

thread_local std::exception_ptr last_error;

void run(const Recipe& recipe, std::span<Operand> operands, Device device) {
  Call call = bind_call(recipe, operands, device);
  const DeviceGuard guard(device);
  Router::get().run(call);
}

// An operator that spells out its options, and has one result.
class SpeltOut {
 public:
  // Reads the arguments that follow the tensors in each schema.
  explicit SpeltOut(Arguments& in)
      : output_(in.text()),
        window_{in.list(), in.list(), in.list(), in.list(), in.integer()},
        shape_(in.optional_list()),
        activation_(in.text()),
        channels_last_(in.optional_flag()),
        wide_(in.flag()) {}

  // The first, the second, the bias and the residual.
  Tensor convolution(std::span<const Tensor, 4> given);
  // x, w0, bias0, scale0, w1 and bias1.
  Tensor pair(std::span<const Tensor, 6> given);
  // As convolution()'s, and then the scales of x, w, the residual and the output, and amax. `hosts`
  // are the scales that were given as numbers.
  Tensor quantized(std::span<const Tensor, 9> given, const conv::Scalars& hosts, DataType output);

 private:
  void take(Pass pass, std::span<const Tensor> given, std::initializer_list<OperandId> ids);
  [[nodiscard]] Dims forward_shape() const {
    return conv::output_shape(operands_[0].layout().shape, operands_[1].layout().shape, window_);
  }
  Tensor write(OperandId id, const Dims& shape);

  std::string output_;  // a pass goes by the operand that it writes
  conv::Window window_;
  std::optional<Dims> shape_;
  std::string activation_;
  std::optional<bool> channels_last_;
  bool wide_;  // a parameter's gradient is f32 beside 16-bit inputs

  std::optional<DataType> output_type_;  // if it doesn't follow from the inputs'
  Recipe recipe_;
  std::vector<Operand> operands_;
  Device device_;
};

void SpeltOut::take(Pass pass, std::span<const Tensor> given,
                    std::initializer_list<OperandId> ids) {
  operands_.reserve(ids.size() + 1);
  recipe_.inputs.reserve(ids.size());
  for (std::size_t i = 0; i < ids.size(); ++i) {
    if (!given[i]) continue;
    operands_.emplace_back(given[i]);
    recipe_.inputs.push_back(ids.begin()[i]);
  }
  device_ = device_of(recipe_, operands_);

  const std::optional<conv::Activation> activation = conv::parse_activation(activation_);
  if (!activation) refuse("there is no activation '{}'", activation_);
  recipe_.problem.pass = pass;
  if (pass != Pass::kBackwardBias) recipe_.problem.window = window_;
  recipe_.problem.epilogue.activation = *activation;
  const conv::Tensor& first = operands_[0].layout();
  const conv::Tensor& second = operands_[pass == Pass::kBackwardBias ? 0 : 1].layout();
  const bool last = channels_last_.value_or(
      first.type != DataType::kF64 && (looks_channels_last(first) || looks_channels_last(second)));
  recipe_.format = last ? Layout::kChannelsLast : Layout::kChannelsFirst;
}

Tensor SpeltOut::write(OperandId id, const Dims& shape) {
  const DataType type = output_type_.value_or(wide_ ? DataType::kF32 : operands_[0].layout().type);
  const Layout format = shape.size() > 1 ? recipe_.format : Layout::kChannelsFirst;
  Tensor result = Tensor::empty(conv::Tensor::packed(type, shape, format), device_);
  recipe_.outputs = {id};
  operands_.emplace_back(result);
  run(recipe_, operands_, device_);
  return result;
}

Tensor SpeltOut::convolution(std::span<const Tensor, 4> given) {
  if (output_ == "y") {
    take(Pass::kForward, given, {conv::kX, conv::kW, conv::kBias, conv::kZ});
    return write(conv::kY, forward_shape());
  }
  if (output_ == "bias") {
    take(Pass::kBackwardBias, given, {conv::kDy});
    const Dims& dy = operands_[0].layout().shape;
    return write(conv::kDbias, {dy.size() > 1 ? dy[1] : 0});
  }
  if (output_ != "x" && output_ != "w") refuse("no pass writes '{}'", output_);
  if (!shape_) refuse("a gradient needs a shape");
  if (output_ == "x") {
    take(Pass::kBackwardData, given, {conv::kDy, conv::kW, conv::kBias, conv::kZ});
    return write(conv::kDx, *shape_);
  }
  take(Pass::kBackwardFilter, given, {conv::kX, conv::kDy, conv::kBias, conv::kZ});
  return write(conv::kDw, *shape_);
}

Tensor SpeltOut::pair(std::span<const Tensor, 6> given) {
  take(Pass::kForward, given,
       {conv::kX, conv::kW, conv::kBias, conv::kScale, conv::kW1, conv::kBias1});
  recipe_.problem.second = {{.epilogue = recipe_.problem.epilogue}};
  return write(conv::kY, conv::output_shape(forward_shape(), given[4].layout()->shape, {}));
}

Tensor SpeltOut::quantized(std::span<const Tensor, 9> given, const conv::Scalars& hosts,
                           DataType output) {
  const bool forward = output_ == "y";
  if (!forward && (output_ != "x" || !shape_)) refuse("8-bit layers have no gradients");
  recipe_.quantized = true;
  recipe_.numbers.scalars = hosts;
  output_type_ = output;
  take(forward ? Pass::kForward : Pass::kBackwardData, given,
       {forward ? conv::kX : conv::kDy, conv::kW, conv::kBias, conv::kZ, conv::kSourceScale,
        conv::kFilterScale, conv::kResidualScale, conv::kOutputScale, conv::kAmax});
  return forward ? write(conv::kY, forward_shape()) : write(conv::kDx, *shape_);
}

IValue quantized(const IValue* stack, bool has_amax) {
  Arguments in(stack);
  std::array<Tensor, 9> given = {in.tensor(), in.tensor()};
  for (Tensor& each : std::span(given).subspan(2, 6)) each = in.optional_tensor();
  if (has_amax) given.back() = in.tensor();
  const conv::Scalars hosts{.alpha = in.real(), .beta = in.real(), .output_scale = in.real()};
  const std::string name = in.text();
  SpeltOut rest(in);
  const std::optional<DataType> output = parse_data_type(name);
  if (!output) refuse("there is no type '{}'", name);
  return rest.quantized(given, hosts, *output).release();
}

template <class Compute>
auto keeping_error(const Compute& compute) {
  try {
    return compute();
  } catch (const Error&) {
    last_error = std::current_exception();
    throw;
  }
}

void check_counts(const Recipe& recipe, std::size_t inputs, std::size_t outputs) {
  if (inputs == recipe.inputs.size() && outputs == recipe.outputs.size()) return;
  refuse("the layer has {} inputs and {} results, but was given {} and {}", recipe.inputs.size(),
         recipe.outputs.size(), inputs, outputs);
}

template <class Source>
std::vector<Operand> operands_for(const Recipe& recipe, const std::vector<Source>& inputs,
                                  const std::vector<Source>& outputs) {
  check_counts(recipe, inputs.size(), outputs.size());
  std::vector<Operand> operands;
  operands.reserve(inputs.size() + outputs.size());
  for (const Source& input : inputs) operands.emplace_back(input);
  for (const Source& output : outputs) operands.emplace_back(output);
  return operands;
}

template <class Use>
auto with_call(const PlannedCall& planned, const Use& use) {
  const Recipe& recipe = Recipe::parse(planned.options);
  std::vector<Operand> operands = operands_for(recipe, planned.inputs, planned.results);
  const DeviceGuard guard(planned.device);
  return use(bind_call(recipe, operands, planned.device));
}

}  // namespace

std::exception_ptr take_operator_error() { return std::exchange(last_error, nullptr); }

void kiln_convolution(IValue* stack, std::uint64_t /*arguments*/, std::uint64_t /*results*/) {
  stack[0] = keeping_error([&] {
    Arguments in(stack);
    const std::array given = {in.tensor(), in.tensor(), in.optional_tensor(), in.optional_tensor()};
    return SpeltOut(in).convolution(given).release();
  });
}

void kiln_convolution_pair(IValue* stack, std::uint64_t /*arguments*/, std::uint64_t /*results*/) {
  stack[0] = keeping_error([&] {
    Arguments in(stack);
    const std::array given = {in.tensor(),          in.tensor(), in.optional_tensor(),
                              in.optional_tensor(), in.tensor(), in.optional_tensor()};
    return SpeltOut(in).pair(given).release();
  });
}

void kiln_quantized_convolution(IValue* stack, std::uint64_t /*arguments*/,
                                std::uint64_t /*results*/) {
  stack[0] = keeping_error([&] { return quantized(stack, /*has_amax=*/false); });
}

void kiln_quantized_convolution_amax(IValue* stack, std::uint64_t /*arguments*/,
                                     std::uint64_t /*results*/) {
  stack[0] = keeping_error([&] { return quantized(stack, /*has_amax=*/true); });
}

void kiln_fused_convolution_out(IValue* stack, std::uint64_t /*arguments*/,
                                std::uint64_t /*results*/) {
  Arguments in(stack);
  const std::vector<Tensor> inputs = in.tensors();
  const std::vector<Tensor> results = in.tensors();
  const Recipe& recipe = Recipe::parse(in.text());
  std::vector<Operand> operands = operands_for(recipe, inputs, results);
  run(recipe, operands, device_of(recipe, operands));
}

void prepare(const PlannedCall& planned, bool sizes_vary) {
  with_call(planned, [&](const Call& call) { Router::get().prepare(call, sizes_vary); });
}

std::string doubt_about(const PlannedCall& planned) {
  return with_call(planned, [](const Call& call) { return Router::get().doubt_about(call); });
}

double estimate_us(const PlannedCall& planned) {
  return with_call(planned, [](const Call& call) { return Router::get().estimate_us(call); });
}

}  // namespace kiln::pytorch
