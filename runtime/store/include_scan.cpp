#include "store/include_scan.h"

#include <algorithm>

#include "base/text.h"

namespace kiln {
namespace {

// As much of C++'s lexer as it takes to tell directives from comments and strings.
class Scanner {
 public:
  explicit Scanner(std::string_view text) : text_(text) { skip_splices(); }

  IncludeScan scan() {
    bool line_start = true;
    for (skip_blanks(); at_ < text_.size(); skip_blanks()) {
      const char c = peek();
      if (c == '\n') end_macro();
      if (line_start && (accept("#") || accept("%:"))) {
        directive();
      } else if (is_identifier_char(c)) {
        word_in_code();
      } else if (c == '"' || c == '\'') {
        delimited(c);
      } else {
        advance();
      }
      line_start = c == '\n';
    }
    end_macro();
    return std::move(found_);
  }

 private:
  [[nodiscard]] char peek() const { return at_ < text_.size() ? text_[at_] : '\n'; }

  void skip_splices() {
    while (peek() == '\\' && text_.substr(at_ + 1).starts_with('\n')) at_ += 2;
  }

  void advance() {
    at_ = std::min(at_ + 1, text_.size());
    skip_splices();
  }

  bool accept(std::string_view expected) {
    const std::size_t start = at_;
    for (const char c : expected) {
      if (peek() != c) {
        at_ = start;
        return false;
      }
      advance();
    }
    return true;
  }

  // Spaces and comments, up to the end of the line.
  void skip_blanks() {
    for (;;) {
      const char c = peek();
      if (c == ' ' || c == '\t' || c == '\f' || c == '\v') {
        advance();
      } else if (c == '/' && accept("//")) {
        while (peek() != '\n') advance();
      } else if (c == '/' && accept("/*")) {
        while (at_ < text_.size() && !accept("*/")) advance();
      } else {
        return;
      }
    }
  }

  const std::string& word() {
    word_.clear();
    for (; is_identifier_char(peek()); advance()) word_ += peek();
    return word_;
  }

  // From an opening mark to `close` or the end of the line. Header names have no escapes.
  std::string delimited(char close, bool escapes = true) {
    std::string content;
    for (advance(); peek() != close && peek() != '\n'; advance()) {
      if (escapes && peek() == '\\') advance();
      content += peek();
    }
    if (peek() == close) advance();
    return content;
  }

  void raw_string() {
    const std::size_t open = std::min(text_.find('(', at_), text_.size());
    const std::string close = ")" + std::string(text_.substr(at_ + 1, open - at_ - 1)) + "\"";
    const std::size_t end = text_.find(close, open);
    at_ = end == std::string_view::npos ? text_.size() : end + close.size();
    skip_splices();
  }

  void word_in_code() {
    const std::size_t begin = at_;
    const std::string& name = word();
    if (name[0] >= '0' && name[0] <= '9') {
      while (accept("'")) word();  // 1'000 opens no character literal
    } else if (peek() == '"') {
      if (name == "R" || name == "LR" || name == "uR" || name == "UR" || name == "u8R") {
        raw_string();
      }
    } else if (name.starts_with("__has_include")) {
      const bool next = name.ends_with("_next");
      skip_blanks();
      if (accept("(")) header_name({.begin = begin, .next = next, .test = true});
    } else if (name.starts_with("__")) {
      found_.reads_clock |= name == "__DATE__" || name == "__TIME__" || name == "__TIMESTAMP__";
    }
  }

  void directive() {
    skip_blanks();
    const std::size_t begin = at_;
    const std::string& name = word();
    if (name == "define") {
      skip_blanks();
      word();  // which may be __has_include, for compilers that lack it
      macro_ = at_;
    } else if (name == "include" || name == "include_next") {
      header_name({.begin = begin, .next = name.ends_with("_next")});
    }
  }

  void header_name(IncludeUse use) {
    skip_blanks();
    use.quoted = peek() == '"';
    if (!use.quoted && peek() != '<') {
      found_.computed = true;
      macro_ = std::min(macro_, at_);
      return;
    }
    use.name = delimited(use.quoted ? '"' : '>', false);
    if (use.test) {
      skip_blanks();
      accept(")");
    }
    use.end = at_;
    found_.uses.push_back(std::move(use));
  }

  void end_macro() {
    if (macro_ == std::string_view::npos) return;
    const std::string_view body = text_.substr(macro_, at_ - macro_);
    if (body.find('/') != std::string_view::npos) found_.macros.emplace_back(body);
    macro_ = std::string_view::npos;
  }

  std::string_view text_;
  std::size_t at_ = 0;
  std::size_t macro_ = std::string_view::npos;  // where the body that is being read began
  std::string word_;
  IncludeScan found_;
};

}  // namespace

IncludeScan scan_includes(std::string_view text) { return Scanner(text).scan(); }

}  // namespace kiln
