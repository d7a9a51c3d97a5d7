#pragma once

#include <fmt/format.h>
#include <unistd.h>

#include <string_view>

namespace kiln::cli {

// A counter that rewrites one line of standard error, if that is a terminal, and then erases it.
class Progress {
 public:
  explicit Progress(std::string_view activity) : activity_(activity) {}
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() {
    if (visible_) std::fputs("\r\033[K", stderr);
  }

  void operator()(std::size_t done, std::size_t total) const {
    if (visible_) fmt::print(stderr, "\r{}: {} of {}\033[K", activity_, done, total);
  }

 private:
  std::string_view activity_;
  bool visible_ = isatty(STDERR_FILENO) != 0;
};

}  // namespace kiln::cli
