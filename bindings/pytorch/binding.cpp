#include "pytorch/binding.h"

#include "pytorch/route.h"

namespace kiln::pytorch {
namespace {

OperandId id_at(const Recipe& recipe, std::size_t place) {
  const std::size_t inputs = recipe.inputs.size();
  return place < inputs ? recipe.inputs[place] : recipe.outputs[place - inputs];
}

std::string_view name_of(OperandId id) {
  switch (id) {
    case conv::kX: return "x";
    case conv::kW: return "w";
    case conv::kY: return "y";
    case conv::kW1: return "w1";
    case conv::kBias:
    case conv::kBias1: return "bias";
    case conv::kScale:
    case conv::kScale1: return "scale";
    case conv::kZ:
    case conv::kZ1: return "residual";
    case conv::kRawA:
    case conv::kPrologueA: return "a";
    case conv::kRawB:
    case conv::kPrologueB: return "b";
    case conv::kNormalized: return "normalized";
    case conv::kRaw:
    case conv::kSourceRaw: return "raw";
    case conv::kActivated: return "activated";
    case conv::kRawGradient: return "raw_gradient";
    case conv::kChannelNormWeight:
    case conv::kNormWeight: return "a norm's weight";
    case conv::kChannelNormBias:
    case conv::kNormBias: return "a norm's bias";
    case conv::kSourceScale: return "x_scale";
    case conv::kFilterScale: return "weight_scale";
    case conv::kResidualScale: return "residual_scale";
    case conv::kOutputScale: return "output_scale";
    case conv::kAmax: return "amax";
    default: return "a statistic";
  }
}

std::string device_name(Device device) {
  return device.type == abi().cuda ? fmt::format("cuda:{}", device.index) : "cpu";
}

class Binder {
 public:
  Binder(const Recipe& recipe, std::span<Operand> operands, conv::Problem& problem)
      : recipe_(recipe), operands_(operands), problem_(problem) {}

  void bind_tensors();
  // After the tensors, which give the vectors their shapes.
  void bind_vectors();

 private:
  // Null if the recipe has no such operand.
  [[nodiscard]] Operand* find(OperandId id) const;
  [[nodiscard]] bool is_output(OperandId id) const { return id == recipe_.outputs.front(); }
  [[nodiscard]] conv::Tensor activation(OperandId id) const;
  [[nodiscard]] conv::Tensor filter(OperandId id) const;
  [[nodiscard]] std::optional<conv::Tensor> residual(OperandId id) const;
  // These two say whether it is there. The first vector of an epilogue sets the type of the others.
  bool vector(OperandId id, DataType type, const Dims& shape) const;
  bool vector(OperandId id, conv::Epilogue& epilogue, std::int64_t channels) const;
  // Says whether it is there.
  bool tensor_like(OperandId id, const conv::Tensor& other) const;
  // Vectors of one shape, which are for the channels of `tensor` or for its images and channels.
  conv::Per reals(std::initializer_list<OperandId> ids, DataType real, const Dims& tensor) const;
  // The number of its values, which is 1 or `channels`, or 0 if it isn't there.
  std::int64_t scale(OperandId id, std::int64_t channels = 1) const;
  void bind_scales(std::int64_t channels);
  void bind_prologue(DataType real);
  void bind_derivative(DataType real);
  void bind_norm_backward(DataType real);
  void bind_norms(DataType real);

  const Recipe& recipe_;
  std::span<Operand> operands_;
  conv::Problem& problem_;
};

Operand* Binder::find(OperandId id) const {
  for (std::size_t place = 0; place < operands_.size(); ++place) {
    if (id_at(recipe_, place) == id) return &operands_[place];
  }
  return nullptr;
}

conv::Tensor Binder::activation(OperandId id) const {
  Operand* operand = find(id);
  if (operand == nullptr) return {};
  const Dims& shape = operand->layout().shape;
  if (shape.size() < 3)
    refuse("{} must have 3 to 5 axes, but its shape is {}", name_of(id), to_string(shape));
  if (!is_output(id)) operand->use_as_activation(recipe_.format, problem_.pass);
  return operand->layout();
}

conv::Tensor Binder::filter(OperandId id) const {
  Operand* operand = find(id);
  if (operand == nullptr) return {};
  // An f32 weight beside 16-bit activations is rounded here, and so stays f32 for autograd.
  const DataType own = operand->layout().type;
  const bool narrows = own == DataType::kF32 && size_of(problem_.y.type) == 2 && !recipe_.quantized;
  if (!is_output(id)) operand->use_as_filter(narrows ? problem_.y.type : own);
  return operand->layout();
}

std::optional<conv::Tensor> Binder::residual(OperandId id) const {
  Operand* operand = find(id);
  if (operand == nullptr) return std::nullopt;
  operand->use_as_residual(recipe_.format);
  return operand->layout();
}

void Binder::bind_tensors() {
  problem_.x = activation(conv::kX);
  problem_.y = activation(conv::kY);
  problem_.w = filter(conv::kW);
  problem_.epilogue.residual = residual(conv::kZ);
  if (auto& second = problem_.second) {
    second->w = filter(conv::kW1);
    second->epilogue.residual = residual(conv::kZ1);
    second->y = problem_.y;
    problem_.y = {second->y.type,
                  conv::output_shape(problem_.x.shape, problem_.w.shape, problem_.window)};
  }
}

bool Binder::vector(OperandId id, DataType type, const Dims& shape) const {
  Operand* operand = find(id);
  if (operand == nullptr) return false;
  if (const conv::Tensor& given = operand->layout(); given.type != type || given.shape != shape) {
    refuse("{} must be {} of shape {}, but is {} of shape {}", name_of(id), to_string(type),
           to_string(shape), to_string(given.type), to_string(given.shape));
  }
  const bool copied = operand->use_as_vector();
  if (copied && std::ranges::count(recipe_.outputs, id) > 0)
    refuse("{} must be contiguous", name_of(id));
  return true;
}

bool Binder::vector(OperandId id, conv::Epilogue& epilogue, std::int64_t channels) const {
  const Operand* operand = find(id);
  if (operand == nullptr) return false;
  if (!epilogue.vector_type) epilogue.vector_type = operand->layout().type;
  return vector(id, *epilogue.vector_type, {channels});
}

bool Binder::tensor_like(OperandId id, const conv::Tensor& other) const {
  Operand* operand = find(id);
  if (operand == nullptr) return false;
  if (const conv::Tensor& given = operand->layout();
      given.type != other.type || given.shape != other.shape) {
    refuse("{} must be {} of shape {}, but is {} of shape {}", name_of(id), to_string(other.type),
           to_string(other.shape), to_string(given.type), to_string(given.shape));
  }
  operand->use_like(other);
  return true;
}

conv::Per Binder::reals(std::initializer_list<OperandId> ids, DataType real,
                        const Dims& tensor) const {
  std::optional<bool> per_image;
  for (const OperandId id : ids) {
    const Operand* operand = find(id);
    if (operand == nullptr) continue;
    if (!per_image) per_image = operand->layout().shape.size() == 2;
    vector(id, real, *per_image ? Dims{tensor[0], tensor[1]} : Dims{tensor[1]});
  }
  return per_image.value_or(false) ? conv::Per::kImageAndChannel : conv::Per::kChannel;
}

std::int64_t Binder::scale(OperandId id, std::int64_t channels) const {
  Operand* operand = find(id);
  if (operand == nullptr) return 0;
  const conv::Tensor& given = operand->layout();
  const std::int64_t count = given.shape.product();
  const bool fits = count == 1 || (count == channels && std::ranges::max(given.shape) == count);
  if (given.type != DataType::kF32 || !fits) {
    refuse("{} must be f32 with one value{}, but is {} of shape {}", name_of(id),
           channels > 1 ? fmt::format(" or {}", channels) : "", to_string(given.type),
           to_string(given.shape));
  }
  operand->use_as_vector();
  return count;
}

void Binder::bind_scales(std::int64_t channels) {
  using enum conv::FilterScale;
  const std::int64_t count = scale(conv::kFilterScale, channels);
  problem_.quantization = {.source_scale = scale(conv::kSourceScale) > 0,
                           .filter_scale = count > 1 ? kChannel : (count > 0 ? kTensor : kNone),
                           .residual_scale = scale(conv::kResidualScale) > 0,
                           .output_scale = scale(conv::kOutputScale) > 0,
                           .amax = scale(conv::kAmax) > 0};
}

void Binder::bind_prologue(DataType real) {
  const Dims& source = (problem_.pass == conv::Pass::kBackwardData ? problem_.y : problem_.x).shape;
  problem_.prologue->per = reals({conv::kPrologueA, conv::kPrologueB}, real, source);
  problem_.prologue->a = find(conv::kPrologueA) != nullptr;
  problem_.prologue->b = find(conv::kPrologueB) != nullptr;
}

void Binder::bind_derivative(DataType real) {
  const conv::Tensor& output = find(recipe_.outputs.front())->layout();
  conv::Derivative& derivative = *problem_.derivative;
  tensor_like(conv::kRaw, output);
  derivative.from_result = tensor_like(conv::kActivated, output);
  derivative.a_and_b = find(conv::kRawA) != nullptr || find(conv::kRawB) != nullptr;
  derivative.per = reals({conv::kRawA, conv::kRawB, conv::kMean, conv::kVariance, conv::kNextP,
                          conv::kNextQ, conv::kNextR},
                         real, output.shape);
  derivative.affine = vector(conv::kNormWeight, problem_.epilogue, output.shape[1]);
  for (const OperandId id :
       {conv::kNormWeightGradient, conv::kNormBiasGradient, conv::kBiasGradient})
    vector(id, real, {output.shape[1]});
}

void Binder::bind_norm_backward(DataType real) {
  const bool is_x = problem_.pass == conv::Pass::kForward;
  conv::Tensor& gradient = is_x ? problem_.x : problem_.y;
  gradient = find(conv::kRawGradient)->layout();
  tensor_like(is_x ? conv::kX : conv::kDy, gradient);
  tensor_like(conv::kSourceRaw, gradient);
  problem_.norm_backward->per = reals(
      {conv::kSourceMean, conv::kSourceP, conv::kSourceQ, conv::kSourceR}, real, gradient.shape);
}

void Binder::bind_norms(DataType real) {
  const conv::Tensor& output = find(recipe_.outputs.front())->layout();
  conv::Epilogue& last = problem_.second ? problem_.second->epilogue : problem_.epilogue;
  const std::int64_t channels = output.shape[1];
  if (auto& norm = problem_.channel_norm) {
    norm->weight = vector(conv::kChannelNormWeight, last, channels);
    norm->bias = vector(conv::kChannelNormBias, last, channels);
    if (!norm->in_place && !lie_alike(find(conv::kNormalized)->layout(), output))
      refuse("normalized must have the output's type, shape and strides");
  }
  if (auto& statistics = problem_.statistics) {
    statistics->affine = vector(conv::kNormWeight, last, channels);
    if (vector(conv::kNormBias, last, channels) != statistics->affine)
      refuse("the statistics' norm takes a weight and a bias, or neither");
    const bool per_image = statistics->per == conv::Per::kImageAndChannel;
    for (const OperandId id : {conv::kMean, conv::kVariance, conv::kNextA, conv::kNextB})
      vector(id, real, per_image ? Dims{output.shape[0], channels} : Dims{channels});
  }
}

void Binder::bind_vectors() {
  const conv::Pass pass = problem_.pass;
  const std::int64_t channels =
      (pass == conv::Pass::kBackwardData ? problem_.x : problem_.y).shape[1];
  conv::Epilogue& epilogue = problem_.epilogue;
  epilogue.bias = vector(conv::kBias, epilogue, channels) && pass != conv::Pass::kBackwardBias;
  epilogue.scale = vector(conv::kScale, epilogue, channels);
  if (auto& second = problem_.second) {
    second->epilogue.bias = vector(conv::kBias1, second->epilogue, second->y.shape[1]);
    second->epilogue.scale = vector(conv::kScale1, second->epilogue, second->y.shape[1]);
  }
  const DataType real = problem_.y.type == DataType::kF64 ? DataType::kF64 : DataType::kF32;
  if (recipe_.quantized) bind_scales(channels);
  if (problem_.prologue) bind_prologue(real);
  if (problem_.channel_norm || problem_.statistics) bind_norms(real);
  if (problem_.derivative) bind_derivative(real);
  if (problem_.norm_backward) bind_norm_backward(real);
}

}  // namespace

Device device_of(const Recipe& recipe, std::span<const Operand> operands) {
  const Device device = operands.front().source().device();
  for (std::size_t place = 0; place < operands.size(); ++place) {
    const std::string_view name = name_of(id_at(recipe, place));
    const Device own = operands[place].source().device();
    if (own != device || own.type != served_type()) {
      refuse("the tensors must be on one CUDA device, but there is {}{} on {}",
             own == device
                 ? ""
                 : fmt::format("{} on {}, and ", name_of(id_at(recipe, 0)), device_name(device)),
             name, device_name(own));
    }
    if (recipe.quantized && !operands[place].has_layout())
      refuse("{} has a type that no 8-bit layer takes, or over 5 axes", name);
    if (!recipe.quantized && !operands[place].is_plain())
      refuse("{} must be f16, bf16, f32 or f64, in up to 5 axes", name);
  }
  return device;
}

Call bind_call(const Recipe& recipe, std::span<Operand> operands, Device device) {
  Call call(device, Demand::kRequired, Switches::current());
  call.problem = recipe.problem;
  call.numbers = recipe.numbers;
  Binder binder(recipe, operands, call.problem);
  binder.bind_tensors();
  binder.bind_vectors();
  call.apply_switches();
  for (std::size_t place = 0; place < operands.size(); ++place)
    call.bind(id_at(recipe, place), operands[place]);
  return call;
}

}  // namespace kiln::pytorch
