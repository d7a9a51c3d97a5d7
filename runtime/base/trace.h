#pragma once

#include <string_view>

namespace kiln {

// An NVTX range named "kiln ACTION SUBJECT", for the life of the object.
class TraceRange {
 public:
  TraceRange(bool enabled, std::string_view action, std::string_view subject) : enabled_(enabled) {
    if (enabled_) push(action, subject);
  }
  TraceRange(const TraceRange&) = delete;
  TraceRange& operator=(const TraceRange&) = delete;
  ~TraceRange() {
    if (enabled_) pop();
  }

  // False in a build that found no NVTX headers.
  static bool available();

 private:
  static void push(std::string_view action, std::string_view subject);
  static void pop();

  bool enabled_;
};

}  // namespace kiln
