#include "kiln/error.h"

namespace kiln {

std::string_view to_string(ErrorCode code) {
  switch (code) {
    case ErrorCode::kInvalidArgument: return "invalid argument";
    case ErrorCode::kNotFound: return "not found";
    case ErrorCode::kUnsupported: return "unsupported";
    case ErrorCode::kNoDriver: return "no driver";
    case ErrorCode::kNoCompiler: return "no compiler";
    case ErrorCode::kCompile: return "compile error";
    case ErrorCode::kDriver: return "driver error";
    case ErrorCode::kOutOfMemory: return "out of memory";
    case ErrorCode::kIo: return "input or output error";
    case ErrorCode::kBadFormat: return "bad format";
    case ErrorCode::kKernelFailed: return "kernel failed";
    case ErrorCode::kAlreadyBroken: return "already broken";
    case ErrorCode::kInternal: return "internal error";
  }
  return "unknown error";
}

}  // namespace kiln
