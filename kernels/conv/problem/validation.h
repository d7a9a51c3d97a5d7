#pragma once

#include <fmt/format.h>

#include <utility>

#include "kiln/conv/problem.h"
#include "kiln/error.h"

// The parts of validated().
namespace kiln::conv {

// Named in two parts, so that a valid problem builds no string.
struct Field {
  std::string_view prefix;
  std::string_view name;
};

template <class... Args>
[[noreturn]] void refuse(Field field, fmt::format_string<Args...> format, Args&&... args) {
  throw Error(ErrorCode::kInvalidArgument,
              fmt::format("invalid convolution: {}{}{}", field.prefix, field.name,
                          fmt::format(format, std::forward<Args>(args)...)));
}

template <class Enum>
void check_enum(Enum value, Enum last, Field field) {
  if (value > last) refuse(field, " is {}, which names nothing", static_cast<int>(value));
}

void check_activation(Activation activation, const std::string& expression,
                      std::string_view prefix);
// Whether the pass takes the problem's parts, and whether they go together.
void check_passes_of_fusions(const Problem& problem);
// These two are for a problem whose tensors are complete.
void complete_fusions(Problem& problem);
void check_8_bit(const Problem& problem);

}  // namespace kiln::conv
