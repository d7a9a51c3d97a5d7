#include "problem.h"

#include <fmt/format.h>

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

conv::Tensor tensor_field(nb::handle object, const char* name) {
  const nb::object tensor = object.attr(name);
  if (tensor.is_none()) return {};
  expect(tensor, "Tensor");
  return {to_type(tensor.attr("type")), dims_field(tensor, "shape"), dims_field(tensor, "strides")};
}

conv::Epilogue to_epilogue(nb::handle object) {
  expect(object, "Epilogue");
  conv::Epilogue epilogue{.bias = field<bool>(object, "bias"),
                          .scale = field<bool>(object, "scale"),
                          .propagate_nan = field<bool>(object, "propagate_nan"),
                          .expression = field<std::string>(object, "expression")};
  if (!object.attr("vector_type").is_none()) {
    epilogue.vector_type = to_type(object.attr("vector_type"));
  }
  if (!object.attr("residual").is_none()) epilogue.residual = tensor_field(object, "residual");
  const auto name = field<std::string>(object, "activation");
  const auto activation = conv::parse_activation(name);
  if (!activation) refuse(fmt::format("'{}' is not an activation", name));
  epilogue.activation = *activation;
  return epilogue;
}

}  // namespace

conv::Tensor to_tensor(const Array& array, std::string_view name) {
  // The array interface has no name for bf16, the only other type of its size.
  if ((!array.type && array.item_bytes != 2) || array.shape.size() > Dims::kMaxRank) {
    refuse(fmt::format("'{}' has {} axes of {}, which no convolution takes", name,
                       array.shape.size(), array.type_name()));
  }
  conv::Tensor tensor{array.type.value_or(DataType::kBF16)};
  for (const std::int64_t size : array.shape) tensor.shape.push_back(size);
  for (const std::int64_t stride : array.strides) tensor.strides.push_back(stride);
  return tensor;
}

conv::Window to_window(nb::handle window) {
  expect(window, "Window");
  return {dims_field(window, "stride"),          dims_field(window, "pad_low"),
          dims_field(window, "pad_high"),        dims_field(window, "dilation"),
          field<std::int64_t>(window, "groups"), field<bool>(window, "flip")};
}

conv::Problem to_problem(nb::handle object) {
  expect(object, "Problem");
  const auto name = field<std::string>(object, "pass_");
  const auto pass = conv::parse_pass(name);
  if (!pass) refuse(fmt::format("pass_ must be fwd, dgrad, wgrad or bgrad, but is '{}'", name));
  conv::Problem problem{
      .pass = *pass,
      .x = tensor_field(object, "x"),
      .w = tensor_field(object, "w"),
      .y = tensor_field(object, "y"),
      .window = to_window(object.attr("window")),
      .epilogue = to_epilogue(object.attr("epilogue")),
      .math = field<bool>(object, "tf32") ? conv::MathMode::kAllowTf32 : conv::MathMode::kStrict};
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
  return {field<double>(object, "alpha"), field<std::optional<double>>(object, "beta"),
          field<double>(object, "gamma"), field<std::optional<double>>(object, "coefficient")};
}

}  // namespace kiln::python
