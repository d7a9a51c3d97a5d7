#pragma once

#include <fmt/core.h>

#include <bit>
#include <deque>
#include <functional>
#include <set>

#include "emulator/emulator.h"
#include "emulator/program.h"
#include "emulator/races.h"

// The state of a launch. Clusters run one after another, and the warps of a cluster take turns.
namespace kiln::emulator {

struct Block;
struct Cluster;

inline int first_lane(Mask mask) { return std::countr_zero(mask); }

template <class Visit>
void for_lanes(Mask mask, Visit visit) {
  for (; mask != 0; mask &= mask - 1) visit(first_lane(mask));
}

// Memory that holds nothing yet: a NaN in every floating-point type.
inline constexpr u8 kPoison = 0xFF;

// What one instruction has cost, summed over the grid.
struct Counters {
  u64 runs = 0;
  u64 wavefronts = 0;
  u64 ideal_wavefronts = 0;
  u64 sectors = 0;
  u64 global_bytes = 0;
  u64 bulk_bytes = 0;
};

struct Grid {
  const Program& program;
  const Run& run;
  std::vector<Region> memory;
  std::string params;
  std::vector<Counters> counters;
  u64 written_begin = ~u64{0};
  u64 written_end = 0;
  bool released_early = false;  // the next grid, before the previous one had finished
};

struct Address {
  Space space = Space::kGeneric;
  Slot base = 0;
  bool wide = true;
  u64 offset = 0;
};

// Asynchronous operations that are committed in groups and finish in order. They count from 1.
struct Groups {
  // Finishes all but the latest `pending` groups, and shows `clock` that they are done.
  void wait(std::size_t pending, Clock& clock);
  void commit() { commits.push_back(issued); }
  [[nodiscard]] bool busy() const { return finished < issued; }

  std::optional<Agent> agent;
  u32 issued = 0;
  u32 finished = 0;
  std::vector<u32> commits;
};

// Bytes that arrive when an asynchronous copy finishes.
struct Delivery {
  void* to = nullptr;
  u32 size = 0;
  u32 number = 0;  // within its Groups
  std::array<u32, 4> data{};
};

struct Copies : Groups {
  void deliver_through(u32 number);

  std::vector<Delivery> deliveries;
};

// Lanes of a warp that are at the same instruction.
struct Path {
  Mask mask = 0;
  u32 pc = 0;
  bool stalled = false;
};

struct Warp {
  // Runs about `budget` instructions. False if every lane is waiting or has exited.
  bool run(int budget);

  [[nodiscard]] Lanes& operator[](Slot slot) const { return registers[slot]; }
  [[nodiscard]] u64 wide(Slot slot, int lane) const {
    return registers[slot][lane] | u64{registers[slot + 1][lane]} << 32;
  }
  // The lanes whose predicate is true.
  [[nodiscard]] Mask lanes_where(Slot predicate) const;
  void write(Slot slot, const Lanes& values, Mask mask) const {
    if (mask != kAllLanes) return write_some(slot, values, mask);
    registers[slot] = values;
  }
  void write_some(Slot slot, const Lanes& values, Mask mask) const;

  // Lets whoever later joins `to` see all that this warp has done and seen.
  void release(Clock& to);
  [[nodiscard]] Touch touch(Use use) const;
  // Issues one more operation of `groups`.
  Touch touch_async(Use use, Groups& groups, bool async_proxy);

  [[nodiscard]] std::string name(int lane) const;
  [[noreturn]] void fail(int lane, std::string_view what) const;

  Grid* grid = nullptr;
  Block* block = nullptr;
  int index = 0;
  Lanes* registers = nullptr;
  std::vector<u8> local;
  Mask live = 0;
  std::vector<Path> paths;
  u32 pc = 0;  // of the instruction that is running

  Agent agent = 0;
  Clock clock;
  bool at_barrier = false;
  u32 barrier_votes = 0;  // what the barrier's last round came to
  u32 barrier_voters = 0;
  std::optional<u32> cluster_round;  // that it has arrived in, and not yet waited for
  int register_limit = 0;

  std::array<Copies, kLanes> copies;
  std::array<Copies, kLanes> bulk_stores;
  Groups products;
  bool products_fenced = false;
  // By slot, the last wgmma that writes it and the last that reads it as its A operand.
  std::vector<u32> product_writing;
  std::vector<u32> product_reading;
};

// Threads gathering at a named barrier.
struct Gathering {
  u32 arrived = 0;
  u32 expected = 0;  // zero for every thread that hasn't exited
  u32 votes = 0;
  u32 voters = 0;
  Clock clock;
  std::vector<Warp*> waiting;
};

struct Mbarrier {
  // Completes the phase if nothing is then due.
  void add_bytes(i64 count);

  Agent agent = 0;
  u32 expected = 0;
  u32 pending = 0;
  i64 bytes = 0;
  u32 phase = 0;  // how many are complete
  Clock gathering;
  Clock completed;
  std::set<Agent> users;
};

struct Block {
  [[nodiscard]] int live_warps() const;
  // Opens the barriers that no longer wait for anyone.
  void open_barriers();

  Cluster* cluster = nullptr;
  std::array<u32, 3> index{};
  u32 rank = 0;
  std::vector<u8> shared;
  Shadow* shadow = nullptr;  // null if races aren't checked
  std::vector<Warp> warps;
  std::array<Gathering, 16> barriers;
  std::deque<Mbarrier> mbarriers;
  int spare_registers = 0;  // that setmaxnreg has given up, for each lane
};

// Its time is 1 once griddepcontrol.wait has returned.
inline constexpr Agent kPreviousGrid = 0;

struct Cluster {
  Agent add_agent() { return ++agents; }

  std::vector<Block> blocks;
  Agent agents = kPreviousGrid;
  u32 rounds = 0;  // of its barrier
  Clock arrivals;
  Clock last_round;
  // Copies that will signal an mbarrier. They finish in any order, and late.
  std::vector<std::function<void()>> in_flight;
};

}  // namespace kiln::emulator
