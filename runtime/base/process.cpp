#include "base/process.h"

#include <pthread.h>

namespace kiln {

std::mutex& table_mutex() {
  static constinit std::mutex mutex;
  // Unlike the guard of a static variable, call_once recovers in a child forked halfway through.
  static constinit std::once_flag once;
  std::call_once(once, [] {
    const auto unlock = [] { mutex.unlock(); };
    pthread_atfork([] { mutex.lock(); }, unlock, unlock);
  });
  return mutex;
}

}  // namespace kiln
