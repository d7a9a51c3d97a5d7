#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

// Environment variables. An empty one counts as unset; one that makes no sense is an Error that
// names it.
namespace kiln {

std::optional<std::string> environment(const char* name);
std::optional<bool> environment_flag(const char* name);
std::optional<std::uint64_t> environment_bytes(const char* name);

// 1, true, on or yes, and their opposites, in any case.
std::optional<bool> parse_flag(std::string_view text);
// "4096", "500M", "1.5 GiB". Every unit is a power of 1024.
std::optional<std::uint64_t> parse_bytes(std::string_view text);

std::string lower_case(std::string_view text);

}  // namespace kiln
