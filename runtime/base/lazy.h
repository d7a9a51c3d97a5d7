#pragma once

#include <atomic>
#include <memory>

namespace kiln {

// A value made at its first use. It takes no lock, so a fork can't strand one: threads that race
// each make the value, and one wins. If `make` throws, the next use tries again.
template <class T>
class Lazy {
 public:
  Lazy() = default;
  Lazy(const Lazy&) = delete;
  Lazy& operator=(const Lazy&) = delete;
  ~Lazy() { delete value_.load(); }

  template <class Make>
  const T& get(Make make) const {
    const T* value = value_.load(std::memory_order_acquire);
    if (value != nullptr) return *value;
    auto made = std::make_unique<const T>(make());
    return value_.compare_exchange_strong(value, made.get()) ? *made.release() : *value;
  }

 private:
  mutable std::atomic<const T*> value_ = nullptr;
};

}  // namespace kiln
