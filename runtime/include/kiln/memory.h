#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>

#include "kiln/types.h"

// Streams, memory and timing for tuners, tools and tests. A framework brings its own.
namespace kiln {

// A non-blocking stream, which waits for its work when destroyed.
class KILN_API OwnedStream {
 public:
  // In the current context, or else in the primary context of `device`.
  explicit OwnedStream(int device = 0);
  // In the context that a launch on `stream` would use.
  static OwnedStream beside(Stream stream, int device = 0);
  OwnedStream(OwnedStream&&) noexcept;
  OwnedStream& operator=(OwnedStream&&) noexcept;
  ~OwnedStream();

  [[nodiscard]] Stream get() const;
  operator Stream() const { return get(); }

 private:
  struct State;
  explicit OwnedStream(std::unique_ptr<State> state);
  std::unique_ptr<State> state_;
};

// One allocation, in the context of `stream`.
class KILN_API DeviceBuffer {
 public:
  DeviceBuffer();
  explicit DeviceBuffer(std::size_t bytes, Stream stream = nullptr);
  DeviceBuffer(DeviceBuffer&&) noexcept;
  DeviceBuffer& operator=(DeviceBuffer&&) noexcept;
  ~DeviceBuffer();

  [[nodiscard]] DevicePtr get() const;
  [[nodiscard]] std::size_t size() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// These two are ordered on `stream`, and return when the copy is done.
KILN_API void copy_to_device(DevicePtr to, const void* from, std::size_t bytes, Stream stream);
KILN_API void copy_to_host(void* to, DevicePtr from, std::size_t bytes, Stream stream);
// These two are only queued.
KILN_API void copy_on_device(DevicePtr to, DevicePtr from, std::size_t bytes, Stream stream);
KILN_API void fill_bytes(DevicePtr to, std::uint8_t value, std::size_t bytes, Stream stream);

KILN_API void synchronize(Stream stream);
KILN_API bool is_capturing(Stream stream);

struct TimingOptions {
  int warmups = 2;     // replays that are thrown away
  int runs = 7;        // replays whose median is taken
  int min_calls = 12;  // the list of calls is repeated max(1, min_calls / its length) times
};

// Median device microseconds for each call. The calls run once, are captured into one graph, and
// the graph is replayed between events. Give each its own buffers, or the cache is what is timed.
// `stream` can't be the default stream.
KILN_API double time_calls(Stream stream, std::span<const std::function<void(Stream)>> calls,
                           const TimingOptions& options = {});

}  // namespace kiln
