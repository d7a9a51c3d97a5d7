#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

namespace kiln {

// Text as an editor saved it, made plain: UTF-16 that has a byte-order mark becomes UTF-8, the mark
// goes, and CRLF and CR become LF. Throws kBadFormat, naming `origin`, for a NUL or broken UTF-16.
std::string decode_text(std::string bytes, std::string_view origin);

// decode_text of read_file.
std::string read_text(const std::filesystem::path& path, std::uint64_t limit);

bool is_utf8(std::string_view text);
// Letters, digits and underscores, not starting with a digit.
bool is_identifier(std::string_view text);
bool is_identifier_char(char c);

// Without ASCII white space at either end.
std::string_view trim(std::string_view text);

// For a terminal: control characters, and the bytes of text that isn't UTF-8, become \xNN.
std::string printable(std::string_view text);
// Input as a message shows it: printable, in single quotes, and cut short when long.
std::string quote(std::string_view text);

// " (did you mean 'grid'?)" when `word` is a likely slip for one of `known`; otherwise empty.
std::string suggestion(std::string_view word, std::span<const std::string_view> known);

// "512 B", "1.5 KiB", "2 GiB".
std::string format_bytes(std::uint64_t bytes);

}  // namespace kiln
