#include "conv_problem.h"

#include <array>

namespace kiln::c {
namespace {

static_assert(static_cast<int>(conv::Pass::kBackwardBias) == KILN_CONV_BACKWARD_BIAS);
static_assert(static_cast<int>(conv::Activation::kExpression) == KILN_EXPRESSION);
static_assert(static_cast<int>(conv::Layout::kChannelsLast) == KILN_CHANNELS_LAST);
static_assert(static_cast<int>(conv::Padding::kCircular) == KILN_PAD_CIRCULAR);
static_assert(static_cast<int>(conv::Per::kImageAndChannel) == KILN_PER_IMAGE_AND_CHANNEL);
static_assert(static_cast<int>(conv::Norm::kL2) == KILN_NORM_L2);
static_assert(static_cast<int>(conv::FilterScale::kChannel) == KILN_FILTER_SCALE_CHANNEL);

#define KILN_FIELD(id, name) \
  OperandField { conv::id, #name, offsetof(kiln_conv_operands, name) }
constexpr std::array kOperandFields = {KILN_FIELD(kX, x),
                                       KILN_FIELD(kW, w),
                                       KILN_FIELD(kY, y),
                                       KILN_FIELD(kBias, bias),
                                       KILN_FIELD(kScale, scale),
                                       KILN_FIELD(kZ, residual),
                                       KILN_FIELD(kW1, w1),
                                       KILN_FIELD(kBias1, bias1),
                                       KILN_FIELD(kScale1, scale1),
                                       KILN_FIELD(kZ1, residual1),
                                       KILN_FIELD(kPrologueA, a),
                                       KILN_FIELD(kPrologueB, b),
                                       KILN_FIELD(kChannelNormWeight, channel_norm_weight),
                                       KILN_FIELD(kChannelNormBias, channel_norm_bias),
                                       KILN_FIELD(kNormalized, normalized),
                                       KILN_FIELD(kMean, mean),
                                       KILN_FIELD(kVariance, variance),
                                       KILN_FIELD(kNormWeight, norm_weight),
                                       KILN_FIELD(kNormBias, norm_bias),
                                       KILN_FIELD(kNextA, next_a),
                                       KILN_FIELD(kNextB, next_b),
                                       KILN_FIELD(kRaw, raw),
                                       KILN_FIELD(kActivated, activated),
                                       KILN_FIELD(kRawA, raw_a),
                                       KILN_FIELD(kRawB, raw_b),
                                       KILN_FIELD(kNormWeightGradient, norm_weight_gradient),
                                       KILN_FIELD(kNormBiasGradient, norm_bias_gradient),
                                       KILN_FIELD(kBiasGradient, bias_gradient),
                                       KILN_FIELD(kNextP, next_p),
                                       KILN_FIELD(kNextQ, next_q),
                                       KILN_FIELD(kNextR, next_r),
                                       KILN_FIELD(kSourceRaw, source_raw),
                                       KILN_FIELD(kSourceMean, source_mean),
                                       KILN_FIELD(kSourceP, source_p),
                                       KILN_FIELD(kSourceQ, source_q),
                                       KILN_FIELD(kSourceR, source_r),
                                       KILN_FIELD(kRawGradient, raw_gradient),
                                       KILN_FIELD(kSourceScale, source_scale),
                                       KILN_FIELD(kFilterScale, filter_scale),
                                       KILN_FIELD(kResidualScale, residual_scale),
                                       KILN_FIELD(kOutputScale, output_scale),
                                       KILN_FIELD(kAmax, amax)};
#undef KILN_FIELD

const OperandField& field_of(OperandId id) {
  return kOperandFields.at(std::ranges::find(kOperandFields, id, &OperandField::id) -
                           kOperandFields.begin());
}

template <class Enum>
Enum to_enum(std::int64_t value, Enum last, std::string_view what) {
  return static_cast<Enum>(in_range(value, 0, static_cast<std::int64_t>(last), what));
}

conv::Activation to_activation(std::int64_t value, std::string_view what) {
  return to_enum(value, conv::Activation::kExpression, what);
}

Dims to_dims(const std::int64_t* values, std::size_t count, std::int64_t for_zero = 0) {
  Dims dims;
  for (const std::int64_t value : std::span(values, count)) {
    dims.push_back(value != 0 ? value : for_zero);
  }
  return dims;
}

std::size_t spatial_axes(const kiln_tensor& w) { return std::clamp(w.rank - 2, 0, 3); }

conv::Window to_window(const kiln_conv_window* pointer, const kiln_tensor& w) {
  const kiln_conv_window given = read(pointer, "window", offsetof(kiln_conv_window, padding));
  const std::size_t axes = spatial_axes(w);
  return {to_dims(given.stride, axes, 1),
          to_dims(given.pad_low, axes),
          to_dims(given.pad_high, axes),
          to_dims(given.dilation, axes, 1),
          given.groups != 0 ? given.groups : 1,
          given.flip != 0,
          to_enum(given.padding, conv::Padding::kCircular, "window.padding"),
          to_dims(given.upsample, axes, 1)};
}

conv::Epilogue to_epilogue(const kiln_conv_epilogue* pointer) {
  const kiln_conv_epilogue given =
      read(pointer, "epilogue", offsetof(kiln_conv_epilogue, residual_after_activation));
  conv::Epilogue epilogue{.bias = given.bias != 0,
                          .scale = given.scale != 0,
                          .residual = to_optional_tensor(given.residual),
                          .activation = to_activation(given.activation, "activation"),
                          .propagate_nan = given.nan_to_zero == 0,
                          .expression = given.expression != nullptr ? given.expression : "",
                          .residual_after_activation = given.residual_after_activation != 0};
  if (given.vector_type != 0) epilogue.vector_type = to_type(given.vector_type, "vector_type");
  return epilogue;
}

conv::Prologue to_prologue(const kiln_conv_prologue* pointer) {
  const kiln_conv_prologue given = read(pointer, "prologue");
  return {.a = given.a != 0,
          .b = given.b != 0,
          .per = to_enum(given.per, conv::Per::kImageAndChannel, "prologue.per"),
          .activation = to_activation(given.activation, "prologue.activation"),
          .expression = given.expression != nullptr ? given.expression : ""};
}

conv::ChannelNorm to_channel_norm(const kiln_conv_channel_norm* pointer) {
  const kiln_conv_channel_norm given = read(pointer, "channel_norm");
  return {.norm = to_enum(given.norm, conv::Norm::kL2, "channel_norm.norm"),
          .weight = given.weight != 0,
          .bias = given.bias != 0,
          .activation = to_activation(given.activation, "channel_norm.activation"),
          .in_place = given.in_place != 0};
}

conv::Statistics to_statistics(const kiln_conv_statistics* pointer) {
  const kiln_conv_statistics given = read(pointer, "statistics");
  return {.per = to_enum(given.per, conv::Per::kImageAndChannel, "statistics.per"),
          .norm_groups = given.norm_groups,
          .affine = given.affine != 0};
}

conv::Derivative to_derivative(const kiln_conv_derivative* pointer) {
  const kiln_conv_derivative given = read(pointer, "derivative");
  return {.activation = to_activation(given.activation, "derivative.activation"),
          .from_result = given.from_result != 0,
          .a_and_b = given.a_and_b != 0,
          .per = to_enum(given.per, conv::Per::kImageAndChannel, "derivative.per"),
          .norm_groups = given.norm_groups,
          .affine = given.affine != 0,
          .bias_gradient = given.bias_gradient != 0};
}

conv::NormBackward to_norm_backward(const kiln_conv_norm_backward* pointer) {
  const kiln_conv_norm_backward given = read(pointer, "norm_backward");
  return {to_enum(given.per, conv::Per::kImageAndChannel, "norm_backward.per")};
}

conv::Quantization to_quantization(const kiln_conv_quantization* pointer) {
  const kiln_conv_quantization given = read(pointer, "quantization");
  return {.source_scale = given.source_scale != 0,
          .filter_scale =
              to_enum(given.filter_scale, conv::FilterScale::kChannel, "quantization.filter_scale"),
          .residual_scale = given.residual_scale != 0,
          .output_scale = given.output_scale != 0,
          .amax = given.amax != 0};
}

kiln_conv_problem read_problem(const kiln_conv_problem* pointer, std::string_view what) {
  return read(&required(pointer, what), what, offsetof(kiln_conv_problem, prologue));
}

conv::SecondConvolution to_second(const kiln_conv_problem* pointer) {
  const kiln_conv_problem given = read_problem(pointer, "problem.second");
  if (given.second != nullptr) refuse("problem.second", "can't have a second of its own");
  if (given.prologue != nullptr || given.channel_norm != nullptr || given.statistics != nullptr) {
    refuse("problem.second", "has a prologue, channel_norm or statistics, which belong in problem");
  }
  if (given.derivative != nullptr || given.norm_backward != nullptr)
    refuse("problem.second", "has a derivative or norm_backward, but a pair takes neither");
  if (given.quantization != nullptr)
    refuse("problem.second", "has a quantization, but a pair takes no 8-bit inputs");
  return {to_tensor(given.w), to_tensor(given.y), to_window(given.window, given.w),
          to_epilogue(given.epilogue)};
}

void set_shape(kiln_tensor& tensor, kiln_type type, const Dims& shape) {
  tensor.type = type;
  tensor.rank = static_cast<std::int16_t>(shape.size());
  std::ranges::copy(shape, tensor.shape);
}

kiln_tensor from_tensor(const conv::Tensor& tensor) {
  kiln_tensor result{.layout = KILN_STRIDED};
  set_shape(result, static_cast<kiln_type>(KILN_BOOL + static_cast<int>(tensor.type)),
            tensor.shape);
  std::ranges::copy(tensor.strides, result.strides);
  return result;
}

}  // namespace

conv::Tensor to_tensor(const kiln_tensor& given) {
  if (in_range(given.rank, 0, Dims::kMaxRank, "a tensor's rank") == 0) return {};
  const DataType type = to_type(given.type, "a tensor's type");
  const Dims shape = to_dims(given.shape, given.rank);
  if (in_range(given.layout, 0, KILN_STRIDED, "a tensor's layout") == KILN_STRIDED) {
    return {type, shape, to_dims(given.strides, given.rank)};
  }
  if (to_dims(given.strides, given.rank) != Dims::filled(given.rank, 0)) {
    refuse("a tensor", "has strides, but its layout isn't KILN_STRIDED");
  }
  return conv::Tensor::packed(type, shape, static_cast<conv::Layout>(given.layout));
}

std::optional<conv::Tensor> to_optional_tensor(const kiln_tensor& given) {
  return given.rank != 0 ? std::optional(to_tensor(given)) : std::nullopt;
}

conv::Problem to_problem(const kiln_conv_problem* pointer) {
  const kiln_conv_problem given = read_problem(pointer, "problem");
  conv::Problem problem{
      .pass = to_enum(given.pass, conv::Pass::kBackwardBias, "pass"),
      .x = to_tensor(given.x),
      .w = to_tensor(given.w),
      .y = to_tensor(given.y),
      .window = to_window(given.window, given.w),
      .epilogue = to_epilogue(given.epilogue),
      .math = given.allow_tf32 != 0 ? conv::MathMode::kAllowTf32 : conv::MathMode::kStrict,
      .quantization = to_quantization(given.quantization)};
  if (given.second != nullptr) problem.second = to_second(given.second);
  if (given.prologue != nullptr) problem.prologue = to_prologue(given.prologue);
  if (given.channel_norm != nullptr) problem.channel_norm = to_channel_norm(given.channel_norm);
  if (given.statistics != nullptr) problem.statistics = to_statistics(given.statistics);
  if (given.derivative != nullptr) problem.derivative = to_derivative(given.derivative);
  if (given.norm_backward != nullptr) problem.norm_backward = to_norm_backward(given.norm_backward);
  return problem;
}

std::vector<OperandField> fields_of(const conv::Problem& problem) {
  std::vector<OperandField> fields;
  for (const conv::OperandInfo& operand : conv::operands_of(problem))
    fields.push_back(field_of(operand.id));
  return fields;
}

kiln_conv_operands read_operands(const kiln_conv_operands* pointer) {
  return read(&required(pointer, "operands"), "operands", offsetof(kiln_conv_operands, a));
}

// Each is set, even if null: an empty tensor needs no address, and the plan refuses the others.
Operands to_operands(const kiln_conv_operands& given, std::span<const OperandField> fields) {
  Operands operands;
  for (const OperandField& field : fields) {
    kiln_address address = 0;
    std::memcpy(&address, reinterpret_cast<const char*>(&given) + field.offset, sizeof address);
    operands.set(field.id, address);
  }
  return operands.workspace(given.workspace, given.workspace_bytes);
}

}  // namespace kiln::c

namespace c = kiln::c;
namespace conv = kiln::conv;

kiln_status kiln_conv_output_shape(const kiln_tensor* x, const kiln_tensor* w,
                                   const kiln_conv_window* window, kiln_tensor* y) {
  return c::guarded([&] {
    const kiln::Dims input = c::to_tensor(c::required(x, "x")).shape;
    const kiln::Dims filter = c::to_tensor(c::required(w, "w")).shape;
    c::set_shape(c::required(y, "y"), x->type,
                 conv::output_shape(input, filter, c::to_window(window, *w)));
  });
}

kiln_status kiln_conv_transposed_shape(const kiln_tensor* y, const kiln_tensor* w,
                                       const kiln_conv_window* window,
                                       const int64_t* output_padding, kiln_tensor* x) {
  return c::guarded([&] {
    const kiln::Dims input = c::to_tensor(c::required(y, "y")).shape;
    const kiln::Dims filter = c::to_tensor(c::required(w, "w")).shape;
    const kiln::Dims extra =
        c::to_dims(output_padding, output_padding != nullptr ? c::spatial_axes(*w) : 0);
    c::set_shape(c::required(x, "x"), y->type,
                 conv::transposed_shape(input, filter, c::to_window(window, *w), extra));
  });
}

kiln_status kiln_conv_operand_count(const kiln_conv_problem* problem, size_t* count) {
  return c::guarded(
      [&] { c::required(count, "count") = conv::operands_of(c::to_problem(problem)).size(); });
}

kiln_status kiln_conv_operand(const kiln_conv_problem* problem, size_t index,
                              kiln_conv_operand_info* operand) {
  return c::guarded([&] {
    const std::vector<conv::OperandInfo> all = conv::operands_of(c::to_problem(problem));
    if (index >= all.size()) c::refuse("index", "is past the end");
    const conv::OperandInfo& found = all[index];
    const c::OperandField& field = c::field_of(found.id);
    c::write(operand,
             {.name = field.name,
              .offset = field.offset,
              .bytes = static_cast<size_t>(found.tensor.span_bytes()),
              .role = static_cast<int64_t>(found.role),
              .tensor = c::from_tensor(found.tensor)},
             "operand");
  });
}
