#include "cli/value_range.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "base/fail.h"
#include "reference/host_element.h"

namespace kiln::cli {
namespace {

// The offset of the first element for which `wanted(value, offset)` holds.
template <class Wanted>
std::optional<std::int64_t> find(const tools::HostTensor& tensor, Wanted wanted) {
  const DataType type = tensor.layout().type;
  for (std::int64_t i = 0, count = tensor.layout().shape.product(); i < count; ++i) {
    if (wanted(conv::load_element(type, tensor.data(), i), i)) return i;
  }
  return std::nullopt;
}

bool has_infinity(const tools::HostTensor& tensor) {
  return find(tensor, [](double value, auto) { return std::isinf(value); }).has_value();
}

bool has_nan(const tools::HostTensor& tensor) {
  return find(tensor, [](double value, auto) { return std::isnan(value); }).has_value();
}

std::string past_the_range(DataType type, bool of_8_bit_result = false) {
  if (type == DataType::kF64 || size_of(type) == 1)
    return fmt::format("past the range of {}", to_string(type));
  const bool half = type == DataType::kF16;
  const std::string_view wider = half ? "--dtype f32" : "--dtype f64";
  return fmt::format("past the range of {}, which ends at {}; try {}", to_string(type),
                     half ? "65504" : "3.4e38",
                     of_8_bit_result ? "a larger --output-scale" : wider);
}

// These types saturate, so the rounded values don't show what was lost.
void check_8_bit_range(const tools::Array& array, const tools::HostTensor& rounded,
                       std::string_view path) {
  const conv::Tensor& layout = rounded.layout();
  const bool integer = layout.type == DataType::kI8;
  const double largest = layout.type == DataType::kE4M3 ? 448 : 57344;
  const auto changed = [&](double value, std::int64_t i) {
    const double given = value_at(array, i);
    return value != given && (integer || std::abs(given) > largest);
  };
  if (const auto at = find(rounded, changed)) {
    fail(ErrorCode::kInvalidArgument,
         "{} has {} at [{}], but {} holds {}; give the tensor divided by its scale{}", path,
         value_at(array, *at), fmt::join(conv::unravel(*at, layout.shape), ", "),
         to_string(layout.type),
         integer ? "whole numbers from -128 to 127" : fmt::format("magnitudes up to {}", largest),
         integer ? ", and rounded" : "");
  }
}

}  // namespace

void check_input_range(const tools::Array& array, const tools::HostTensor& rounded,
                       std::string_view path) {
  const conv::Tensor& layout = rounded.layout();
  if (size_of(layout.type) == 1) check_8_bit_range(array, rounded, path);
  const auto overflowed = [&](double value, std::int64_t i) {
    return std::isinf(value) && !std::isinf(value_at(array, i));
  };
  if (const auto at = find(rounded, overflowed)) {
    fail(ErrorCode::kInvalidArgument, "{} has {} at [{}], which is {}", path, value_at(array, *at),
         fmt::join(conv::unravel(*at, layout.shape), ", "), past_the_range(layout.type));
  }
  if (layout.shape.size() > 1 && !find(rounded, [](double value, auto) { return value != 0; }) &&
      find(rounded, [&](double, std::int64_t i) { return value_at(array, i) != 0; })) {
    fail(
        ErrorCode::kInvalidArgument, "every value of {} rounds to zero in {}; {}", path,
        to_string(layout.type),
        size_of(layout.type) == 1 ? "give the tensor divided by its scale" : "try a wider --dtype");
  }
}

void check_result_range(const tools::HostData& data, const tools::HostTensor& output) {
  const auto any_input = [&](auto has) {
    return std::ranges::any_of(data.inputs, [&](const auto& input) { return has(input.second); });
  };
  const DataType type = output.layout().type;
  // An expression can make either by itself, as logf(v) does, but in f16 overflow is far likelier.
  const bool expression = !tools::has_reference(data.call.problem);
  const bool infinite = (!expression || type == DataType::kF16) && has_infinity(output);
  const bool cancelled = !expression && has_nan(output) && !any_input(has_nan);
  if ((infinite || cancelled) && !any_input(has_infinity)) {
    fail(ErrorCode::kInvalidArgument, "the result has values {}",
         past_the_range(type, conv::is_8_bit(data.call.problem)));
  }
}

bool has_ordinary_value(const tools::HostTensor& tensor) {
  return find(tensor, [](double value, auto) { return std::isfinite(value) && value != 0; })
      .has_value();
}

}  // namespace kiln::cli
