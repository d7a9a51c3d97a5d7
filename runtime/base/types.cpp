#include "kiln/types.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "kiln/error.h"

namespace kiln {
namespace {

constexpr std::array<std::string_view, 15> kTypeNames = {"bool", "i8",  "u8",  "i16",  "u16",
                                                         "i32",  "u32", "i64", "u64",  "f16",
                                                         "bf16", "f32", "f64", "e4m3", "e5m2"};
constexpr std::array<std::string_view, 4> kRoleNames = {"input", "output", "inout", "workspace"};

}  // namespace

std::string_view to_string(DataType type) { return kTypeNames.at(static_cast<std::size_t>(type)); }

std::optional<DataType> parse_data_type(std::string_view name) {
  const auto* found = std::find(kTypeNames.begin(), kTypeNames.end(), name);
  if (found == kTypeNames.end()) return std::nullopt;
  return static_cast<DataType>(found - kTypeNames.begin());
}

std::string_view to_string(Role role) { return kRoleNames.at(static_cast<std::size_t>(role)); }

void Dims::throw_too_many_axes() {
  throw Error(ErrorCode::kInvalidArgument,
              fmt::format("a shape has at most {} axes, but more were given", kMaxRank));
}

std::string to_string(const Dims& dims) { return fmt::format("{}", fmt::join(dims, "x")); }

}  // namespace kiln
