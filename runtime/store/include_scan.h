#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace kiln {

// An #include or __has_include that spells out its file.
struct IncludeUse {
  std::size_t begin = 0;  // of the keyword
  std::size_t end = 0;    // past the name, or past the closing parenthesis
  std::string name;
  bool quoted = false;
  bool next = false;  // #include_next
  bool test = false;  // __has_include
};

struct IncludeScan {
  std::vector<IncludeUse> uses;     // in order
  bool computed = false;            // some file is named by a macro
  bool reads_clock = false;         // __DATE__, __TIME__ or __TIMESTAMP__
  std::vector<std::string> macros;  // the macro bodies and computed names that hold a slash
};

// Looks at every branch of every #if, so it finds all that a compile could read.
IncludeScan scan_includes(std::string_view text);

}  // namespace kiln
