#include <algorithm>
#include <cstring>

#include "emulator/machine.h"

namespace kiln::emulator {
namespace {

using Kind = Instruction::Kind;

void add_path(Warp& warp, Path path) {
  if (path.mask == 0) return;
  const auto same = std::ranges::find(warp.paths, path.pc, &Path::pc);
  if (same == warp.paths.end()) {
    warp.paths.push_back(path);
  } else {
    *same = {same->mask | path.mask, path.pc};
  }
}

bool has_converged(const Warp& warp, Slot members, Mask active, Mask here) {
  Mask wanted = 0;
  for (int lane = 0; lane < kLanes; ++lane) wanted |= warp[members][lane] & -(active >> lane & 1);
  if ((wanted & warp.live & ~here) != 0) return false;
  if (const Mask odd = (wanted & warp.live) ^ active; odd != 0) {
    warp.fail(first_lane(odd), fmt::format("lanes {:#x} must run this together, but {:#x} do",
                                           wanted & warp.live, active));
  }
  return true;
}

// wgmma is computed as it is issued, and its registers are then off limits until the wait. Moves
// pass the ban on, since the compiler copies accumulators around loops and ptxas undoes that.
void check_product_registers(Warp& warp, const Instruction& instruction, Mask mask) {
  if (instruction.kind == Kind::kProduct) return;
  u32 writing = 0;
  for (const Slot slot : instruction.reads) writing = std::max(writing, warp.product_writing[slot]);
  if (writing > warp.products.finished && instruction.kind != Kind::kMove) {
    warp.fail(first_lane(mask), "reads an accumulator before the wgmma.wait_group that covers it");
  }
  for (const Slot slot : instruction.writes) {
    warp.product_writing[slot] = writing;
    if (warp.product_reading[slot] <= warp.products.finished) continue;
    warp.fail(first_lane(mask), "overwrites the A operand of a wgmma that hasn't been waited for");
  }
}

void exit_lanes(Warp& warp, Mask mask) {
  for_lanes(mask, [&](int lane) {
    if (!warp.bulk_stores[lane].busy()) return;
    warp.fail(lane, "exits before cp.async.bulk.wait_group, while a store reads shared memory");
  });
  warp.live &= ~mask;
  for (Path& path : warp.paths) path.stalled = false;
  if (warp.live == 0) warp.block->open_barriers();
}

// Runs `path` until it waits, parts, exits, or comes to where other lanes may join it.
int run_path(Warp& warp, Path path, u32 rank_limit, int budget) {
  const Instruction* code = warp.grid->program.code.data();
  Counters* counters = warp.grid->counters.data();
  int done = 0;
  do {
    const Instruction& instruction = code[path.pc];
    warp.pc = path.pc;
    Mask mask = path.mask;
    if (instruction.guard) {
      mask &= warp.lanes_where(*instruction.guard) ^ (instruction.guard_inverted ? kAllLanes : 0);
    }
    if (mask != 0) {
      if (warp.products.busy()) check_product_registers(warp, instruction, mask);
      path.stalled =
          (instruction.members && !has_converged(warp, *instruction.members, mask, path.mask)) ||
          !instruction.action->run(warp, mask);
      if (path.stalled) break;
    }
    ++counters[path.pc++].runs;
    ++done;
    if (mask == 0 || instruction.kind < Kind::kBranch) continue;
    if (instruction.kind == Kind::kBranch && mask == path.mask) {
      path.pc = instruction.target;
      continue;
    }
    path.mask &= ~mask;
    if (instruction.kind == Kind::kBranch) {
      add_path(warp, {mask, instruction.target});
    } else {
      exit_lanes(warp, mask);
    }
    break;
  } while (done < budget && code[path.pc].rank < rank_limit);
  add_path(warp, path);
  return done;
}

}  // namespace

bool Warp::run(int budget) {
  constexpr u32 kLast = ~0U;
  const auto rank = [&](const Path& path) {
    return path.stalled ? kLast : grid->program.code[path.pc].rank;
  };
  for (Path& path : paths) path.stalled = false;
  int done = 0;
  while (done < budget && !paths.empty()) {
    const auto first = std::ranges::min_element(paths, {}, rank);
    const Path path = *first;
    if (path.stalled) break;
    paths.erase(first);
    const u32 limit = paths.empty() ? kLast : rank(std::ranges::min(paths, {}, rank));
    done += run_path(*this, path, limit, budget - done);
  }
  return done > 0;
}

Mask Warp::lanes_where(Slot predicate) const {
  const Lanes& values = registers[predicate];
  Mask mask = 0;
  for (u32 lane = 0; lane < kLanes; ++lane) mask |= (values[lane] & 1) << lane;
  return mask;
}

void Warp::write_some(Slot slot, const Lanes& values, Mask mask) const {
  Lanes merged = registers[slot];
  for (u32 lane = 0; lane < kLanes; ++lane) {
    merged[lane] ^= (merged[lane] ^ values[lane]) & -(mask >> lane & 1);
  }
  registers[slot] = merged;
}

void Warp::release(Clock& to) {
  to.join(clock);
  clock.see(agent, clock.seen(agent) + 1);
}

Touch Warp::touch(Use use) const {
  return {.use = use,
          .agent = agent,
          .time = clock.seen(agent),
          .pc = pc,
          .warp = static_cast<u16>(block->rank * block->warps.size() + index)};
}

Touch Warp::touch_async(Use use, Groups& groups, bool async_proxy) {
  if (!groups.agent) groups.agent = block->cluster->add_agent();
  Touch result = touch(use);
  result.async_proxy = async_proxy;
  result.agent = *groups.agent;
  result.time = ++groups.issued;
  return result;
}

std::string Warp::name(int lane) const {
  return fmt::format("block ({}, {}, {}) thread {} (warp {}, lane {})", block->index[0],
                     block->index[1], block->index[2], index * kLanes + lane, index, lane);
}

void Warp::fail(int lane, std::string_view what) const {
  throw Fault(fmt::format("{}\n  in {}\n  at {}\n  by {}", what, grid->program.symbol,
                          grid->program.describe(pc), name(lane)));
}

void Groups::wait(std::size_t pending, Clock& clock) {
  if (commits.size() <= pending) return;
  const auto end = commits.end() - static_cast<std::ptrdiff_t>(pending);
  finished = end[-1];
  commits.erase(commits.begin(), end);
  if (agent) clock.see(*agent, finished);
}

void Copies::deliver_through(u32 number) {
  auto next = deliveries.begin();
  for (; next != deliveries.end() && next->number <= number; ++next) {
    std::memcpy(next->to, next->data.data(), next->size);
  }
  deliveries.erase(deliveries.begin(), next);
}

}  // namespace kiln::emulator
