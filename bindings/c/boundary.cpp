#include "boundary.h"

#include <fmt/format.h>

#include "kiln/log.h"
#include "kiln/memory.h"

struct kiln_buffer {
  kiln::DeviceBuffer buffer;
};

namespace kiln::c {
namespace {

static_assert(static_cast<int>(ErrorCode::kInternal) == KILN_INTERNAL_ERROR);
static_assert(static_cast<int>(LogLevel::kOff) == KILN_LOG_OFF);
static_assert(static_cast<int>(DataType::kE5M2) + KILN_BOOL == KILN_E5M2);

// Far above any struct's size, and below most uninitialised ones.
constexpr std::size_t kLargestStruct = 4096;

// Trivially destructible, so that it still works in a thread's last destructors.
thread_local const char* last_message = "";
thread_local int last_driver_result = 0;

kiln_status keep(kiln_status status, const char* message, int driver_result = 0) noexcept {
  struct Holder {
    std::string text;
    ~Holder() {
      last_message = "";
      gone() = true;
    }
    static bool& gone() {
      thread_local bool flag = false;
      return flag;
    }
  };
  last_driver_result = driver_result;
  last_message = kiln_status_name(status);
  if (Holder::gone()) return status;
  try {
    thread_local Holder holder;
    last_message = holder.text.assign(message).c_str();
    return status;
  } catch (const std::bad_alloc&) {
    return status;
  }
}

Value to_value(const kiln_value& value) {
  switch (in_range(value.kind, KILN_VALUE_POINTER, KILN_VALUE_BYTES, "a value's kind")) {
    case KILN_VALUE_POINTER: return DevicePtr(value.as.u);
    case KILN_VALUE_INT: return value.as.i;
    case KILN_VALUE_UINT: return value.as.u;
    case KILN_VALUE_FLOAT: return value.as.f;
    default:
      return Value::bytes(bytes_at(value.as.data, value.bytes, "a value's data").data(),
                          value.bytes);
  }
}

}  // namespace

kiln_status report_failure() noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return keep(static_cast<kiln_status>(error.code()), error.what(),
                error.driver_result().value_or(0));
  } catch (const std::bad_alloc&) {
    return keep(KILN_OUT_OF_MEMORY, "the host is out of memory");
  } catch (const std::exception& error) {
    return keep(KILN_INTERNAL_ERROR, error.what());
  } catch (...) {
    return keep(KILN_INTERNAL_ERROR, "an exception of unknown type");
  }
}

void refuse(std::string_view what, std::string_view why) {
  throw Error(ErrorCode::kInvalidArgument, fmt::format("{} {}", what, why));
}

std::int64_t in_range(std::int64_t value, std::int64_t least, std::int64_t most,
                      std::string_view what) {
  if (value >= least && value <= most) return value;
  refuse(what, fmt::format("is {}, but must be from {} to {}", value, least, most));
}

std::size_t known_bytes(const void* given, std::size_t known, std::size_t oldest,
                        std::string_view what) {
  const std::size_t size = *static_cast<const std::size_t*>(given);
  if (size < oldest || size > kLargestStruct) {
    refuse(what, fmt::format("has a size field of {}: set it to the struct's sizeof", size));
  }
  if (size <= known) return size;
  const std::string_view rest(static_cast<const char*>(given) + known, size - known);
  if (rest.find_first_not_of('\0') == std::string_view::npos) return known;
  throw Error(ErrorCode::kUnsupported,
              fmt::format("{} sets a field that Kiln {} doesn't have", what, version()));
}

DataType to_type(kiln_type type, std::string_view what) {
  return static_cast<DataType>(in_range(type, KILN_BOOL, KILN_E5M2, what) - KILN_BOOL);
}

std::optional<bool> to_switch(kiln_switch value, std::string_view what) {
  if (in_range(value, KILN_DEFAULT, KILN_ON, what) == KILN_DEFAULT) return std::nullopt;
  return value == KILN_ON;
}

ValueList::ValueList(const kiln_value* values, std::size_t count)
    : more_(count > first_.size() ? count : 0),
      view_(more_.empty() ? first_.data() : more_.data(), count) {
  std::ranges::transform(items(values, count, "the list of values"), view_.begin(), to_value);
}

}  // namespace kiln::c

namespace c = kiln::c;

// Both of these are views of literals, so they end in a null.
const char* kiln_version() { return kiln::version().data(); }  // NOLINT(bugprone-*-data-usage)

const char* kiln_status_name(kiln_status status) {
  if (status == KILN_OK) return "ok";
  return to_string(static_cast<kiln::ErrorCode>(status)).data();  // NOLINT(bugprone-*-data-usage)
}

const char* kiln_last_error() { return c::last_message; }
int32_t kiln_last_driver_result() { return c::last_driver_result; }

kiln_status kiln_set_log_level(kiln_log_level level) {
  return c::guarded([&] {
    c::in_range(level, KILN_LOG_TRACE, KILN_LOG_OFF, "level");
    kiln::set_log_level(static_cast<kiln::LogLevel>(level));
  });
}

kiln_status kiln_set_log_callback(kiln_log_callback callback, void* user) {
  const auto forward = [=](kiln::LogLevel level, std::string_view message) {
    callback(static_cast<kiln_log_level>(level), std::string(message).c_str(), user);
  };
  return c::guarded(
      [&] { kiln::set_log_callback(callback != nullptr ? forward : kiln::LogCallback()); });
}

int32_t kiln_device_count() { return kiln::device_count(); }

kiln_status kiln_synchronize(kiln_stream stream) {
  return c::guarded([&] { kiln::synchronize(stream); });
}

kiln_status kiln_buffer_create(size_t bytes, kiln_stream stream, kiln_buffer** buffer) {
  return c::create(buffer, [&] { return kiln::DeviceBuffer(bytes, stream); });
}

void kiln_buffer_destroy(kiln_buffer* buffer) { delete buffer; }

kiln_address kiln_buffer_address(const kiln_buffer* buffer) {
  return buffer != nullptr ? buffer->buffer.get().address() : 0;
}

kiln_status kiln_copy_to_device(kiln_address to, const void* from, size_t bytes,
                                kiln_stream stream) {
  return c::guarded(
      [&] { kiln::copy_to_device(to, c::bytes_at(from, bytes, "from").data(), bytes, stream); });
}

kiln_status kiln_copy_to_host(void* to, kiln_address from, size_t bytes, kiln_stream stream) {
  return c::guarded([&] {
    c::bytes_at(to, bytes, "to");
    kiln::copy_to_host(to, from, bytes, stream);
  });
}
