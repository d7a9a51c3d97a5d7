#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace kiln::tools {

struct CsvRow {
  int line = 0;  // where it starts, from 1
  std::vector<std::string> cells;

  // Up to the last cell that isn't empty.
  [[nodiscard]] std::size_t width() const;
};

// Splits decoded text by RFC 4180, and trims each cell. Rows with no text are left out. `name` is
// for messages.
std::vector<CsvRow> split_csv(std::string_view text, char delimiter, std::string_view name,
                              int first_line = 1);

}  // namespace kiln::tools
