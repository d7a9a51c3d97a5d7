#pragma once

#include <array>
#include <optional>
#include <vector>

#include "emulator/syntax.h"

// Finds races in shared memory with vector clocks, so that a race shows in every order of warps.
//
// An agent is whatever does things in sequence: a warp, one thread's asynchronous copies, one
// warp's wgmmas, or the copies that signal one mbarrier. An access is stamped with its agent's time
// when it is issued, and a warp has seen it once barriers and waits have brought it that time.
namespace kiln::emulator {

using Agent = u16;

class Clock {
 public:
  [[nodiscard]] u32 seen(Agent agent) const { return at(2 * agent); }
  // What has been seen on the far side of a fence.proxy.async.
  [[nodiscard]] u32 fenced(Agent agent) const { return at(2 * agent + 1); }

  void see(Agent agent, u32 time);
  void join(const Clock& other);
  void fence();

 private:
  [[nodiscard]] u32 at(std::size_t i) const { return i < times_.size() ? times_[i] : 0; }

  std::vector<u32> times_;
};

enum class Use : u8 { kRead, kWrite, kAtomic };

struct Touch {
  Use use = Use::kRead;
  bool async_proxy = false;  // of TMA and wgmma
  Agent agent = 0;
  u32 time = 0;
  u32 pc = 0;
  u16 warp = 0;   // within the cluster
  u16 bytes = 0;  // a bit for each of a chunk's
};

struct Race {
  Touch earlier;
  bool lacks_only_fence = false;
};

inline constexpr u32 kChunkBytes = 16;

// The accesses to one block's shared memory that a later one could still race with.
class Shadow {
 public:
  void reset(std::size_t bytes);
  // The range lies within a chunk. Writes of the same `data` don't race with each other.
  std::optional<Race> add(u32 address, u32 size, Touch touch, const Clock& clock, const void* data);

 private:
  struct Chunk {
    std::vector<Touch> touches;
    std::array<u8, kChunkBytes> latest{};  // whether or not it has landed
  };

  std::vector<Chunk> chunks_;
};

}  // namespace kiln::emulator
