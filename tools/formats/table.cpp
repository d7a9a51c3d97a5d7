#include "formats/table.h"

#include <fmt/format.h>

#include <algorithm>
#include <span>
#include <utility>

#include "base/fail.h"
#include "base/file.h"
#include "base/text.h"
#include "formats/notation.h"
#include "formats/table_header.h"
#include "kiln/log.h"

namespace kiln::tools {
namespace {

constexpr std::uint64_t kMaxBytes = 16 * kMiB;
constexpr std::size_t kMaxWorkloads = 100'000;

// Reads one row. Its errors name the column, and leave the file and line to the caller.
class RowReader {
 public:
  RowReader(const TableCells& table, const CsvRow& row) : table_(table), row_(row) {}

  [[nodiscard]] bool is_8_bit() const try {
    return size_of(precision().type) == 1;
  } catch (const Error&) {
    return false;  // append_to() reports it
  }

  void append_to(std::vector<Workload>& workloads) const {
    const std::ptrdiff_t first = std::ssize(workloads);
    std::string passes = lower_case(cell("passes", "fwd"));
    std::erase(passes, ' ');
    for (std::size_t at = 0; at <= passes.size() && workloads.size() <= kMaxWorkloads;) {
      const std::string pass = passes.substr(at, passes.find('+', at) - at);
      workloads.push_back({printable(cell("suite", "default")),
                           printable(cell("name", fmt::format("line{}", row_.line))), pass,
                           conv::validated(problem(pass))});
      at += pass.size() + 1;
    }
    check_nothing_is_ignored({workloads.begin() + first, workloads.end()});
  }

 private:
  [[nodiscard]] std::string cell(std::string_view column, std::string_view fallback = {}) const {
    const auto found = table_.columns.find(column);
    const bool given = found != table_.columns.end() && found->second < row_.cells.size() &&
                       !row_.cells[found->second].empty();
    return given ? row_.cells[found->second] : std::string(fallback);
  }

  [[nodiscard]] Precision precision() const { return read("dtype", "f16", parse_precision); }

  [[nodiscard]] DataType output_type() const {
    if (!is_8_bit()) return precision().type;
    if (cell("output_dtype").empty())
      fail(ErrorCode::kBadFormat, "a row of {} needs an output_dtype", cell("dtype"));
    return read("output_dtype", "", parse_output_type);
  }

  void check_nothing_is_ignored(std::span<const Workload> passes) const {
    const auto require = [&](bool applies, std::string_view column, std::string_view why) {
      if (applies || cell(column).empty()) return;
      fail(ErrorCode::kBadFormat, "column '{}': {} has no effect, since {}", column,
           quote(cell(column)), why);
    };
    const auto& second = passes[0].problem.second;
    for (const auto& [column, index] : table_.columns) {
      require(second || !column.ends_with('1'), column, "the row has no k1");
    }
    require(second && !second->epilogue.expression.empty(), "expression1",
            "epilogue1 lacks the word 'expression'");
    const auto uses = [](const Workload& pass) {
      return !pass.problem.epilogue.expression.empty();
    };
    require(std::ranges::any_of(passes, uses), "expression",
            "no pass has that word, as fwd_expression does");
    const conv::Problem& first = passes[0].problem;
    require(first.prologue && !first.prologue->expression.empty(), "prologue_expression",
            "prologue lacks the word 'expression'");
    require(first.statistics || first.derivative, "norm_groups",
            "the row has no statistics or derivative");
    require(is_8_bit(), "quantization", "dtype has more than 8 bits");
    require(is_8_bit() || lower_case(cell("output_dtype")) == lower_case(cell("dtype", "f16")),
            "output_dtype", "dtype has more than 8 bits");
  }

  // A comma may part the axes, as on the command line, but spreadsheets also put one in numbers.
  // Returns `text` with no such comma, or throws where it could be either.
  [[nodiscard]] std::string_view without_number_comma(std::string_view text, bool padding) const {
    const std::size_t comma = text.find(',');
    if (comma == std::string_view::npos ||
        text.find_first_not_of("0123456789,") != std::string_view::npos)
      return text;
    const std::string_view whole = text.substr(0, comma);
    const std::string_view rest = text.substr(comma + 1);
    if (rest.substr(0, rest.find(',')).size() == 3) {
      fail(ErrorCode::kBadFormat,
           "{} could be one size or several; write it with no comma, as in 44100 or 224x224",
           quote(text));
    }
    if (rest != "0" && rest != "00") return text;
    // Only a padding can be zero, and a spreadsheet that writes 3,0 does so for c too.
    if (!padding || rest == "00" || whole == "0" || cell("c").ends_with(",0")) return whole;
    if (table_.delimiter == ',') return text;
    fail(ErrorCode::kBadFormat, "{0} could be one size or two; write {1} or {1}x0", quote(text),
         whole);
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

  [[nodiscard]] Dims sizes(const std::string& column, std::string_view fallback) const {
    return read(column, fallback, [&](std::string_view text) {
      return parse_sizes(without_number_comma(text, false));
    });
  }

  static bool parse_flag(std::string_view text) {
    const std::string word = lower_case(text);
    if (word == "1" || word == "1.0" || word == "yes" || word == "true") return true;
    if (word == "0" || word == "0.0" || word == "no" || word == "false") return false;
    throw Error(ErrorCode::kBadFormat, fmt::format("expected 0 or 1, but got {}", quote(text)));
  }

  // The two leading sizes, then the column's, of which one may stand for all.
  [[nodiscard]] Dims shape(Dims leading, const std::string& column, std::string_view fallback,
                           std::size_t rank) const {
    const Dims given = sizes(column, fallback);
    if (rank > 3 || (given.size() != 1 && given.size() != rank)) {
      fail(ErrorCode::kBadFormat, "column '{}': {} has {} axes, but the row has {}, of at most 3",
           column, quote(cell(column)), given.size(), rank);
    }
    for (std::size_t i = 0; i < rank; ++i) leading.push_back(given[given.size() == 1 ? 0 : i]);
    return leading;
  }

  // The convolution of `x` whose columns end in `suffix`, with no epilogue yet.
  [[nodiscard]] conv::SecondConvolution layer(const conv::Tensor& x, const Types& types,
                                              conv::Layout layout,
                                              const std::string& suffix) const {
    conv::Window window{.stride = sizes("stride" + suffix, "1"),
                        .dilation = sizes("dilation" + suffix, "1"),
                        .groups = read("groups" + suffix, "1", parse_size),
                        .flip = read("flip" + suffix, "0", parse_flag),
                        .padding = read("padding_mode" + suffix, "zeros", parse_padding_mode),
                        .upsample = sizes("upsample" + suffix, "1")};
    read("pad" + suffix, "0",
         [&](std::string_view text) { parse_padding(without_number_comma(text, true), window); });
    if (window.groups == 0 || x.shape[1] % window.groups != 0) {
      throw Error(ErrorCode::kBadFormat,
                  fmt::format("column 'groups{}': {} channels don't divide into {} groups", suffix,
                              x.shape[1], window.groups));
    }
    const Dims w = shape({read("k" + suffix, "", parse_size), x.shape[1] / window.groups},
                         "filter" + suffix, suffix.empty() ? "" : "1", x.shape.size() - 2);
    return {conv::Tensor::packed(types.w, w, layout),
            conv::Tensor::packed(types.y, conv::output_shape(x.shape, w, window), layout), window};
  }

  [[nodiscard]] conv::Epilogue epilogue(const std::string& column, std::string_view words,
                                        conv::Pass pass, const conv::Tensor& output,
                                        const std::string& suffix) const {
    conv::Epilogue result =
        read(column, "", [&](std::string_view) { return parse_epilogue(words, output); });
    const bool sums_only = pass == conv::Pass::kBackwardFilter || pass == conv::Pass::kBackwardBias;
    if (sums_only && !result.propagate_nan) {
      fail(ErrorCode::kBadFormat, "column '{}': dropnan has no effect on {}", column,
           to_string(pass));
    }
    if (!sums_only && !result.bias && !result.scale &&
        result.vector_type.value_or(output.type) != output.type) {
      fail(ErrorCode::kBadFormat, "column '{}': f32 has no effect without bias or scale", column);
    }
    if (result.activation == conv::Activation::kExpression) {
      result.expression = cell("expression" + suffix);
    }
    return result;
  }

  void add_fusions(conv::Problem& problem) const {
    if (!cell("prologue").empty()) {
      problem.prologue = read("prologue", "", parse_prologue);
      if (problem.prologue->activation == conv::Activation::kExpression) {
        problem.prologue->expression = cell("prologue_expression");
      }
    }
    if (!cell("channel_norm").empty()) {
      problem.channel_norm = read("channel_norm", "", parse_channel_norm);
    }
    if (!cell("statistics").empty()) {
      problem.statistics = read("statistics", "", parse_statistics);
      problem.statistics->norm_groups = read("norm_groups", "0", parse_size);
    }
    if (!cell("derivative").empty()) {
      problem.derivative = read("derivative", "", parse_derivative);
      problem.derivative->norm_groups = read("norm_groups", "0", parse_size);
    }
    if (!cell("norm_backward").empty())
      problem.norm_backward = read("norm_backward", "", parse_norm_backward);
    if (is_8_bit()) problem.quantization = read("quantization", "", parse_quantization);
  }

  [[nodiscard]] conv::Problem problem(std::string_view pass) const {
    const std::size_t split = std::min(pass.find('_'), pass.size());
    const std::optional<conv::Pass> kind = conv::parse_pass(pass.substr(0, split));
    if (!kind) {
      throw Error(ErrorCode::kBadFormat,
                  fmt::format("column 'passes': expected fwd, dgrad, wgrad or bgrad, but got {}",
                              quote(pass)));
    }
    const Types types = types_of(*kind, precision().type, output_type());
    const conv::Layout layout = read("layout", "channels_last", parse_layout);
    const std::size_t rank = std::max(sizes("input", "").size(), sizes("filter", "").size());
    const conv::Tensor x = conv::Tensor::packed(
        types.x, shape({read("n", "", parse_size), read("c", "", parse_size)}, "input", "", rank),
        layout);
    const conv::SecondConvolution first = layer(x, types, layout, "");
    conv::Problem result{*kind, x, first.w, first.y, first.window, {}, precision().math};
    result.epilogue = epilogue("passes", pass.substr(std::min(split + 1, pass.size())), *kind,
                               *kind == conv::Pass::kBackwardData ? x : first.y, "");
    if (*kind == conv::Pass::kBackwardFilter && result.epilogue.vector_type) {
      result.w.type = *std::exchange(result.epilogue.vector_type, std::nullopt);
    }
    if (!cell("k1").empty()) {
      result.second = layer(first.y, types, layout, "1");
      result.second->epilogue =
          epilogue("epilogue1", cell("epilogue1"), *kind, result.second->y, "1");
    }
    add_fusions(result);
    return result;
  }

  const TableCells& table_;
  const CsvRow& row_;
};

// In a table with no 8-bit row, columns of these names are the user's own.
void drop_unused_8_bit_columns(TableCells& table, std::string_view name) {
  const auto is_8_bit = [&](const CsvRow& row) { return RowReader(table, row).is_8_bit(); };
  if (std::ranges::any_of(table.rows, is_8_bit)) return;
  for (const std::string column : {"output_dtype", "quantization"}) {
    if (table.columns.erase(column) == 0) continue;
    log(LogLevel::kWarn,
        fmt::format("{}: ignoring column '{}', since no row has an 8-bit dtype", name, column));
  }
}

}  // namespace

std::vector<Workload> parse_table(std::string_view content, std::string_view name) {
  TableCells table = split_table(decode_text(std::string(content), name), name);
  drop_unused_8_bit_columns(table, name);
  std::vector<Workload> workloads;
  for (const CsvRow& row : table.rows) {
    try {
      RowReader(table, row).append_to(workloads);
    } catch (const Error& error) {
      refuse_line(name, row.line, error.what());
    }
    if (workloads.size() > kMaxWorkloads) {
      refuse_line(name, row.line, fmt::format("a table holds at most {} passes", kMaxWorkloads));
    }
  }
  return workloads;
}

std::vector<Workload> read_table(const std::filesystem::path& path) {
  return parse_table(read_file(path, kMaxBytes), path.string());
}

}  // namespace kiln::tools
