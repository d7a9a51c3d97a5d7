#include "base/trace.h"

#if __has_include(<nvtx3/nvToolsExt.h>)

#include <fmt/format.h>
#include <nvtx3/nvToolsExt.h>

#include <array>

namespace kiln {

bool TraceRange::available() { return true; }

void TraceRange::push(std::string_view action, std::string_view subject) {
  std::array<char, 256> text{};
  fmt::format_to_n(text.data(), text.size() - 1, "kiln {} {}", action, subject);
  nvtxRangePushA(text.data());
}

void TraceRange::pop() { nvtxRangePop(); }

}  // namespace kiln

#else

namespace kiln {

bool TraceRange::available() { return false; }
void TraceRange::push(std::string_view /*action*/, std::string_view /*subject*/) {}
void TraceRange::pop() {}

}  // namespace kiln

#endif
