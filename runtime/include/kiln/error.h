#pragma once

#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

#include "kiln/export.h"

namespace kiln {

enum class ErrorCode {
  kInvalidArgument = 1,
  kNotFound,
  kUnsupported,
  kNoDriver,
  kNoCompiler,
  kCompile,
  kDriver,
  kOutOfMemory,
  kIo,
  kBadFormat,      // a file is damaged, or isn't what it should be
  kKernelFailed,   // the debug launcher: this launch failed
  kAlreadyBroken,  // the debug launcher: earlier work had failed
  kInternal,
};

KILN_API std::string_view to_string(ErrorCode code);

// The only exception that Kiln throws, std::bad_alloc aside.
class KILN_API Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message, std::optional<int> driver_result = {})
      : std::runtime_error(message), code_(code), driver_result_(driver_result) {}

  [[nodiscard]] ErrorCode code() const { return code_; }
  // The CUresult, where the driver was the one to refuse.
  [[nodiscard]] std::optional<int> driver_result() const { return driver_result_; }

 private:
  ErrorCode code_;
  std::optional<int> driver_result_;
};

}  // namespace kiln
