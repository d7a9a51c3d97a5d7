#pragma once

#include <algorithm>
#include <cstring>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "kiln.h"
#include "kiln/error.h"
#include "kiln/manager.h"

struct kiln_pack {
  kiln::KernelPack pack;
  std::vector<std::string> names = pack.names();
};

struct kiln_manager {
  kiln::KernelManager manager;
};

struct kiln_kernel {
  std::shared_ptr<kiln::Kernel> kernel;
  std::string tunables{}, description{};  // from kiln_choose
};

// What every function of the C interface needs to check its arguments and to report a failure.
namespace kiln::c {

// Keeps the exception in flight as this thread's last error.
kiln_status report_failure() noexcept;

template <class Work>
kiln_status guarded(const Work& work) noexcept {
  try {
    work();
    return KILN_OK;
  } catch (...) {
    return report_failure();
  }
}

[[noreturn]] void refuse(std::string_view what, std::string_view why);
// Returns `value` if it is between `least` and `most`.
std::int64_t in_range(std::int64_t value, std::int64_t least, std::int64_t most,
                      std::string_view what);

template <class T>
T& required(T* pointer, std::string_view what) {
  if (pointer == nullptr) refuse(what, "is null");
  return *pointer;
}

inline std::string_view text(const char* pointer, std::string_view what) {
  return &required(pointer, what);
}

template <class T>
std::span<T> items(T* first, std::size_t count, std::string_view what) {
  return {count == 0 ? first : &required(first, what), count};
}

inline std::span<const char> bytes_at(const void* data, std::size_t count, std::string_view what) {
  return items(static_cast<const char*>(data), count, what);
}

auto& manager_of(auto* handle) { return required(handle, "manager").manager; }
inline const KernelPack& pack_of(const kiln_pack* handle) { return required(handle, "pack").pack; }
inline Kernel& kernel_of(const kiln_kernel* handle) { return *required(handle, "kernel").kernel; }

// Sets `*handle` to a new one that holds what `make` returns.
template <class Handle, class Make>
kiln_status create(Handle** handle, const Make& make) {
  return guarded([&] {
    required(handle, "the pointer for the result") = nullptr;
    *handle = new Handle{make()};
  });
}

// How many bytes of a caller's struct this library knows. A caller built with a newer header may
// have more, if it left them zero. A struct that grows must give its first size as `oldest`.
std::size_t known_bytes(const void* given, std::size_t known, std::size_t oldest,
                        std::string_view what);

// A copy of a struct that starts with its size. Null gives the defaults.
template <class T>
T read(const T* given, std::string_view what, std::size_t oldest = sizeof(T)) {
  T copy{};
  if (given != nullptr) std::memcpy(&copy, given, known_bytes(given, sizeof(T), oldest, what));
  return copy;
}

// Fills in as much of such a struct as the caller has.
template <class T>
void write(T* given, T value, std::string_view what, std::size_t oldest = sizeof(T)) {
  value.size = required(given, what).size;
  std::memcpy(given, &value, std::min(sizeof(T), known_bytes(given, value.size, oldest, what)));
}

inline StaticValues to_static_values(const char* values) {
  return values != nullptr ? parse_static_values(values) : StaticValues();
}
DataType to_type(kiln_type type, std::string_view what);
std::optional<bool> to_switch(kiln_switch value, std::string_view what);

// A launch's arguments. Up to 32 need no allocation.
class ValueList {
 public:
  ValueList(const kiln_value* values, std::size_t count);
  ValueList(const ValueList&) = delete;
  ValueList& operator=(const ValueList&) = delete;

  operator Values() const { return view_; }

 private:
  std::array<Value, 32> first_;
  std::vector<Value> more_;
  std::span<Value> view_;
};

}  // namespace kiln::c
