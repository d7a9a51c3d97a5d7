#pragma once

#include <mutex>

namespace kiln {

// State that is never destroyed, so that other globals and running threads may use it during exit.
template <class T>
T& immortal() {
  static T* const instance = new T();
  return *instance;
}

// Guards the runtime's small tables. It is held across fork(), so a child never finds it taken.
// Hold it briefly: never around a driver call, a compile or a log message.
std::mutex& table_mutex();

}  // namespace kiln
