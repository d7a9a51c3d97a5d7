#pragma once

#include "driver/context.h"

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
    // Nothing here may throw, and the handle is freed even if the steps before it fail.
    const bool pushed = api().ctx_push(context_.handle) == CUDA_SUCCESS;
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    const bool relaxed = api().exchange_capture_mode(&mode) == CUDA_SUCCESS;
    (api().*kDestroy)(handle_);
    if (relaxed) api().exchange_capture_mode(&mode);
    CUcontext popped = nullptr;
    if (pushed) api().ctx_pop(&popped);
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
