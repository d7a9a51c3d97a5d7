#pragma once

#include "emulator/memory.h"

// mbarriers, and the copies that signal them. Addresses are shared-memory ones.
namespace kiln::emulator {

void init_mbarrier(Warp& warp, int lane, u32 address, u32 arrivals);
Mbarrier& find_mbarrier(const Warp& warp, int lane, u32 address);
void arrive(Mbarrier& barrier, u32 count, const Warp& warp, int lane);

// At most a chunk of shared memory, and what it is to hold.
struct Piece {
  u32 address = 0;
  u32 size = 0;
  std::array<u32, 4> data{};
};

// Starts a copy. Its pieces hold NaNs until, some time later, they land and count as that many
// bytes for the mbarrier.
void send(Warp& warp, int lane, u32 mbarrier, const std::vector<Piece>& pieces, bool async_proxy);

}  // namespace kiln::emulator
