#pragma once

#include <fmt/format.h>

#include <span>

#include "pytorch/call.h"
#include "pytorch/recipe.h"

// Joins a recipe and its operands into a call. Each function throws if they don't fit.
namespace kiln::pytorch {

template <class... Values>
[[noreturn]] void refuse(fmt::format_string<Values...> format, Values&&... values) {
  throw Error(ErrorCode::kInvalidArgument, fmt::format(format, std::forward<Values>(values)...));
}

// The one device that they are on, which Kiln must serve. `operands` are the recipe's inputs, and
// then its outputs, if those exist yet.
Device device_of(const Recipe& recipe, std::span<const Operand> operands);

// `operands` are the recipe's inputs and then its outputs, and must outlive the call.
Call bind_call(const Recipe& recipe, std::span<Operand> operands, Device device);

}  // namespace kiln::pytorch
