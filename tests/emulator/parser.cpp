#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cctype>
#include <charconv>
#include <utility>

#include "emulator/emulator.h"
#include "emulator/syntax.h"

namespace kiln::emulator {
namespace {

bool is_digit(char c) { return c >= '0' && c <= '9'; }

class Tokens {
 public:
  explicit Tokens(std::string_view text) : rest_(text) { next(); }

  // Empty at the end.
  [[nodiscard]] std::string_view peek() const { return token_; }
  [[nodiscard]] int line() const { return line_; }

  std::string_view next() {
    skip_blanks();
    const std::size_t size = token_size();
    const std::string_view taken = std::exchange(token_, rest_.substr(0, size));
    rest_.remove_prefix(token_.size());
    return taken;
  }
  bool take(std::string_view token) {
    if (token_.empty()) fail("more");
    return token_ == token && !next().empty();
  }
  void expect(std::string_view token) {
    if (!take(token)) fail(token);
  }
  [[noreturn]] void fail(std::string_view wanted) const {
    throw Fault(fmt::format("PTX line {}: expected {}, but found '{}'", line_, wanted, token_));
  }

 private:
  void skip_blanks() {
    while (!rest_.empty()) {
      std::size_t size = 1;
      if (rest_.starts_with("//")) {
        size = std::min(rest_.find('\n'), rest_.size());
      } else if (rest_.starts_with("/*")) {
        size = std::min(rest_.find("*/"), rest_.size() - 2) + 2;
      } else if (std::isspace(rest_[0]) == 0 && rest_[0] != '\0') {
        return;
      }
      line_ += static_cast<int>(std::ranges::count(rest_.substr(0, size), '\n'));
      rest_.remove_prefix(size);
    }
  }

  // An opcode keeps its modifiers, while directives part at each dot.
  [[nodiscard]] std::size_t token_size() const {
    if (rest_.starts_with('"')) return std::max<std::size_t>(rest_.find('"', 1) + 1, 1);
    std::size_t size = 0;
    for (; size < rest_.size(); ++size) {
      const char c = rest_[size];
      if (c == '.' && size > 0 && rest_[0] == '.') break;
      if (rest_.substr(size).starts_with("::")) {
        ++size;
      } else if (std::isalnum(c) == 0 && c != '_' && c != '.' && c != '$' && c != '%') {
        break;
      }
    }
    return std::max<std::size_t>(size, 1);
  }

  std::string_view rest_;
  std::string_view token_;
  int line_ = 1;
};

class Parser {
 public:
  explicit Parser(Syntax& syntax) : syntax_(syntax), tokens_(syntax.text) {}

  void read_module() {
    while (!tokens_.peek().empty()) {
      if (tokens_.take(".entry")) {
        read_entry(syntax_.entries.emplace_back());
      } else if (tokens_.take(".file")) {
        const auto number = static_cast<int>(read_integer());
        const std::string_view name = tokens_.next();
        syntax_.files[number] = name.substr(1, name.size() - 2);
      } else if (tokens_.take(".func") || tokens_.take(".section")) {
        skip_definition();
      } else if (space_named(tokens_.peek()) != Space::kGeneric) {
        syntax_.variables.push_back(read_variable());
      } else {
        tokens_.next();
      }
    }
  }

 private:
  static Space space_named(std::string_view word) {
    constexpr std::array kNames = {".shared", ".local", ".param", ".const", ".global"};
    const auto* found = std::ranges::find(kNames, word);
    return found == kNames.end() ? Space::kGeneric : static_cast<Space>(found - kNames.begin() + 1);
  }

  // Zero unless `word` is a type such as .u16 or .f16x2.
  static int bits_of(std::string_view word) {
    if (word == ".pred") return 1;
    int bits = 0;
    std::from_chars(std::ranges::find_if(word, is_digit), word.end(), bits);
    return word.ends_with("x2") ? 2 * bits : bits;
  }

  void skip_definition() {
    while (!tokens_.take("{")) {
      if (tokens_.next() == ";") return;
    }
    for (int depth = 1; depth > 0;) {
      if (tokens_.take("{")) {
        ++depth;
      } else if (tokens_.next() == "}") {
        --depth;
      }
    }
  }

  Term read_number() {
    const bool negative = tokens_.take("-");
    std::string_view word = tokens_.peek();
    if (!is_digit(word[0])) tokens_.fail("a number");
    tokens_.next();
    Term term;
    if (word.find('.') != std::string_view::npos) {
      const double real = std::stod(std::string(word));
      return {.kind = Term::Kind::kReal, .value = std::bit_cast<u64>(negative ? -real : real)};
    }
    const bool prefixed = word.size() > 2 && word[0] == '0' && !is_digit(word[1]);
    const int base = !prefixed ? 10 : std::tolower(word[1]) == 'b' ? 2 : 16;
    if (prefixed) word.remove_prefix(2);
    std::from_chars(word.begin(), word.end(), term.value, base);
    if (negative) term.value = -term.value;
    return term;
  }
  u64 read_integer() { return read_number().value; }

  Term read_items(Term::Kind kind, std::string_view end) {
    Term term{.kind = kind};
    while (!tokens_.take(end)) {
      term.items.push_back(read_term());
      tokens_.take(",");
    }
    return term;
  }

  Term read_term() {
    if (tokens_.take("{")) return read_items(Term::Kind::kList, "}");
    if (tokens_.take("(")) return read_items(Term::Kind::kList, ")");
    if (tokens_.take("[")) return read_items(Term::Kind::kAddress, "]");
    const bool number = tokens_.peek() == "-" || is_digit(tokens_.peek()[0]);
    Term term = number ? read_number() : Term{.kind = Term::Kind::kName, .name = tokens_.next()};
    while (tokens_.take("+") || tokens_.peek() == "-") term.value += read_integer();
    if (!tokens_.take("|")) return term;
    return {.kind = Term::Kind::kList, .items = {term, read_term()}};
  }

  Variable read_variable() {
    Variable variable{.space = space_named(tokens_.next())};
    u64 count = 1;
    bool pointer = false;  // whose alignment is that of its target
    while (tokens_.peek().starts_with('.')) {
      const std::string_view word = tokens_.next();
      pointer |= word == ".ptr";
      if (word == ".align") {
        const u64 alignment = read_integer();
        if (!pointer) variable.alignment = alignment;
      } else if (word.starts_with(".v")) {
        count = bits_of(word);
      } else if (bits_of(word) != 0) {
        variable.size = bits_of(word) / 8;
      }
    }
    const u64 element = variable.size;
    variable.alignment = std::max(variable.alignment, element * count);
    variable.name = tokens_.next();
    while (tokens_.take("[")) {
      count *= tokens_.peek() == "]" ? 0 : read_integer();
      tokens_.expect("]");
    }
    variable.size *= count;
    if (tokens_.take("=")) {
      const Term given = read_term();
      for (const Term& item : given.kind == Term::Kind::kList ? given.items : std::vector{given}) {
        variable.initial.append(reinterpret_cast<const char*>(&item.value), element);
      }
    }
    return variable;
  }

  void read_registers(Scope& scope) {
    int bits = 0;
    while (tokens_.peek().starts_with('.')) bits = bits_of(tokens_.next());
    do {
      scope.registers[tokens_.next()] = bits;
      if (tokens_.take("<")) {
        read_integer();
        tokens_.expect(">");
      }
    } while (tokens_.take(","));
  }

  // .loc FILE LINE COLUMN [, function_name LABEL, inlined_at FILE LINE COLUMN]
  void read_origin() {
    using Place = std::array<u64, 3>;
    const Place place{read_integer(), read_integer(), read_integer()};
    Origin origin{static_cast<int>(place[0]), static_cast<int>(place[1])};
    if (tokens_.take(",")) {
      while (!tokens_.take("inlined_at")) tokens_.next();
      const auto caller = origin_at_.find({read_integer(), read_integer(), read_integer()});
      if (caller != origin_at_.end()) origin.caller = caller->second;
    }
    origin_at_[place] = static_cast<int>(syntax_.origins.size());
    syntax_.origins.push_back(origin);
  }

  void read_statement(Entry& entry, int scope) {
    Statement statement{.line = tokens_.line(),
                        .scope = scope,
                        .origin = static_cast<int>(syntax_.origins.size()) - 1};
    const auto* begin = tokens_.peek().begin();
    if (tokens_.take("@")) {
      statement.guard_inverted = tokens_.take("!");
      statement.guard = tokens_.next();
    }
    statement.opcode = tokens_.next();
    if (tokens_.take(":")) {
      entry.scopes[scope].labels[statement.opcode] = entry.statements.size();
      return;
    }
    while (tokens_.peek() != ";") {
      statement.operands.push_back(read_term());
      tokens_.take(",");
    }
    statement.text = {begin, tokens_.next().begin()};
    entry.statements.push_back(std::move(statement));
  }

  void read_scope(Entry& entry, int parent) {
    const auto scope = static_cast<int>(entry.scopes.size());
    entry.scopes.push_back({parent});
    while (!tokens_.take("}")) {
      if (tokens_.take(";")) continue;
      if (tokens_.take("{")) {
        read_scope(entry, scope);
      } else if (tokens_.take(".reg")) {
        read_registers(entry.scopes[scope]);
      } else if (tokens_.take(".loc")) {
        read_origin();
      } else if (tokens_.take(".pragma")) {
        tokens_.next();
      } else if (space_named(tokens_.peek()) != Space::kGeneric) {
        entry.variables.push_back(read_variable());
      } else {
        read_statement(entry, scope);
      }
    }
  }

  void read_entry(Entry& entry) {
    entry.name = tokens_.next();
    if (tokens_.take("(")) {
      for (; !tokens_.take(")"); tokens_.take(",")) entry.params.push_back(read_variable());
    }
    while (!tokens_.take("{")) {
      std::vector<u64>& values = entry.directives[tokens_.next()];
      for (; !tokens_.peek().empty() && is_digit(tokens_.peek()[0]); tokens_.take(",")) {
        values.push_back(read_integer());
      }
    }
    read_scope(entry, -1);
  }

  Syntax& syntax_;
  Tokens tokens_;
  std::map<std::array<u64, 3>, int> origin_at_;
};

}  // namespace

Syntax::Syntax(std::string_view ptx) : text(ptx) { Parser(*this).read_module(); }

std::string Syntax::describe(const Statement& statement) const {
  constexpr std::size_t kLongest = 72;
  constexpr int kFrames = 4;
  std::string shown;
  for (const char c : statement.text.substr(0, kLongest)) {
    const bool blank = std::isspace(c) != 0;
    if (!blank || !shown.ends_with(' ')) shown += blank ? ' ' : c;
  }
  std::string trail;
  for (int at = statement.origin, frames = 0; at >= 0 && frames < kFrames; ++frames) {
    const Origin& origin = origins[at];
    const std::string_view path = files.contains(origin.file) ? files.at(origin.file) : "?";
    trail += fmt::format("{}{}:{}", trail.empty() ? " (" : " < ", path.substr(path.rfind('/') + 1),
                         origin.line);
    at = origin.caller;
  }
  return fmt::format("line {} `{}{}`{}{}", statement.line, shown,
                     statement.text.size() > kLongest ? "..." : "", trail,
                     trail.empty() ? "" : ")");
}

}  // namespace kiln::emulator
