#pragma once

#include "driver/context.h"
#include "kiln/error.h"
#include "kiln/log.h"

namespace kiln::driver {

// Owns one handle of a context. `kDestroy` is the member of Api that frees it.
template <class Handle, auto kDestroy>
class Owned {
 public:
  explicit Owned(const Context& context) : context_(context) {}
  Owned(const Owned&) = delete;
  Owned& operator=(const Owned&) = delete;
  ~Owned() {
    // A reset has freed it already, and its value may be another object's by now.
    if (handle_ == Handle{} || !is_alive(context_)) return;
    try {
      const ContextScope scope(context_);
      const RelaxedCapture relaxed;
      check((api().*kDestroy)(handle_), "free a handle");
    } catch (const Error& error) {
      log(LogLevel::kDebug, error.what());
    }
  }

  [[nodiscard]] Handle get() const { return handle_; }
  [[nodiscard]] const Context& context() const { return context_; }
  // For the call that makes the handle.
  Handle* out() { return &handle_; }

 private:
  Context context_;
  Handle handle_{};
};

using OwnedEvent = Owned<CUevent, &Api::event_destroy>;
using OwnedGraph = Owned<CUgraph, &Api::graph_destroy>;
using OwnedGraphExec = Owned<CUgraphExec, &Api::graph_exec_destroy>;

}  // namespace kiln::driver
