#include "kiln/memory.h"

#include "base/fail.h"
#include "driver/owned.h"
#include "kiln/log.h"

namespace kiln {
namespace {

using driver::api;
using driver::check;
using driver::ContextScope;

void refuse_capture(Stream stream, std::string_view action) {
  if (driver::captures(stream)) {
    fail(ErrorCode::kInvalidArgument, "can't {}: the stream is capturing", action);
  }
}

// Queues `work`, and waits for it.
template <class Work>
void run_and_wait(Stream stream, std::string_view action, Work work) {
  const ContextScope scope(stream, 0);
  refuse_capture(stream, action);
  const driver::RelaxedCapture relaxed;
  check(work(), action);
  check(api().stream_synchronize(stream), action);
}

}  // namespace

struct OwnedStream::State {
  explicit State(const driver::Context& context) : stream(context) {
    check(api().stream_create(stream.out(), CU_STREAM_NON_BLOCKING), "create a stream");
  }
  ~State() {
    if (!driver::is_alive(stream.context())) return;
    try {
      synchronize(stream.get());
    } catch (const Error& error) {
      log(LogLevel::kDebug, error.what());
    }
  }

  driver::Owned<CUstream, &driver::Api::stream_destroy> stream;
};

OwnedStream::OwnedStream(int device) : OwnedStream(beside(nullptr, device)) {}
OwnedStream::OwnedStream(std::unique_ptr<State> state) : state_(std::move(state)) {}
OwnedStream::OwnedStream(OwnedStream&&) noexcept = default;
OwnedStream& OwnedStream::operator=(OwnedStream&&) noexcept = default;
OwnedStream::~OwnedStream() = default;

OwnedStream OwnedStream::beside(Stream stream, int device) {
  const ContextScope scope(stream, device);
  return OwnedStream(std::make_unique<State>(scope.context()));
}

Stream OwnedStream::get() const { return state_ ? state_->stream.get() : nullptr; }

struct DeviceBuffer::State {
  State(const driver::Context& context, std::size_t bytes) : memory(context), size(bytes) {}

  driver::Owned<CUdeviceptr, &driver::Api::mem_free> memory;
  std::size_t size;
};

DeviceBuffer::DeviceBuffer() = default;
DeviceBuffer::DeviceBuffer(DeviceBuffer&&) noexcept = default;
DeviceBuffer& DeviceBuffer::operator=(DeviceBuffer&&) noexcept = default;
DeviceBuffer::~DeviceBuffer() = default;

DeviceBuffer::DeviceBuffer(std::size_t bytes, Stream stream) {
  if (bytes == 0) return;
  const std::string action = fmt::format("allocate {} bytes on the device", bytes);
  const ContextScope scope(stream, 0);
  refuse_capture(stream, action);
  const driver::RelaxedCapture relaxed;
  state_ = std::make_unique<State>(scope.context(), bytes);
  check(api().mem_alloc(state_->memory.out(), bytes), action);
}

DevicePtr DeviceBuffer::get() const { return state_ ? state_->memory.get() : 0; }
std::size_t DeviceBuffer::size() const { return state_ ? state_->size : 0; }

void copy_to_device(DevicePtr to, const void* from, std::size_t bytes, Stream stream) {
  if (bytes == 0) return;
  run_and_wait(stream, fmt::format("copy {} bytes to the device at {:#x}", bytes, to.address()),
               [&] { return api().copy_to_device(to.address(), from, bytes, stream); });
}

void copy_to_host(void* to, DevicePtr from, std::size_t bytes, Stream stream) {
  if (bytes == 0) return;
  run_and_wait(stream, fmt::format("copy {} bytes from the device at {:#x}", bytes, from.address()),
               [&] { return api().copy_to_host(to, from.address(), bytes, stream); });
}

void copy_on_device(DevicePtr to, DevicePtr from, std::size_t bytes, Stream stream) {
  if (bytes == 0) return;
  const ContextScope scope(stream, 0);
  check(api().copy_on_device(to.address(), from.address(), bytes, stream), "copy device memory");
}

void fill_bytes(DevicePtr to, std::uint8_t value, std::size_t bytes, Stream stream) {
  if (bytes == 0) return;
  const ContextScope scope(stream, 0);
  check(api().fill_bytes(to.address(), value, bytes, stream), "fill device memory");
}

void synchronize(Stream stream) {
  run_and_wait(stream, "wait for the stream", [] { return CUDA_SUCCESS; });
}

bool is_capturing(Stream stream) {
  if (driver::is_default(stream) && driver::current_context() == nullptr) return false;
  try {
    const ContextScope scope(stream, 0);
    return driver::captures(stream);
  } catch (const Error& error) {
    // Once a capture is ruined, the stream won't even tell its context.
    if (error.driver_result() == CUDA_ERROR_STREAM_CAPTURE_INVALIDATED) return true;
    throw;
  }
}

}  // namespace kiln
