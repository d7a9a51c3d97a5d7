#pragma once

#include <atomic>
#include <memory>
#include <mutex>

namespace kiln {

// State that is never destroyed, so that other globals and running threads may use it during exit.
template <class T>
T& immortal() {
  // Not a guarded static, whose guard a forked child could find taken.
  static constinit std::atomic<T*> instance{nullptr};
  T* known = instance.load(std::memory_order_acquire);
  if (known != nullptr) return *known;
  auto made = std::make_unique<T>();
  return instance.compare_exchange_strong(known, made.get()) ? *made.release() : *known;
}

// Guards the runtime's small tables. It is held across fork(), so a child never finds it taken.
// Hold it briefly: never around a driver call, a compile or a log message.
std::mutex& table_mutex();

}  // namespace kiln
