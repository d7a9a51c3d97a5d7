#include "formats/csv.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "kiln/error.h"

namespace kiln::tools {
namespace {

constexpr std::size_t kMaxColumns = 16384;  // as in a spreadsheet

// Cells pasted from a web page often carry no-break spaces.
std::string tidy(std::string cell) {
  constexpr std::string_view kNoBreakSpace = "\xc2\xa0";
  for (std::size_t at = 0; (at = cell.find(kNoBreakSpace, at)) != std::string::npos;) {
    cell[at++] = ' ';
    cell[at++] = ' ';
  }
  return std::string(trim(cell));
}

}  // namespace

std::size_t CsvRow::width() const {
  std::size_t count = cells.size();
  while (count > 0 && cells[count - 1].empty()) --count;
  return count;
}

std::vector<CsvRow> split_csv(std::string_view text, char delimiter, std::string_view name,
                              int first_line) {
  std::vector<CsvRow> rows;
  CsvRow row{.line = first_line};
  std::string cell;
  int line = first_line;
  const auto refuse = [&](std::string_view cause) {
    throw Error(ErrorCode::kBadFormat, fmt::format("{}:{}: {}", name, row.line, cause));
  };
  for (std::size_t at = 0; at <= text.size(); ++at) {
    const char c = at < text.size() ? text[at] : '\n';
    if (c == '"' && trim(cell).empty()) {
      for (++at; text.substr(at, 1) != "\"" || text.substr(++at, 1) == "\""; ++at) {
        if (at == text.size()) refuse("a quoted cell has no closing quote");
        if (text[at] == '\n') ++line;
        cell += text[at];
      }
      --at;
    } else if (c != delimiter && c != '\n') {
      cell += c;
    } else {
      if (row.cells.size() == kMaxColumns) refuse(fmt::format("over {} columns", kMaxColumns));
      row.cells.push_back(tidy(std::exchange(cell, {})));
      if (c != '\n') continue;
      if (row.width() > 0) rows.push_back(std::move(row));
      row = {.line = ++line};
    }
  }
  return rows;
}

}  // namespace kiln::tools
