#include "kiln/conv/problem.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <utility>

#include "conv/problem/element.h"
#include "conv/problem/validation.h"

namespace kiln::conv {
namespace {

// Leaves room to add a few sizes or offsets without checking each sum.
constexpr std::int64_t kMaxExtent = std::int64_t{1} << 60;

// a * b + c of numbers that aren't negative, or kMaxExtent + 1 for anything larger.
std::int64_t capped(std::int64_t a, std::int64_t b, std::int64_t c = 0) {
  std::int64_t result = 0;
  if (__builtin_mul_overflow(a, b, &result) || __builtin_add_overflow(result, c, &result)) {
    return kMaxExtent + 1;
  }
  return std::min(result, kMaxExtent + 1);
}

bool is_16_bit(DataType type) { return type == DataType::kF16 || type == DataType::kBF16; }

void check_shape(const Dims& shape, Field field, bool has_batch) {
  if (shape.size() < 3) {
    refuse(field, ".shape is [{}], but needs 2 leading axes and 1 to 3 spatial ones",
           to_string(shape));
  }
  std::int64_t elements = 1;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    const std::int64_t least = axis == 0 && has_batch ? 0 : 1;
    if (shape[axis] < least) {
      refuse(field, ".shape is {}, but axis {} must be at least {}", to_string(shape), axis, least);
    }
    elements = capped(elements, std::max<std::int64_t>(shape[axis], 1));
  }
  if (elements > kMaxExtent) refuse(field, ".shape is {}: over 2^60 elements", to_string(shape));
}

void complete_tensor(Tensor& tensor, Field field, bool has_batch = true) {
  if (!is_element(tensor.type)) {
    refuse(field, ".type is {}, but must be f16, bf16, f32, f64, e4m3, e5m2 or i8",
           tensor.type <= DataType::kE5M2 ? to_string(tensor.type) : "unknown");
  }
  check_shape(tensor.shape, field, has_batch);
  if (tensor.strides.empty()) {
    tensor = Tensor::packed(tensor.type, tensor.shape, Layout::kChannelsFirst);
  }
  if (tensor.strides.size() != tensor.shape.size()) {
    refuse(field, ".strides is {}, but the shape {} has {} axes", to_string(tensor.strides),
           to_string(tensor.shape), tensor.shape.size());
  }
  if (std::ranges::min(tensor.strides) < 0) {
    refuse(field, ".strides is {}, but none may be negative", to_string(tensor.strides));
  }
  if (tensor.span_bytes() > kMaxExtent) {
    refuse(field, " spans over 2^60 bytes, with shape {} and strides {}", to_string(tensor.shape),
           to_string(tensor.strides));
  }
}

// Each axis must step past all that the finer ones reach, as in any slice of a packed tensor.
void check_no_overlap(const Tensor& tensor, Field field) {
  if (tensor.shape[0] == 0) return;
  std::array<std::pair<std::int64_t, std::int64_t>, Dims::kMaxRank> axes{};
  for (std::size_t axis = 0; axis < tensor.shape.size(); ++axis) {
    axes[axis] = {tensor.strides[axis], tensor.shape[axis]};
  }
  std::ranges::sort(axes);
  std::int64_t reach = 0;
  for (const auto& [stride, size] : axes) {
    if (size <= 1) continue;
    if (stride <= reach) {
      refuse(field, " is the output, but its axes overlap, with shape {} and strides {}",
             to_string(tensor.shape), to_string(tensor.strides));
    }
    reach += stride * (size - 1);
  }
}

Dims complete_list(const Dims& list, const Dims& fallback, std::int64_t least, Field field) {
  if (list.empty()) return fallback;
  if (list.size() != 1 && list.size() != fallback.size()) {
    refuse(field, " is {}, but needs one value, or one for each of the {} spatial axes",
           to_string(list), fallback.size());
  }
  if (std::ranges::min(list) < least || std::ranges::max(list) > kMaxExtent) {
    refuse(field, " is {}, but each value must be from {} to 2^60", to_string(list), least);
  }
  return list.size() == 1 ? Dims::filled(fallback.size(), list[0]) : list;
}

Window complete_window(Window window, std::size_t rank, std::string_view prefix) {
  const Dims ones = Dims::filled(rank, 1);
  const Dims zeros = Dims::filled(rank, 0);
  window.stride = complete_list(window.stride, ones, 1, {prefix, "window.stride"});
  window.dilation = complete_list(window.dilation, ones, 1, {prefix, "window.dilation"});
  window.pad_low = complete_list(window.pad_low, zeros, 0, {prefix, "window.pad_low"});
  window.pad_high = complete_list(window.pad_high, window.pad_low, 0, {prefix, "window.pad_high"});
  window.upsample = complete_list(window.upsample, ones, 1, {prefix, "window.upsample"});
  check_enum(window.padding, Padding::kCircular, {prefix, "window.padding"});
  if (window.groups < 1) {
    refuse({prefix, "window.groups"}, " is {}, but must be at least 1", window.groups);
  }
  return window;
}

// Checks the filter against the tensor that it is applied to, and completes the window.
Window window_for(const Dims& data, const Dims& w, const Window& window, std::string_view prefix) {
  const Field field{prefix, "w"};
  check_shape(w, field, false);
  if (w.size() != data.size()) {
    refuse(field, ".shape is {}, but needs as many axes as {}", to_string(w), to_string(data));
  }
  const Window full = complete_window(window, w.size() - 2, prefix);
  if (w[0] % full.groups != 0) {
    refuse(field, ".shape is {}, but its {} output channels don't divide into {} groups",
           to_string(w), w[0], full.groups);
  }
  return full;
}

// The size of x once it is upsampled, of which the padding must be a part.
std::int64_t unpadded_size(const Dims& x, const Window& full, std::size_t axis,
                           std::string_view prefix) {
  const std::int64_t size = capped(x[axis + 2], full.upsample[axis]);
  if (size > kMaxExtent)
    refuse({prefix, "window.upsample"}, " is {}: over 2^60 pixels", to_string(full.upsample));
  const std::int64_t most = full.padding == Padding::kReflect    ? size - 1
                            : full.padding == Padding::kCircular ? size
                                                                 : kMaxExtent;
  if (const std::int64_t pad = std::max(full.pad_low[axis], full.pad_high[axis]); pad > most) {
    refuse({prefix, "window.padding"},
           " is {}, which adds at most {} to a size of {}, but spatial axis {} is padded by {}",
           to_string(full.padding), most, size, axis, pad);
  }
  return size;
}

Dims forward_shape(const Dims& x, const Dims& w, const Window& full, std::string_view prefix) {
  const Field field{prefix, "w"};
  if (capped(w[1], full.groups) != x[1]) {
    refuse(field,
           ".shape is {}, which takes {} channels in each of {} groups, but its input {} has {}",
           to_string(w), w[1], full.groups, to_string(x), x[1]);
  }
  Dims y{x[0], w[0]};
  for (std::size_t axis = 0; axis + 2 < x.size(); ++axis) {
    const std::int64_t padded =
        unpadded_size(x, full, axis, prefix) + full.pad_low[axis] + full.pad_high[axis];
    const std::int64_t reach = capped(w[axis + 2] - 1, full.dilation[axis], 1);
    if (reach > std::min(padded, kMaxExtent)) {
      refuse(field,
             ".shape is {}, which with dilation {} covers {} on spatial axis {}, but the "
             "padded input has only {}",
             to_string(w), to_string(full.dilation), reach, axis, padded);
    }
    y.push_back((padded - reach) / full.stride[axis] + 1);
  }
  return y;
}

void check_type(const Tensor& tensor, Field field, DataType expected, std::string_view of) {
  if (tensor.type != expected) {
    refuse(field, ".type is {}, but {} is {}", to_string(tensor.type), of, to_string(expected));
  }
}

// Of a problem whose inputs aren't 8-bit ones.
void check_floating(const Tensor& tensor, Field field) {
  if (tensor.type >= DataType::kF16 && tensor.type <= DataType::kF64) return;
  refuse(field, ".type is {}, which needs the forward pass or the data gradient of 8-bit inputs",
         to_string(tensor.type));
}

void check_types(const Tensor& x, const Tensor& w, const Tensor& y, Pass pass,
                 std::string_view prefix) {
  const bool wide_gradient =
      pass == Pass::kBackwardFilter && is_16_bit(x.type) && w.type == DataType::kF32;
  if (!wide_gradient) check_type(w, {prefix, "w"}, x.type, "x");
  check_type(y, {prefix, "y"}, x.type, "x");
  check_floating(x, {"", "x"});
}

// The parts of one convolution of `x`, which is complete already.
void complete_convolution(const Tensor& x, Tensor& w, Tensor& y, Window& window,
                          std::string_view prefix) {
  complete_tensor(w, {prefix, "w"}, false);
  complete_tensor(y, {prefix, "y"});
  window = window_for(x.shape, w.shape, window, prefix);
  const Dims expected = forward_shape(x.shape, w.shape, window, prefix);
  if (y.shape != expected) {
    refuse({prefix, "y"}, ".shape is {}, but input {} and filter {} give {}", to_string(y.shape),
           to_string(x.shape), to_string(w.shape), to_string(expected));
  }
}

void complete_vector_type(Epilogue& epilogue, DataType data, std::string_view prefix) {
  if (size_of(data) == 1 || data == DataType::kI32) {
    if (epilogue.vector_type.value_or(DataType::kF32) != DataType::kF32) {
      refuse({prefix, "epilogue.vector_type"}, " is {}, but with an output of {} it must be f32",
             to_string(*epilogue.vector_type), to_string(data));
    }
    epilogue.vector_type = data = DataType::kF32;
  }
  const DataType type = epilogue.vector_type.value_or(data);
  if (type != data && (type != DataType::kF32 || !is_16_bit(data))) {
    refuse({prefix, "epilogue.vector_type"}, " is {}, but with {} tensors it must be {}{}",
           to_string(type), to_string(data), to_string(data), is_16_bit(data) ? " or f32" : "");
  }
  epilogue.vector_type = type;
}

void complete_epilogue(Epilogue& epilogue, const Tensor& output, std::string_view prefix) {
  complete_vector_type(epilogue, output.type, prefix);
  check_activation(epilogue.activation, epilogue.expression,
                   prefix.empty() ? "epilogue." : "second.epilogue.");
  if (!epilogue.residual) return;
  const Field field{prefix, "epilogue.residual"};
  complete_tensor(*epilogue.residual, field);
  check_type(*epilogue.residual, field, output.type, "the output");
  if (epilogue.residual->shape != output.shape) {
    refuse(field, ".shape is {}, but the output's is {}", to_string(epilogue.residual->shape),
           to_string(output.shape));
  }
}

void complete_gradient_epilogue(Problem& problem) {
  const Epilogue& epilogue = problem.epilogue;
  const std::array<std::pair<bool, std::string_view>, 5> parts{{
      {epilogue.bias, "bias"},
      {epilogue.scale, "scale"},
      {epilogue.residual.has_value(), "residual"},
      {epilogue.activation != Activation::kIdentity, "activation"},
      {!epilogue.expression.empty(), "expression"},
  }};
  for (const auto& [set, name] : parts) {
    if (!set) continue;
    refuse({"epilogue.", name}, " is set, but {} takes only alpha and beta",
           to_string(problem.pass));
  }
  complete_vector_type(problem.epilogue, problem.y.type, "");
}

// NVIDIA's libraries all obey this variable.
bool tf32_is_overridden() {
  const char* value = std::getenv("NVIDIA_TF32_OVERRIDE");
  return value != nullptr && std::string_view(value) == "0";
}

}  // namespace

Tensor Tensor::packed(DataType type, const Dims& shape, Layout layout) {
  Tensor tensor{type, shape, Dims::filled(shape.size(), 0)};
  std::int64_t stride = 1;
  const auto place = [&](std::size_t axis) {
    tensor.strides[axis] = stride;
    stride = capped(stride, std::max<std::int64_t>(shape[axis], 1));
  };
  const bool channels_last = layout == Layout::kChannelsLast && shape.size() > 2;
  if (channels_last) place(1);
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    if (axis != 1 || !channels_last) place(axis);
  }
  return tensor;
}

std::int64_t Tensor::span_bytes() const {
  const Dims steps =
      strides.empty() ? packed(type, shape, Layout::kChannelsFirst).strides : strides;
  std::int64_t elements = 1;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] <= 0) return 0;
    elements = capped(shape[axis] - 1, steps[axis], elements);
  }
  return capped(elements, static_cast<std::int64_t>(size_of(type)));
}

Dims output_shape(const Dims& x, const Dims& w, const Window& window) {
  check_shape(x, {"", "x"}, true);
  return forward_shape(x, w, window_for(x, w, window, ""), "");
}

Dims transposed_shape(const Dims& y, const Dims& w, const Window& window,
                      const Dims& output_padding) {
  check_shape(y, {"", "y"}, true);
  const Window full = window_for(y, w, window, "");
  if (y[1] != w[0]) {
    refuse({"", "y"}, ".shape is {}, but the filter {} has {} output channels", to_string(y),
           to_string(w), w[0]);
  }
  const Field field{"", "output_padding"};
  const Dims extra = complete_list(output_padding, Dims::filled(y.size() - 2, 0), 0, field);
  Dims x{y[0], capped(w[1], full.groups)};
  for (std::size_t axis = 0; axis < extra.size(); ++axis) {
    if (extra[axis] >= full.stride[axis]) {
      refuse(field, " is {}, but must be less than the stride, {}", to_string(extra),
             to_string(full.stride));
    }
    const std::int64_t reach = capped(w[axis + 2] - 1, full.dilation[axis], 1 + extra[axis]);
    const std::int64_t padded = capped(y[axis + 2] - 1, full.stride[axis], reach);
    const std::int64_t size = padded - full.pad_low[axis] - full.pad_high[axis];
    if (padded <= kMaxExtent && size % full.upsample[axis] != 0) {
      refuse({"", "window.upsample"}, " is {}, which doesn't divide spatial axis {} of size {}",
             to_string(full.upsample), axis, size);
    }
    x.push_back(padded > kMaxExtent ? padded : size / full.upsample[axis]);
  }
  check_shape(x, {"", "x"}, true);
  return x;
}

Problem validated(Problem problem) {
  if (problem.pass > Pass::kBackwardBias) {
    refuse({"", "pass"}, " is {}, which names no pass", static_cast<int>(problem.pass));
  }
  if (problem.second && problem.pass != Pass::kForward) {
    refuse({"", "second"}, " is set, but the pass is {}, not fwd", to_string(problem.pass));
  }
  check_passes_of_fusions(problem);
  if (problem.math == MathMode::kAllowTf32 && tf32_is_overridden())
    problem.math = MathMode::kStrict;
  const bool is_8_bit = has_8_bit_inputs(problem);
  if (!is_8_bit && problem.quantization != Quantization{})
    refuse({"", "quantization"}, " is set, but the inputs aren't of 8 bits");
  if (problem.pass == Pass::kBackwardBias) {
    complete_tensor(problem.y, {"", "y"});
    check_floating(problem.y, {"", "y"});
    problem.window = complete_window(problem.window, problem.y.shape.size() - 2, "");
    complete_gradient_epilogue(problem);
    return problem;
  }

  complete_tensor(problem.x, {"", "x"});
  complete_convolution(problem.x, problem.w, problem.y, problem.window, "");
  if (is_8_bit) {
    check_8_bit(problem);
  } else {
    check_types(problem.x, problem.w, problem.y, problem.pass, "");
  }
  if (problem.pass == Pass::kBackwardFilter) {
    check_no_overlap(problem.w, {"", "w"});
    complete_gradient_epilogue(problem);
  } else if (problem.pass == Pass::kBackwardData) {
    check_no_overlap(problem.x, {"", "x"});
    complete_epilogue(problem.epilogue, problem.x, "");
  } else {
    if (!problem.second) check_no_overlap(problem.y, {"", "y"});
    complete_epilogue(problem.epilogue, problem.y, "");
  }
  if (auto& second = problem.second) {
    complete_convolution(problem.y, second->w, second->y, second->window, "second.");
    check_types(problem.y, second->w, second->y, problem.pass, "second.");
    check_no_overlap(second->y, {"second.", "y"});
    complete_epilogue(second->epilogue, second->y, "second.");
  }
  if (problem.norm_backward)
    check_no_overlap(problem.pass == Pass::kForward ? problem.x : problem.y, {"", "raw_gradient"});
  complete_fusions(problem);
  return problem;
}

}  // namespace kiln::conv
