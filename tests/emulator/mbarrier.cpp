#include "emulator/mbarrier.h"

#include <cstring>

namespace kiln::emulator {
namespace {

// What an mbarrier's eight bytes hold, so that any store over them shows.
struct Handle {
  static constexpr u32 kMark = 0xFFBA'FFAB;
  u32 mark = kMark;
  u32 index = 0;
};

}  // namespace

void Mbarrier::add_bytes(i64 count) {
  bytes += count;
  if (pending != 0 || bytes != 0) return;
  pending = expected;
  gathering.see(agent, ++phase);
  completed = gathering;
}

void init_mbarrier(Warp& warp, int lane, u32 address, u32 arrivals) {
  if (arrivals == 0 || arrivals >= 1U << 20) {
    warp.fail(lane, fmt::format("an mbarrier can't count {} arrivals", arrivals));
  }
  const SharedPlace place = find_shared(warp, lane, address, sizeof(Handle), sizeof(Handle));
  const Handle handle{.index = static_cast<u32>(place.block->mbarriers.size())};
  record(warp, lane, place, sizeof handle, warp.touch(Use::kWrite), &handle);
  std::memcpy(place.pointer(), &handle, sizeof handle);
  place.block->mbarriers.push_back({place.block->cluster->add_agent(), arrivals, arrivals});
}

Mbarrier& find_mbarrier(const Warp& warp, int lane, u32 address) {
  const SharedPlace place = find_shared(warp, lane, address, sizeof(Handle), sizeof(Handle));
  Handle handle;
  std::memcpy(&handle, place.pointer(), sizeof handle);
  if (handle.mark != Handle::kMark || handle.index >= place.block->mbarriers.size()) {
    warp.fail(lane, fmt::format("there is no mbarrier at shared address {:#x}: it hasn't been "
                                "initialised, or has been overwritten",
                                place.offset));
  }
  Mbarrier& barrier = place.block->mbarriers[handle.index];
  // Once for each warp is enough to show that the initialisation isn't ordered before its use.
  if (barrier.users.insert(warp.agent).second) {
    record(warp, lane, place, sizeof handle, warp.touch(Use::kRead));
  }
  return barrier;
}

void arrive(Mbarrier& barrier, u32 count, const Warp& warp, int lane) {
  if (count > barrier.pending) {
    warp.fail(lane, fmt::format("one arrival too many: the mbarrier's phase takes {}, and still "
                                "waits for {} bytes",
                                barrier.expected, barrier.bytes));
  }
  barrier.pending -= count;
  barrier.add_bytes(0);
}

void send(Warp& warp, int lane, u32 mbarrier, const std::vector<Piece>& pieces, bool async_proxy) {
  Mbarrier& barrier = find_mbarrier(warp, lane, mbarrier);
  Block* block = find_shared(warp, lane, mbarrier, 1, 1).block;
  Touch touch = warp.touch(Use::kWrite);
  touch.async_proxy = async_proxy;
  touch.agent = barrier.agent;
  touch.time = barrier.phase + 1;
  std::vector<Delivery> deliveries;
  deliveries.reserve(pieces.size());
  for (const Piece& piece : pieces) {
    const SharedPlace place = find_shared(warp, lane, piece.address, piece.size, piece.size);
    if (place.block != block) warp.fail(lane, "the data and the mbarrier are in different blocks");
    record(warp, lane, place, piece.size, touch, piece.data.data());
    std::memset(place.pointer(), kPoison, piece.size);
    deliveries.push_back({.to = place.pointer(), .size = piece.size, .data = piece.data});
  }
  block->cluster->in_flight.emplace_back(
      [&warp, &barrier, lane, block, touch, deliveries = std::move(deliveries)] {
        warp.pc = touch.pc;
        if (block->live_warps() == 0) warp.fail(lane, "the block exited before this copy landed");
        if (barrier.phase + 1 != touch.time) {
          warp.fail(lane,
                    "the mbarrier's phase ended before this copy landed: too few bytes were "
                    "expected");
        }
        i64 bytes = 0;
        for (const Delivery& delivery : deliveries) {
          std::memcpy(delivery.to, delivery.data.data(), delivery.size);
          bytes += delivery.size;
        }
        barrier.add_bytes(-bytes);
      });
}

}  // namespace kiln::emulator
