#include "formats/table_header.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <optional>
#include <span>

#include "base/text.h"
#include "formats/notation.h"
#include "kiln/log.h"

namespace kiln::tools {
namespace {

constexpr int kMaxTitleLines = 100;

constexpr auto kColumns = std::to_array<std::string_view>(
    {// Required
     "n", "c", "k", "input", "filter",
     // Usual
     "suite", "name", "stride", "pad", "dilation", "groups", "dtype", "layout", "passes",
     // Rare
     "flip", "expression", "k1", "filter1", "stride1", "pad1", "dilation1", "groups1", "flip1",
     "epilogue1", "expression1",
     // Around the convolution
     "padding_mode", "upsample", "padding_mode1", "upsample1", "prologue", "prologue_expression",
     "channel_norm", "statistics", "norm_groups", "derivative", "norm_backward",
     // Of 8-bit rows
     "output_dtype", "quantization",
     // Never read
     "notes"});
constexpr auto kRequired = std::span(kColumns).first<5>();
constexpr auto kUsual = std::span(kColumns).first<14>();  // that every table is likely to have
constexpr auto kRare = std::span(kColumns).subspan<14, 11>();
constexpr auto kLater = std::span(kColumns).subspan<25, 13>();
// Parts of a layer that people give a column, but that the table states in `passes`.
constexpr auto kEpilogueWords = std::to_array<std::string_view>(
    {"epilogue", "activation", "act", "relu", "bias", "scale", "residual", "transposed"});

constexpr auto kNoteWords = std::to_array<std::string_view>(
    {"note", "remark", "remarks", "comment", "comments", "description"});

bool is_number(const CsvRow& row, std::size_t index) {
  return index < row.width() && !row.cells[index].empty() &&
         row.cells[index].find_first_not_of("0123456789") == std::string::npos;
}

bool contains(std::span<const std::string_view> names, std::string_view name) {
  return std::ranges::count(names, name) != 0;
}

struct HeaderLine {
  std::string_view rest;  // of the text, from the header on
  int line = 0;
  char delimiter = ',';
};

// The delimiter with which `line` names three columns, if there is one.
std::optional<char> header_delimiter(std::string_view line, std::string_view name, int number) {
  std::string unquoted = lower_case(line);
  std::erase(unquoted, '"');
  const auto known = [](std::string_view cell) { return contains(kColumns, cell); };
  for (const char delimiter : {',', ';', '\t', '|'}) {
    for (const CsvRow& row : split_csv(unquoted, delimiter, name, number)) {
      if (std::ranges::count_if(row.cells, known) >= 3) return delimiter;
    }
  }
  return std::nullopt;
}

// The first line that names columns. A remark serves only if no other does: NumPy writes headers
// so.
HeaderLine find_header(std::string_view text, std::string_view name) {
  std::optional<HeaderLine> in_remark;
  for (int line = 1; line <= kMaxTitleLines && !text.empty(); ++line) {
    const bool remark = is_remark(text.substr(0, text.find('\n')));
    if (remark) text.remove_prefix(text.find('#') + 1);
    const std::size_t end = std::min(text.find('\n'), text.size());
    if (const auto delimiter = header_delimiter(text.substr(0, end), name, line)) {
      if (!remark) return {text, line, *delimiter};
      in_remark = {text, line, *delimiter};
    }
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  if (in_remark) return *in_remark;
  refuse_line(name, 1,
              fmt::format("found no header line, which names at least the columns {}",
                          fmt::join(kRequired, ", ")));
}

// An unknown column is the user's own, unless it may be meant to describe the layer.
void check_unknown(const std::string& column, const TableCells& table, std::string_view name,
                   int line) {
  const auto refuse = [&](std::string_view why) {
    refuse_line(name, line, fmt::format("unknown column {}{}", quote(column), why));
  };
  std::vector<std::string_view> absent;
  std::ranges::copy_if(kUsual, std::back_inserter(absent),
                       [&](std::string_view known) { return !table.columns.contains(known); });
  const std::string hint = suggestion(column, kColumns);
  const std::string_view stem =
      std::string_view(column).substr(0, column.find_last_not_of("0123456789_") + 1);
  if (contains(kEpilogueWords, stem)) {
    refuse("; passes and epilogue1 say that, as in fwd_bias_relu, dgrad or bias_relu");
  }
  if (!absent.empty()) refuse(fmt::format("{}; the table lacks {}", hint, fmt::join(absent, ", ")));
  for (const std::string_view known : kRare) {
    if (table.columns.contains(known)) continue;
    // Any short name is a few edits from "k1" or "flip1", so those must match more closely.
    const bool slip = known.size() > 5 && !suggestion(column, {&known, 1}).empty();
    if (slip || column.starts_with(known) || known == fmt::format("{}1", stem)) refuse(hint);
  }
  log(LogLevel::kWarn, fmt::format("{}:{}: ignoring column {}{}", name, line, quote(column),
                                   suggestion(column, kLater)));
}

void read_columns(const CsvRow& header, std::string_view name, TableCells& table) {
  std::vector<std::string> unknown;
  for (std::size_t i = 0; i < header.cells.size(); ++i) {
    std::string column = lower_case(header.cells[i]);
    std::ranges::replace_if(column, [](char c) { return c == ' ' || c == '-'; }, '_');
    if (!contains(kColumns, column)) {
      if (!column.empty() && !contains(kNoteWords, column)) unknown.push_back(column);
    } else if (!table.columns.emplace(column, i).second) {
      refuse_line(name, header.line, fmt::format("column '{}' appears twice", column));
    }
  }
  for (const std::string& column : unknown) check_unknown(column, table, name, header.line);
  for (const std::string_view column : kRequired) {
    if (!table.columns.contains(column)) {
      refuse_line(name, header.line, fmt::format("column '{}' is missing", column));
    }
  }
}

// Sorting a sheet can move its header down among the rows, which mustn't then pass for titles.
void check_titles(std::string titles, const TableCells& table, std::string_view name) {
  std::erase(titles, '"');
  for (const CsvRow& row : split_csv(titles, table.delimiter, name)) {
    const auto has = [&](const char* column) { return is_number(row, table.columns.at(column)); };
    if (has("n") && has("c") && has("k")) refuse_line(name, row.line, "a row is above the header");
  }
}

// A row that was cut short mustn't pass for one with defaults, nor a padding of 3,0 that spilled
// into the next cell for one of 3.
void check_widths(const CsvRow& header, const TableCells& table, std::string_view name) {
  std::size_t least = 0;
  for (const auto& [column, index] : table.columns) {
    if (contains(kUsual, column)) least = std::max(least, index + 1);
  }
  const bool ends_in_pad = lower_case(header.cells[header.width() - 1]).starts_with("pad");
  for (const CsvRow& row : table.rows) {
    if (row.cells.size() < least || row.width() > header.cells.size() ||
        (ends_in_pad && is_number(row, header.width()))) {
      refuse_line(name, row.line,
                  fmt::format("the row has {} cells, but the header has {}", row.cells.size(),
                              header.width()));
    }
  }
}

}  // namespace

TableCells split_table(std::string_view text, std::string_view name) {
  const auto [rest, line, delimiter] = find_header(text, name);
  TableCells table{.delimiter = delimiter, .rows = split_csv(rest, delimiter, name, line)};
  const CsvRow header = table.rows.empty() ? CsvRow{line} : table.rows[0];
  read_columns(header, name, table);
  check_titles(std::string(text.substr(0, text.size() - rest.size())), table, name);
  // A spreadsheet quotes a remark, and puts empty cells before it if the table starts further
  // right.
  std::erase_if(table.rows, [&](const CsvRow& row) {
    return row.cells == header.cells ||
           (row.indent() <= header.indent() && is_remark(row.cells[row.indent()]));
  });
  if (table.rows.empty()) refuse_line(name, line, "the table has no rows, other than # remarks");
  check_widths(header, table, name);
  return table;
}

}  // namespace kiln::tools
