#pragma once

#include <functional>
#include <string_view>

#include "kiln/export.h"

namespace kiln {

enum class LogLevel { kTrace, kDebug, kInfo, kWarn, kError, kCritical, kOff };

using LogCallback = std::function<void(LogLevel, std::string_view)>;

// Overrides KILN_LOG for the whole process.
KILN_API void set_log_level(LogLevel level);
// Messages go to `callback`, from any thread. An empty one restores standard error.
KILN_API void set_log_callback(LogCallback callback);

KILN_API bool log_enabled(LogLevel level);
KILN_API void log(LogLevel level, std::string_view message);

}  // namespace kiln
