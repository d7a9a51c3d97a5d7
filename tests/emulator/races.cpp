#include "emulator/races.h"

#include <algorithm>
#include <cstring>

namespace kiln::emulator {

void Clock::see(Agent agent, u32 time) {
  const std::size_t i = 2 * agent;
  if (times_.size() <= i) times_.resize(i + 2);
  times_[i] = std::max(times_[i], time);
}

void Clock::join(const Clock& other) {
  if (times_.size() < other.times_.size()) times_.resize(other.times_.size());
  std::ranges::transform(other.times_, times_, times_.begin(),
                         [](u32 a, u32 b) { return std::max(a, b); });
}

void Clock::fence() {
  for (std::size_t i = 0; i < times_.size(); i += 2) times_[i + 1] = times_[i];
}

void Shadow::reset(std::size_t bytes) {
  chunks_.resize((bytes + kChunkBytes - 1) / kChunkBytes);
  for (Chunk& chunk : chunks_) chunk.touches.clear();
}

std::optional<Race> Shadow::add(u32 address, u32 size, Touch touch, const Clock& clock,
                                const void* data) {
  Chunk& chunk = chunks_[address / kChunkBytes];
  u8* latest = &chunk.latest[address % kChunkBytes];
  touch.bytes = ((1U << size) - 1) << address % kChunkBytes;
  const auto repeats = [&](const Touch& old) {
    if (old.use != Use::kWrite || touch.use != Use::kWrite) return false;
    for (u32 i = 0; i < size; ++i) {
      const bool shared = (old.bytes >> (address % kChunkBytes + i) & 1) != 0;
      if (shared && latest[i] != static_cast<const u8*>(data)[i]) return false;
    }
    return true;
  };

  bool merged = false;
  for (std::size_t i = 0; i < chunk.touches.size();) {
    Touch& old = chunk.touches[i];
    const bool alike = old.use == touch.use && old.agent == touch.agent;
    if (alike && old.time == touch.time && old.pc == touch.pc) {
      old.bytes |= touch.bytes;
      merged = true;
    } else if ((old.bytes & touch.bytes) != 0) {
      const bool seen = clock.seen(old.agent) >= old.time;
      const bool commute = old.use == touch.use && touch.use != Use::kWrite;
      if (!seen && !commute && !repeats(old)) return Race{old};
      if (touch.async_proxy && touch.use == Use::kRead && old.use != Use::kRead &&
          !old.async_proxy && clock.fenced(old.agent) < old.time) {
        return Race{old, true};
      }
      // Whatever would race with the old access now races with the new one.
      if (touch.use == Use::kWrite ? seen : commute && (seen || alike)) old.bytes &= ~touch.bytes;
    }
    if (old.bytes != 0) {
      ++i;
    } else {
      old = chunk.touches.back();
      chunk.touches.pop_back();
    }
  }
  if (!merged) chunk.touches.push_back(touch);
  if (touch.use == Use::kWrite) std::memcpy(latest, data, size);
  return std::nullopt;
}

}  // namespace kiln::emulator
