#include "formats/table.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <map>
#include <span>

#include "base/file.h"
#include "base/text.h"
#include "formats/csv.h"
#include "formats/notation.h"
#include "kiln/error.h"
#include "kiln/log.h"

namespace kiln::tools {
namespace {

constexpr std::uint64_t kMaxBytes = 16 * kMiB;
constexpr std::size_t kMaxWorkloads = 100'000;
constexpr int kMaxTitleLines = 100;

// The required columns come first, and then the others that every table is likely to have.
constexpr std::size_t kRequired = 5;
constexpr std::size_t kUsual = 14;
constexpr auto kColumns = std::to_array<std::string_view>(
    {"n",       "c",          "k",         "input",       "filter",  "suite",  "name",
     "stride",  "pad",        "dilation",  "groups",      "dtype",   "layout", "passes",
     "flip",    "expression", "k1",        "filter1",     "stride1", "pad1",   "dilation1",
     "groups1", "flip1",      "epilogue1", "expression1", "notes"});

[[noreturn]] void refuse(std::string_view name, int line, std::string_view cause) {
  throw Error(ErrorCode::kBadFormat, fmt::format("{}:{}: {}", name, line, cause));
}

bool is_known(std::string_view column) { return std::ranges::count(kColumns, column) != 0; }

// The header and all that follows. It is the first line that names three columns.
std::vector<CsvRow> rows_from_header(std::string_view text, std::string_view name) {
  for (int line = 1; line <= kMaxTitleLines && !text.empty(); ++line) {
    const std::size_t end = std::min(text.find('\n'), text.size());
    std::string unquoted = lower_case(text.substr(0, end));
    std::erase(unquoted, '"');
    for (const char delimiter : {',', ';', '\t', '|'}) {
      for (const CsvRow& row : split_csv(unquoted, delimiter, name, line)) {
        if (std::ranges::count_if(row.cells, is_known) >= 3) {
          return split_csv(text, delimiter, name, line);
        }
      }
    }
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  refuse(name, 1,
         fmt::format("found no header line, which names at least the columns {}",
                     fmt::join(std::span(kColumns).first(kRequired), ", ")));
}

using Columns = std::map<std::string, std::size_t, std::less<>>;

Columns read_header(const CsvRow& header, std::string_view name) {
  Columns columns;
  std::vector<std::string> unknown;
  for (std::size_t i = 0; i < header.cells.size(); ++i) {
    const std::string column = lower_case(header.cells[i]);
    if (!is_known(column)) {
      if (!column.empty()) unknown.push_back(column);
    } else if (!columns.emplace(column, i).second) {
      refuse(name, header.line, fmt::format("column '{}' appears twice", column));
    }
  }
  std::vector<std::string_view> absent;
  std::ranges::copy_if(std::span(kColumns).first(kUsual), std::back_inserter(absent),
                       [&](std::string_view column) { return !columns.contains(column); });
  for (const std::string& column : unknown) {
    // It may be a slip for an absent column, whose default would then be taken in silence.
    const std::string hint = suggestion(column, kColumns);
    if (!absent.empty()) {
      refuse(name, header.line,
             fmt::format("unknown column {}{}; the table lacks {}", quote(column), hint,
                         fmt::join(absent, ", ")));
    }
    log(LogLevel::kWarn,
        fmt::format("{}:{}: ignoring column {}{}", name, header.line, quote(column), hint));
  }
  for (const std::string_view column : std::span(kColumns).first(kRequired)) {
    if (!columns.contains(column)) {
      refuse(name, header.line, fmt::format("column '{}' is missing", column));
    }
  }
  return columns;
}

// Reads one row. Its errors name the column, and leave the file and line to the caller.
class RowReader {
 public:
  RowReader(const Columns& columns, const CsvRow& row) : columns_(columns), row_(row) {}

  void append_to(std::vector<Workload>& workloads) const {
    std::string passes = lower_case(cell("passes", "fwd"));
    std::erase(passes, ' ');
    for (std::size_t at = 0; at <= passes.size() && workloads.size() <= kMaxWorkloads;) {
      const std::string pass = passes.substr(at, passes.find('+', at) - at);
      workloads.push_back({printable(cell("suite", "default")),
                           printable(cell("name", fmt::format("line{}", row_.line))), pass,
                           conv::validated(problem(pass))});
      at += pass.size() + 1;
    }
  }

 private:
  [[nodiscard]] std::string cell(std::string_view column, std::string_view fallback = {}) const {
    const auto found = columns_.find(column);
    const bool given = found != columns_.end() && found->second < row_.cells.size() &&
                       !row_.cells[found->second].empty();
    return given ? row_.cells[found->second] : std::string(fallback);
  }

  template <class Parse>
  std::invoke_result_t<Parse, std::string_view> read(const std::string& column,
                                                     std::string_view fallback, Parse parse) const {
    try {
      return parse(cell(column, fallback));
    } catch (const Error& error) {
      throw Error(error.code(), fmt::format("column '{}': {}", column, error.what()));
    }
  }

  static bool parse_flag(std::string_view text) {
    const std::string word = lower_case(text);
    if (word == "1" || word == "yes" || word == "true") return true;
    if (word == "0" || word == "no" || word == "false") return false;
    throw Error(ErrorCode::kBadFormat, fmt::format("expected 0 or 1, but got {}", quote(text)));
  }

  // The two leading sizes, then the column's, of which one may stand for all.
  [[nodiscard]] Dims shape(Dims leading, const std::string& column, std::string_view fallback,
                           std::size_t rank) const {
    return read(column, fallback, [&](std::string_view text) {
      const Dims sizes = parse_sizes(text);
      if (rank > 3 || (sizes.size() != 1 && sizes.size() != rank)) {
        throw Error(ErrorCode::kBadFormat,
                    fmt::format("{} has {} axes, but the row has {}, of at most 3", quote(text),
                                sizes.size(), rank));
      }
      for (std::size_t i = 0; i < rank; ++i) leading.push_back(sizes[sizes.size() == 1 ? 0 : i]);
      return leading;
    });
  }

  // The convolution of `x` whose columns end in `suffix`, with no epilogue yet.
  [[nodiscard]] conv::SecondConvolution layer(const conv::Tensor& x, conv::Layout layout,
                                              const std::string& suffix) const {
    conv::Window window{.stride = read("stride" + suffix, "1", parse_sizes),
                        .dilation = read("dilation" + suffix, "1", parse_sizes),
                        .groups = read("groups" + suffix, "1", parse_size),
                        .flip = read("flip" + suffix, "0", parse_flag)};
    read("pad" + suffix, "0", [&](std::string_view text) { parse_padding(text, window); });
    if (window.groups == 0 || x.shape[1] % window.groups != 0) {
      throw Error(ErrorCode::kBadFormat,
                  fmt::format("column 'groups{}': {} channels don't divide into {} groups", suffix,
                              x.shape[1], window.groups));
    }
    const Dims w = shape({read("k" + suffix, "", parse_size), x.shape[1] / window.groups},
                         "filter" + suffix, suffix.empty() ? "" : "1", x.shape.size() - 2);
    return {conv::Tensor::packed(x.type, w, layout),
            conv::Tensor::packed(x.type, conv::output_shape(x.shape, w, window), layout), window};
  }

  [[nodiscard]] conv::Epilogue epilogue(const std::string& column, std::string_view words,
                                        const conv::Tensor& output,
                                        const std::string& suffix) const {
    conv::Epilogue result =
        read(column, "", [&](std::string_view) { return parse_epilogue(words, output); });
    if (result.activation == conv::Activation::kExpression) {
      result.expression = cell("expression" + suffix);
    }
    return result;
  }

  [[nodiscard]] conv::Problem problem(std::string_view pass) const {
    const std::size_t split = std::min(pass.find('_'), pass.size());
    const std::optional<conv::Pass> kind = conv::parse_pass(pass.substr(0, split));
    if (!kind) {
      throw Error(ErrorCode::kBadFormat,
                  fmt::format("column 'passes': expected fwd, dgrad, wgrad or bgrad, but got {}",
                              quote(pass)));
    }
    const Precision precision = read("dtype", "f16", parse_precision);
    const conv::Layout layout = read("layout", "channels_last", parse_layout);
    const std::size_t rank =
        std::max(read("input", "", parse_sizes).size(), read("filter", "", parse_sizes).size());
    const conv::Tensor x = conv::Tensor::packed(
        precision.type,
        shape({read("n", "", parse_size), read("c", "", parse_size)}, "input", "", rank), layout);
    const conv::SecondConvolution first = layer(x, layout, "");
    conv::Problem result{*kind, x, first.w, first.y, first.window, {}, precision.math};
    result.epilogue = epilogue("passes", pass.substr(std::min(split + 1, pass.size())),
                               *kind == conv::Pass::kBackwardData ? x : first.y, "");
    if (*kind == conv::Pass::kBackwardFilter && result.epilogue.vector_type) {
      result.w.type = *std::exchange(result.epilogue.vector_type, std::nullopt);
    }
    if (!cell("k1").empty()) {
      result.second = layer(first.y, layout, "1");
      result.second->epilogue = epilogue("epilogue1", cell("epilogue1"), result.second->y, "1");
    }
    return result;
  }

  const Columns& columns_;
  const CsvRow& row_;
};

}  // namespace

std::vector<Workload> parse_table(std::string_view content, std::string_view name) {
  const std::string text = decode_text(std::string(content), name);
  const std::vector<CsvRow> rows = rows_from_header(text, name);
  if (rows.size() < 2) refuse(name, rows.empty() ? 1 : rows[0].line, "the table has no rows");
  const Columns columns = read_header(rows[0], name);
  // A row that was cut short mustn't pass for one with defaults.
  std::size_t least_cells = 0;
  for (const auto& [column, index] : columns) {
    if (std::ranges::count(std::span(kColumns).first(kUsual), column) != 0)
      least_cells = std::max(least_cells, index + 1);
  }
  std::vector<Workload> workloads;
  for (const CsvRow& row : std::span(rows).subspan(1)) {
    if (row.cells == rows[0].cells || (row.width() == 1 && row.cells[0].starts_with('#'))) {
      continue;
    }
    if (row.width() > rows[0].cells.size() || row.cells.size() < least_cells) {
      refuse(name, row.line,
             fmt::format("the row has {} cells, but the header has {}", row.cells.size(),
                         rows[0].cells.size()));
    }
    try {
      RowReader(columns, row).append_to(workloads);
    } catch (const Error& error) {
      refuse(name, row.line, error.what());
    }
    if (workloads.size() > kMaxWorkloads) {
      refuse(name, row.line, fmt::format("a table holds at most {} passes", kMaxWorkloads));
    }
  }
  return workloads;
}

std::vector<Workload> read_table(const std::filesystem::path& path) {
  return parse_table(read_file(path, kMaxBytes), path.string());
}

}  // namespace kiln::tools
