#pragma once

#include "emulator/machine.h"

// Turns addresses into host pointers, and checks bounds, alignment and order on the way.
namespace kiln::emulator {

// A generic address has its space in the top byte, except that a global one is a host pointer.
inline constexpr int kSpaceShift = 56;
inline u64 window_of(Space space) {
  return space == Space::kGlobal ? 0 : static_cast<u64>(space) << kSpaceShift;
}

// A shared address has zero in its top byte for the block's own memory, or else a rank plus one.
inline constexpr int kRankShift = 24;
inline u32 in_block(u32 address, u32 rank) {
  return address % (1U << kRankShift) | (rank + 1) << kRankShift;
}

inline u64 address_of(const Warp& warp, const Address& address, int lane) {
  if (address.wide) return warp.wide(address.base, lane) + address.offset;
  return static_cast<u32>(warp[address.base][lane] + address.offset);
}

struct SharedPlace {
  Block* block = nullptr;
  u32 offset = 0;

  [[nodiscard]] u8* pointer() const { return &block->shared[offset]; }
};

// All three fail in the name of `lane`.
SharedPlace find_shared(const Warp& warp, int lane, u32 address, u32 size, u32 alignment);
u8* find_global(const Warp& warp, int lane, Use use, u64 address, u64 size, u32 alignment);
u8* find(Warp& warp, int lane, Use use, Space space, u64 address, u32 size, u32 alignment);

// Looks for a race. The bytes lie within one chunk, and `data` is what a write will leave there.
void record(const Warp& warp, int lane, SharedPlace place, u32 size, const Touch& touch,
            const void* data = nullptr);

// Up to 16 bytes for each lane.
using Payload = std::array<std::array<u32, 4>, kLanes>;

struct Access {
  Address address;
  u32 size = 0;
  bool matrix = false;  // of ldmatrix or stmatrix, whose rows go through the banks eight at a time
};

void load(Warp& warp, const Access& access, Mask mask, Payload& payload);
void store(Warp& warp, const Access& access, Mask mask, const Payload& payload);

}  // namespace kiln::emulator
