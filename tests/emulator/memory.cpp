#include "emulator/memory.h"

#include <cstring>

#include "emulator/profile.h"

namespace kiln::emulator {
namespace {

[[noreturn]] void fail_access(const Warp& warp, int lane, std::string_view space, u64 address,
                              u64 size, std::string_view why) {
  warp.fail(lane, fmt::format("the {} bytes at {} address {:#x} {}", size, space, address, why));
}

[[noreturn]] void fail_alignment(const Warp& warp, int lane, u64 address, u32 alignment) {
  warp.fail(lane,
            fmt::format("misaligned: address {:#x} must be a multiple of {}", address, alignment));
}

void check_alignment(const Warp& warp, int lane, u64 address, u32 alignment) {
  if ((address & (alignment - 1)) != 0) fail_alignment(warp, lane, address, alignment);
}

[[noreturn]] void fail_race(const Warp& warp, int lane, SharedPlace place, const Touch& touch,
                            const Race& race) {
  const Touch& old = race.earlier;
  const std::size_t warps = warp.block->warps.size();
  const Warp& other = warp.block->cluster->blocks[old.warp / warps].warps[old.warp % warps];
  const auto noun = [](const Touch& t) { return t.use == Use::kRead ? "read" : "write"; };
  const char* missing = race.lacks_only_fence      ? "no fence.proxy.async"
                        : old.agent == other.agent ? "no barrier"
                                                   : "no wait (or no barrier after the wait)";
  warp.fail(lane, fmt::format("race on shared address {:#x}: there is {} between this {} and the "
                              "{} by warp {} of block ({}, {}, {}) at {}",
                              place.offset, missing, noun(touch), noun(old), other.index,
                              other.block->index[0], other.block->index[1], other.block->index[2],
                              warp.grid->program.describe(old.pc)));
}

// Gives a generic address its space.
void resolve(Space& space, u64& address) {
  if (space != Space::kGeneric) return;
  const u64 top = address >> kSpaceShift;
  space =
      top > 0 && top < static_cast<u64>(Space::kGlobal) ? static_cast<Space>(top) : Space::kGlobal;
  address -= window_of(space);
}

template <u32 kSize, class Move>
void transfer(Warp& warp, const Access& access, Mask mask, Use use, const Payload& payload,
              Move move) {
  const Touch touch = warp.touch(use);
  Addresses addresses;
  Mask shared = 0;
  Mask global = 0;
  for_lanes(mask, [&](int lane) {
    Space space = access.address.space;
    u64 address = address_of(warp, access.address, lane);
    resolve(space, address);
    if (space == Space::kShared) {
      const SharedPlace place = find_shared(warp, lane, address, kSize, kSize);
      record(warp, lane, place, kSize, touch, payload[lane].data());
      move(place.pointer(), lane);
      shared |= 1U << lane;
    } else {
      move(find(warp, lane, use, space, address, kSize, kSize), lane);
      if (space == Space::kGlobal) global |= 1U << lane;
    }
    addresses[lane] = address;
  });
  if (!warp.grid->run.options.profile) return;
  count_wavefronts(warp, addresses, shared, kSize, use == Use::kRead && !access.matrix);
  count_sectors(warp, addresses, global, kSize);
}

// A size known at compile time turns each memcpy into one move.
template <class Body>
void with_size(u32 size, Body body) {
  switch (size) {
    case 1: return body(std::integral_constant<u32, 1>());
    case 2: return body(std::integral_constant<u32, 2>());
    case 4: return body(std::integral_constant<u32, 4>());
    case 8: return body(std::integral_constant<u32, 8>());
    default: return body(std::integral_constant<u32, 16>());
  }
}

}  // namespace

SharedPlace find_shared(const Warp& warp, int lane, u32 address, u32 size, u32 alignment) {
  SharedPlace place{warp.block, address % (1U << kRankShift)};
  const u32 rank = (address >> kRankShift) - 1;
  const bool own = address == place.offset;
  std::vector<Block>& blocks = warp.block->cluster->blocks;
  if (place.offset < kSharedStart || place.offset + size > warp.block->shared.size() ||
      (!own && rank >= blocks.size())) {
    fail_access(warp, lane, "shared", address, size,
                fmt::format("are out of bounds: the block has {:#x} to {:#x}", kSharedStart,
                            warp.block->shared.size()));
  }
  check_alignment(warp, lane, address, alignment);
  if (own) return place;
  place.block = &blocks[rank];
  if (place.block->live_warps() == 0) {
    fail_access(warp, lane, "shared", place.offset, size, "belong to a block that has exited");
  }
  return place;
}

u8* find_global(const Warp& warp, int lane, Use use, u64 address, u64 size, u32 alignment) {
  Grid& grid = *warp.grid;
  const Region unsettled = use == Use::kRead ? grid.run.unsettled : kEverywhere;
  if (warp.clock.seen(kPreviousGrid) == 0 && address + size > unsettled.address &&
      address < unsettled.address + unsettled.size) {
    warp.fail(lane, "a dependent launch uses global memory before griddepcontrol.wait");
  }
  check_alignment(warp, lane, address, alignment);
  if (use != Use::kRead) {
    grid.written_begin = std::min(grid.written_begin, address);
    grid.written_end = std::max(grid.written_end, address + size);
  }
  std::vector<Region>& memory = grid.memory;
  for (Region& region : memory) {
    if (size > region.size || address - region.address > region.size - size) continue;
    if (&region != memory.data()) std::swap(region, memory[0]);  // the likeliest next time
    return reinterpret_cast<u8*>(address);
  }
  fail_access(warp, lane, "global", address, size, "are out of bounds of every allocation");
}

u8* find(Warp& warp, int lane, Use use, Space space, u64 address, u32 size, u32 alignment) {
  resolve(space, address);
  if (space == Space::kGlobal) return find_global(warp, lane, use, address, size, alignment);
  if (space == Space::kShared) return find_shared(warp, lane, address, size, alignment).pointer();
  const bool local = space == Space::kLocal;
  if (!local && use != Use::kRead) warp.fail(lane, "writes to a parameter or a constant");
  const bool param = space == Space::kParam;
  std::string& bytes = param ? warp.grid->params : warp.grid->program.module->constants;
  const u64 end = local ? warp.grid->program.local_bytes : bytes.size();
  if (address > end || size > end - address) {
    fail_access(warp, lane,
                local   ? "local"
                : param ? "parameter"
                        : "constant",
                address, size, "are out of bounds");
  }
  check_alignment(warp, lane, address, alignment);
  return local ? &warp.local[lane * end + address] : reinterpret_cast<u8*>(&bytes[address]);
}

void record(const Warp& warp, int lane, SharedPlace place, u32 size, const Touch& touch,
            const void* data) {
  if (place.block->shadow == nullptr) return;
  if (const auto race = place.block->shadow->add(place.offset, size, touch, warp.clock, data)) {
    fail_race(warp, lane, place, touch, *race);
  }
}

void load(Warp& warp, const Access& access, Mask mask, Payload& payload) {
  with_size(access.size, [&](auto size) {
    transfer<size>(warp, access, mask, Use::kRead, payload,
                   [&](const u8* from, int lane) { std::memcpy(&payload[lane], from, size); });
  });
}

void store(Warp& warp, const Access& access, Mask mask, const Payload& payload) {
  with_size(access.size, [&](auto size) {
    transfer<size>(warp, access, mask, Use::kWrite, payload,
                   [&](u8* to, int lane) { std::memcpy(to, &payload[lane], size); });
  });
}

}  // namespace kiln::emulator
