#include <algorithm>

#include "emulator/decoder.h"
#include "emulator/mbarrier.h"

// Named barriers, the cluster's barrier, mbarriers and fences.
namespace kiln::emulator {
namespace {

// A warp counts as 32 threads, however many of them have exited.
void arrive_named(Warp& warp, int lane, u32 id, u32 threads, bool waits) {
  if (id >= warp.block->barriers.size() || threads % kLanes != 0) {
    warp.fail(lane, fmt::format("there is no barrier {} for {} threads", id, threads));
  }
  Gathering& barrier = warp.block->barriers[id];
  const auto counted = [&](u32 n) { return n != 0 ? n : warp.block->warps.size() * kLanes; };
  if (barrier.arrived != 0 && counted(barrier.expected) != counted(threads)) {
    warp.fail(lane, fmt::format("expects {} threads at barrier {}, where others expect {}",
                                counted(threads), id, counted(barrier.expected)));
  }
  barrier.expected = threads;
  barrier.arrived += kLanes;
  warp.release(barrier.clock);
  if (waits) barrier.waiting.push_back(&warp);
  warp.at_barrier = waits;
  warp.block->open_barriers();
}

void decode_named(Decoder& d) {
  const int mode = d.take_one({"arrive", "sync", "red"});
  const int reduction = d.take_one({"popc", "and", "or"});
  const bool votes = reduction >= 0;
  Decoder::require(mode >= 0 && (mode == 2) == votes);
  const std::size_t first = votes ? 1 : 0;
  const bool counted = d.operands() == (votes ? 4 : 2);
  d.converge();
  d.emit([=, id = d.source(first), threads = counted ? d.source(first + 1) : d.constant(0),
          vote = votes ? d.source(d.operands() - 1) : d.constant(0)](Warp& warp, Mask mask) {
    const int lane = first_lane(mask);
    Gathering& barrier = warp.block->barriers[warp[id][lane] % warp.block->barriers.size()];
    barrier.votes += std::popcount(warp.lanes_where(vote) & mask);
    barrier.voters += std::popcount(mask);
    arrive_named(warp, lane, warp[id][lane], warp[threads][lane], mode != 0);
  });
  if (mode == 0) return;
  d.emit([=, dest = votes ? d.dest(0) : Register()](Warp& warp, Mask mask) {
    const u32 ayes = warp.barrier_votes;
    for_lanes(votes && !warp.at_barrier ? mask : 0, [&](int lane) {
      warp[dest.slot][lane] =
          std::array<u32, 3>{ayes, ayes == warp.barrier_voters, ayes != 0}[reduction];
    });
    return !warp.at_barrier;
  });
}

// Even a relaxed arrival is taken to order memory.
void decode_cluster(Decoder& d) {
  d.ignore_hints();
  d.converge();
  if (d.take("arrive")) {
    d.emit([](Warp& warp, Mask mask) {
      if (warp.cluster_round) warp.fail(first_lane(mask), "arrives twice without a wait");
      Cluster& cluster = *warp.block->cluster;
      warp.cluster_round = cluster.rounds;
      warp.release(cluster.arrivals);
      warp.block->open_barriers();
    });
    return;
  }
  Decoder::require(d.take("wait"));
  d.emit([](Warp& warp, Mask mask) {
    if (!warp.cluster_round) warp.fail(first_lane(mask), "waits without having arrived");
    if (warp.cluster_round == warp.block->cluster->rounds) return false;
    warp.clock.join(warp.block->cluster->last_round);
    warp.cluster_round.reset();
    return true;
  });
}

// The state that an arrival returns is the number of its phase.
void decode_arrive(Decoder& d) {
  const bool expects = d.take("expect_tx");
  d.take("noComplete");
  d.emit([=, state = d.dest(0), address = d.address(1, Space::kShared),
          amount = d.operands() > 2 ? d.source(2) : d.constant(1)](Warp& warp, Mask mask) {
    for_lanes(mask, [&](int lane) {
      Mbarrier& barrier = find_mbarrier(warp, lane, address_of(warp, address, lane));
      const u32 count = warp[amount][lane];
      warp[state.slot][lane] = barrier.phase;
      warp.release(barrier.gathering);
      if (expects) barrier.bytes += count;
      arrive(barrier, expects ? 1 : count, warp, lane);
    });
  });
}

// try_wait never times out here, so that a wait which can't end shows as a deadlock.
void decode_wait(Decoder& d, bool blocks) {
  d.emit([blocks, by_parity = d.take("parity"), done = d.dest(0),
          address = d.address(1, Space::kShared), state = d.source(2)](Warp& warp, Mask mask) {
    Lanes passed{};
    for (Mask left = mask; left != 0; left &= left - 1) {
      const int lane = first_lane(left);
      const u32 place = address_of(warp, address, lane);
      const Mbarrier& barrier = find_mbarrier(warp, lane, place);
      passed[lane] = (barrier.phase ^ warp[state][lane]) & (by_parity ? 1 : ~0U) ? 1 : 0;
      if (passed[lane] == 0 && blocks) return false;
      const bool repeat = lane != first_lane(mask) && passed[first_lane(mask)] != 0 &&
                          place == static_cast<u32>(address_of(warp, address, first_lane(mask)));
      if (passed[lane] != 0 && !repeat) warp.clock.join(barrier.completed);
    }
    warp.write(done.slot, passed, mask);
    return true;
  });
}

void decode_mbarrier(Decoder& d) {
  d.take_space();
  d.ignore_hints();
  if (d.take("arrive")) return decode_arrive(d);
  if (d.take("try_wait")) return decode_wait(d, true);
  if (d.take("test_wait")) return decode_wait(d, false);
  enum Mode { kInit, kExpect, kComplete, kInvalidate };
  const int mode = d.take_one({"init", "expect_tx", "complete_tx", "inval"});
  Decoder::require(mode >= 0);
  d.emit([mode, address = d.address(0, Space::kShared),
          amount = mode == kInvalidate ? 0 : d.source(1)](Warp& warp, Mask mask) {
    for_lanes(mask, [&](int lane) {
      const u32 place = address_of(warp, address, lane);
      const i64 count = warp[amount][lane];
      if (mode == kInit) return init_mbarrier(warp, lane, place, count);
      Mbarrier& barrier = find_mbarrier(warp, lane, place);
      if (mode != kInvalidate) barrier.add_bytes(mode == kExpect ? count : -count);
    });
  });
}

void decode_fence(Decoder& d) {
  d.take_space();
  d.ignore_hints();
  d.ignore({"gl", "mbarrier_init"});
  if (!d.take("proxy")) {
    d.emit_nothing();
    return;
  }
  Decoder::require(d.take("async"));
  d.emit([](Warp& warp, Mask) {
    warp.clock.fence();
    warp.clock.see(warp.agent, warp.clock.seen(warp.agent) + 1);
  });
}

}  // namespace

bool decode_barrier(Decoder& d) {
  const std::string_view op = d.opcode();
  if (op == "mbarrier") {
    decode_mbarrier(d);
  } else if (op == "fence" || op == "membar") {
    decode_fence(d);
  } else if (op != "bar" && op != "barrier") {
    return false;
  } else if (d.take("warp") && d.take("sync")) {
    d.converge(d.source(0));
    d.emit_nothing();
  } else {
    d.ignore({"cta", "aligned"});
    d.take("cluster") ? decode_cluster(d) : decode_named(d);
  }
  return true;
}

int Block::live_warps() const {
  return static_cast<int>(std::ranges::count_if(warps, [](const Warp& w) { return w.live != 0; }));
}

void Block::open_barriers() {
  const u32 everyone = live_warps() * kLanes;
  for (Gathering& barrier : barriers) {
    const u32 expected = barrier.expected != 0 ? barrier.expected : everyone;
    if (barrier.arrived == 0 || barrier.arrived < expected) continue;
    for (Warp* warp : barrier.waiting) {
      warp->clock.join(barrier.clock);
      warp->at_barrier = false;
      warp->barrier_votes = barrier.votes;
      warp->barrier_voters = barrier.voters;
    }
    barrier = {};
  }
  for (const Block& block : cluster->blocks) {
    for (const Warp& warp : block.warps) {
      if (warp.live != 0 && warp.cluster_round != cluster->rounds) return;
    }
  }
  ++cluster->rounds;
  cluster->last_round = cluster->arrivals;
}

}  // namespace kiln::emulator
