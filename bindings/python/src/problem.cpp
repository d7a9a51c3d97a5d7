#include "problem.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace kiln::python {
namespace {

void expect(nb::handle object, const char* name) {
  if (nb::isinstance(object, nb::module_::import_("kiln.conv").attr(name))) return;
  refuse_type(fmt::format("the {}", name), fmt::format("a kiln.conv.{}", name), object);
}

template <class T>
T field(nb::handle object, const char* name) {
  const nb::object value = object.attr(name);
  T result{};
  if (nb::try_cast(value, result)) return result;
  throw nb::type_error(fmt::format("{} can't be {}", name, nb::repr(value).c_str()).c_str());
}

Dims dims_field(nb::handle object, const char* name) {
  const nb::object value = object.attr(name);
  return value.is_none() ? Dims{} : to_dims(value, name);
}

template <class Enum>
Enum enum_field(nb::handle object, const char* name, Enum last) {
  const auto given = field<std::string>(object, name);
  std::vector<std::string_view> known;
  for (int value = 0; value <= static_cast<int>(last); ++value) {
    known.push_back(to_string(static_cast<Enum>(value)));
    if (known.back() == given) return static_cast<Enum>(value);
  }
  refuse(fmt::format("{} must be one of {}, but is '{}'", name, fmt::join(known, ", "), given));
}

conv::Activation activation_field(nb::handle object) {
  return enum_field(object, "activation", conv::Activation::kExpression);
}

conv::Tensor tensor_field(nb::handle object, const char* name) {
  const nb::object tensor = object.attr(name);
  if (tensor.is_none()) return {};
  expect(tensor, "Tensor");
  return {to_type(tensor.attr("type")), dims_field(tensor, "shape"), dims_field(tensor, "strides")};
}

conv::Epilogue to_epilogue(nb::handle object) {
  expect(object, "Epilogue");
  conv::Epilogue epilogue{
      .bias = field<bool>(object, "bias"),
      .scale = field<bool>(object, "scale"),
      .activation = activation_field(object),
      .propagate_nan = field<bool>(object, "propagate_nan"),
      .expression = field<std::string>(object, "expression"),
      .residual_after_activation = field<bool>(object, "residual_after_activation")};
  if (!object.attr("vector_type").is_none()) {
    epilogue.vector_type = to_type(object.attr("vector_type"));
  }
  if (!object.attr("residual").is_none()) epilogue.residual = tensor_field(object, "residual");
  return epilogue;
}

std::optional<conv::Prologue> to_prologue(nb::handle object) {
  if (object.is_none()) return std::nullopt;
  expect(object, "Prologue");
  return conv::Prologue{field<bool>(object, "a"), field<bool>(object, "b"),
                        enum_field(object, "per", conv::Per::kImageAndChannel),
                        activation_field(object), field<std::string>(object, "expression")};
}

std::optional<conv::ChannelNorm> to_channel_norm(nb::handle object) {
  if (object.is_none()) return std::nullopt;
  expect(object, "ChannelNorm");
  return conv::ChannelNorm{enum_field(object, "norm", conv::Norm::kL2),
                           field<bool>(object, "weight"), field<bool>(object, "bias"),
                           activation_field(object), field<bool>(object, "in_place")};
}

std::optional<conv::Statistics> to_statistics(nb::handle object) {
  if (object.is_none()) return std::nullopt;
  expect(object, "Statistics");
  return conv::Statistics{enum_field(object, "per", conv::Per::kImageAndChannel),
                          field<std::int64_t>(object, "norm_groups"),
                          field<bool>(object, "affine")};
}

std::optional<conv::Derivative> to_derivative(nb::handle object) {
  if (object.is_none()) return std::nullopt;
  expect(object, "Derivative");
  return conv::Derivative{activation_field(object),
                          field<bool>(object, "from_result"),
                          field<bool>(object, "a_and_b"),
                          enum_field(object, "per", conv::Per::kImageAndChannel),
                          field<std::int64_t>(object, "norm_groups"),
                          field<bool>(object, "affine"),
                          field<bool>(object, "bias_gradient")};
}

std::optional<conv::NormBackward> to_norm_backward(nb::handle object) {
  if (object.is_none()) return std::nullopt;
  expect(object, "NormBackward");
  return conv::NormBackward{enum_field(object, "per", conv::Per::kImageAndChannel)};
}

conv::Quantization to_quantization(nb::handle object) {
  expect(object, "Quantization");
  return {field<bool>(object, "source_scale"),
          enum_field(object, "filter_scale", conv::FilterScale::kChannel),
          field<bool>(object, "residual_scale"), field<bool>(object, "output_scale"),
          field<bool>(object, "amax")};
}

}  // namespace

conv::Tensor to_tensor(const Array& array, std::string_view name) {
  // The array interface has no name for bf16, the only other type of its size.
  if ((!array.type && array.item_bytes != 2) || array.shape.size() > Dims::kMaxRank) {
    refuse(fmt::format("'{}' has {} axes of {}, which no convolution takes{}", name,
                       array.shape.size(), array.type_name(),
                       !array.type && array.item_bytes == 1
                           ? "; of the float8 types, pass e4m3fn or e5m2 through DLPack"
                           : ""));
  }
  conv::Tensor tensor{array.type.value_or(DataType::kBF16)};
  for (const std::int64_t size : array.shape) tensor.shape.push_back(size);
  for (const std::int64_t stride : array.strides) tensor.strides.push_back(stride);
  return tensor;
}

conv::Window to_window(nb::handle window) {
  expect(window, "Window");
  return {dims_field(window, "stride"),
          dims_field(window, "pad_low"),
          dims_field(window, "pad_high"),
          dims_field(window, "dilation"),
          field<std::int64_t>(window, "groups"),
          field<bool>(window, "flip"),
          enum_field(window, "padding", conv::Padding::kCircular),
          dims_field(window, "upsample")};
}

conv::Problem to_problem(nb::handle object) {
  expect(object, "Problem");
  conv::Problem problem{
      .pass = enum_field(object, "pass_", conv::Pass::kBackwardBias),
      .x = tensor_field(object, "x"),
      .w = tensor_field(object, "w"),
      .y = tensor_field(object, "y"),
      .window = to_window(object.attr("window")),
      .epilogue = to_epilogue(object.attr("epilogue")),
      .math = field<bool>(object, "tf32") ? conv::MathMode::kAllowTf32 : conv::MathMode::kStrict,
      .prologue = to_prologue(object.attr("prologue")),
      .channel_norm = to_channel_norm(object.attr("channel_norm")),
      .statistics = to_statistics(object.attr("statistics")),
      .derivative = to_derivative(object.attr("derivative")),
      .norm_backward = to_norm_backward(object.attr("norm_backward")),
      .quantization = to_quantization(object.attr("quantization"))};
  if (const nb::object second = object.attr("second"); !second.is_none()) {
    expect(second, "Second");
    problem.second = {tensor_field(second, "w"), tensor_field(second, "y"),
                      to_window(second.attr("window")), to_epilogue(second.attr("epilogue"))};
  }
  return problem;
}

conv::PlanOptions to_plan_options(nb::handle object) {
  conv::PlanOptions options;
  if (object.is_none()) return options;
  expect(object, "Options");
  if (const auto limit = field<std::optional<std::size_t>>(object, "workspace_limit")) {
    options.workspace_limit = *limit;
  }
  options.deterministic = field<bool>(object, "deterministic");
  options.contain_nan = field<bool>(object, "contain_nan");
  options.algorithm = field<std::string>(object, "algorithm");
  options.tune = field<std::optional<bool>>(object, "tune");
  options.runtime_shapes = field<bool>(object, "runtime_shapes");
  if (!object.attr("device").is_none()) options.device = to_device(object.attr("device"));
  return options;
}

conv::Scalars to_scalars(nb::handle object) {
  if (object.is_none()) return {};
  expect(object, "Scalars");
  return {field<double>(object, "alpha"),
          field<std::optional<double>>(object, "beta"),
          field<double>(object, "gamma"),
          field<std::optional<double>>(object, "coefficient"),
          field<std::optional<double>>(object, "prologue_coefficient"),
          field<std::optional<double>>(object, "norm_coefficient"),
          field<double>(object, "epsilon"),
          field<std::optional<double>>(object, "derivative_coefficient"),
          field<double>(object, "output_scale")};
}

}  // namespace kiln::python
