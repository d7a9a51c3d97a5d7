#include "base/settings.h"

#include <charconv>
#include <cmath>
#include <cstdlib>
#include <memory>

#include "base/fail.h"

namespace kiln {

std::optional<std::string> environment(const char* name) {
  const char* value = secure_getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

std::optional<bool> environment_flag(const char* name) {
  const auto text = environment(name);
  if (!text) return std::nullopt;
  if (const auto flag = parse_flag(*text)) return flag;
  fail(ErrorCode::kInvalidArgument, "{} is '{}', but should be 1, true, on, 0, false or off", name,
       *text);
}

std::optional<std::uint64_t> environment_bytes(const char* name) {
  const auto text = environment(name);
  if (!text) return std::nullopt;
  if (const auto bytes = parse_bytes(*text)) return bytes;
  fail(ErrorCode::kInvalidArgument, "{} is '{}', but should be a size such as 4096, 500M or 2GiB",
       name, *text);
}

std::optional<bool> parse_flag(std::string_view text) {
  const std::string word = lower_case(text);
  if (word == "1" || word == "true" || word == "on" || word == "yes") return true;
  if (word == "0" || word == "false" || word == "off" || word == "no") return false;
  return std::nullopt;
}

std::optional<std::uint64_t> parse_bytes(std::string_view text) {
  double number = 0;
  const char* begin = std::to_address(text.begin());
  const char* end = begin + text.size();
  const auto [rest, error] = std::from_chars(begin, end, number, std::chars_format::fixed);
  if (error != std::errc{}) return std::nullopt;

  std::string unit = lower_case({rest, end});
  std::erase(unit, ' ');
  if (!unit.empty() && unit != "b") {
    const std::size_t power = std::string_view("kmgt").find(unit.front());
    const std::string tail = unit.substr(1);
    if (power == std::string_view::npos) return std::nullopt;
    if (!tail.empty() && tail != "b" && tail != "ib") return std::nullopt;
    number = std::ldexp(number, 10 * static_cast<int>(power + 1));
  }
  if (std::isnan(number) || number < 0 || number >= 0x1p63) return std::nullopt;
  return static_cast<std::uint64_t>(number);
}

std::string lower_case(std::string_view text) {
  std::string result(text);
  for (char& c : result) {
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  }
  return result;
}

}  // namespace kiln
