#include "kiln/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <memory>
#include <utility>

#include "base/process.h"
#include "base/settings.h"

namespace kiln {
namespace {

constexpr std::array<std::pair<std::string_view, LogLevel>, 9> kLevelNames = {{
    {"trace", LogLevel::kTrace},
    {"debug", LogLevel::kDebug},
    {"info", LogLevel::kInfo},
    {"warn", LogLevel::kWarn},
    {"warning", LogLevel::kWarn},
    {"err", LogLevel::kError},
    {"error", LogLevel::kError},
    {"critical", LogLevel::kCritical},
    {"off", LogLevel::kOff},
}};

constexpr int kUnread = -1;
constinit std::atomic<int> threshold{kUnread};

using SharedCallback = std::shared_ptr<const LogCallback>;

// A logger for each message leaves no lock for a forked child to inherit and no global to destroy,
// and stays out of the registry, which belongs to the host program.
void write_to_stderr(LogLevel level, std::string_view message) {
  spdlog::logger logger("kiln", std::make_shared<spdlog::sinks::stderr_sink_st>());
  logger.set_level(spdlog::level::trace);
  logger.set_pattern("[%n %l] %v", spdlog::pattern_time_type::utc);
  logger.log(static_cast<spdlog::level::level_enum>(level), "{}", message);
}

void emit(LogLevel level, std::string_view message) {
  SharedCallback callback;
  {
    const std::lock_guard lock(table_mutex());
    callback = immortal<SharedCallback>();
  }
  try {
    if (callback) {
      (*callback)(level, message);
      return;
    }
  } catch (const std::exception&) {
    // Destructors log too, so a callback's failure must stop here.
    write_to_stderr(LogLevel::kError, "the log callback threw an exception on this message:");
  }
  write_to_stderr(level, message);
}

int read_threshold() {
  const auto text = environment("KILN_LOG");
  const std::string word = lower_case(text.value_or("warn"));
  const auto* found = std::ranges::find(kLevelNames, word, [](auto& entry) { return entry.first; });
  const bool known = found != kLevelNames.end();
  int unread = kUnread;
  const auto level = static_cast<int>(known ? found->second : LogLevel::kWarn);
  if (threshold.compare_exchange_strong(unread, level) && !known) {
    emit(LogLevel::kWarn,
         fmt::format("KILN_LOG is '{}', but should be trace, debug, info, warn, error, critical or "
                     "off; using warn",
                     text.value_or("")));
  }
  return threshold;
}

}  // namespace

void set_log_level(LogLevel level) { threshold = static_cast<int>(level); }

void set_log_callback(LogCallback callback) {
  SharedCallback next;
  if (callback) next = std::make_shared<const LogCallback>(std::move(callback));
  const std::lock_guard lock(table_mutex());
  immortal<SharedCallback>().swap(next);
}

bool log_enabled(LogLevel level) {
  const int known = threshold.load(std::memory_order_relaxed);
  return level != LogLevel::kOff &&
         static_cast<int>(level) >= (known == kUnread ? read_threshold() : known);
}

void log(LogLevel level, std::string_view message) {
  if (log_enabled(level)) emit(level, message);
}

}  // namespace kiln
