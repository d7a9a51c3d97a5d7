#pragma once

#include <fmt/format.h>

#include <utility>

#include "kiln/error.h"

namespace kiln {

// Throws an Error. Out of line and cold, so that a check costs a warm path only its comparison.
template <class... Args>
[[noreturn, gnu::cold, gnu::noinline]] void fail(ErrorCode code, fmt::format_string<Args...> format,
                                                 Args&&... args) {
  throw Error(code, fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace kiln
