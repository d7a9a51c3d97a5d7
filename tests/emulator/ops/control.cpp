#include <algorithm>

#include "emulator/decoder.h"

// Branches, and what the lanes of one warp do together.
namespace kiln::emulator {
namespace {

void write_all(Warp& warp, Slot slot, u32 value, Mask mask) {
  for_lanes(mask, [&](int lane) { warp[slot][lane] = value; });
}

void decode_shuffle(Decoder& d) {
  enum Mode { kUp, kDown, kButterfly, kIndex };
  const int mode = d.take_one({"up", "down", "bfly", "idx"});
  Decoder::require(mode >= 0 && d.take("sync"));
  d.converge(d.source(4));
  d.emit([mode, out = d.dests(d.operand(0)), value = d.source(1), selector = d.source(2),
          bounds = d.source(3)](Warp& warp, Mask mask) {
    Lanes result{}, within{};
    for_lanes(mask, [&](int lane) {
      const auto by = static_cast<int>(warp[selector][lane] % 32);
      const auto segment = static_cast<int>(warp[bounds][lane] >> 8 & 31);
      const int limit = (lane & segment) | (static_cast<int>(warp[bounds][lane] % 32) & ~segment);
      const int from =
          std::array{lane - by, lane + by, lane ^ by, (lane & segment) | (by & ~segment)}[mode];
      within[lane] = mode == kUp ? from >= limit : from <= limit;
      const int source = within[lane] != 0 ? from : lane;
      result[lane] = (mask >> source & 1) != 0 ? warp[value][source] : ~0U;
    });
    warp.write(out[0].slot, result, mask);
    if (out.size() > 1) warp.write(out[1].slot, within, mask);
  });
}

void decode_vote(Decoder& d) {
  const int mode = d.take_one({"all", "any", "uni", "ballot"});
  Decoder::require(mode >= 0 && d.take("sync"));
  const Slot members = d.source(2);
  d.converge(members);
  d.emit([=, dest = d.dest(0), predicate = d.source(1)](Warp& warp, Mask mask) {
    const Mask all_ayes = warp.lanes_where(predicate);
    for_lanes(mask, [&](int lane) {
      const Mask voters = warp[members][lane] & mask, ayes = all_ayes & voters;
      warp[dest.slot][lane] =
          std::array<u32, 4>{ayes == voters, ayes != 0, ayes == voters || ayes == 0, ayes}[mode];
    });
  });
}

void decode_redux(Decoder& d) {
  const int mode = d.take_one({"add", "min", "max", "and", "or", "xor"});
  Decoder::require(mode >= 0 && d.take("sync") && !d.type().is_float());
  const u32 bias = d.type().kind == Type::kSigned ? 1U << 31 : 0;
  const Slot members = d.source(2);
  d.converge(members);
  d.emit([=, dest = d.dest(0), source = d.source(1)](Warp& warp, Mask mask) {
    Lanes result = warp[source];
    for_lanes(mask, [&](int lane) {
      for_lanes(warp[members][lane] & mask & ~(1U << lane), [&](int other) {
        const u32 a = result[lane], b = warp[source][other];
        const bool less = (a ^ bias) < (b ^ bias);
        result[lane] = std::array{a + b, less ? a : b, less ? b : a, a & b, a | b, a ^ b}[mode];
      });
    });
    warp.write(dest.slot, result, mask);
  });
}

void decode_elect(Decoder& d) {
  const std::vector<Register> out = d.dests(d.operand(0));
  Decoder::require(d.take("sync") && out.size() == 2);
  d.converge(d.source(1));
  d.emit([=](Warp& warp, Mask mask) {
    write_all(warp, out[0].slot, first_lane(mask), mask);
    write_all(warp, out[1].slot, 0, mask);
    warp[out[1].slot][first_lane(mask)] = 1;
  });
}

// A block's warps draw on the registers that its other warps have given up.
void decode_setmaxnreg(Decoder& d) {
  const bool more = d.take_one({"dec", "inc"}) == 1;
  d.ignore({"sync", "aligned"});
  d.converge();
  d.emit([more, count = static_cast<int>(d.immediate(0))](Warp& warp, Mask mask) {
    const int taken = count - warp.register_limit;
    if (more ? taken < 0 : taken > 0) {
      warp.fail(first_lane(mask), fmt::format("the warp has {} registers", warp.register_limit));
    }
    if (taken > warp.block->spare_registers) return false;
    warp.block->spare_registers -= taken;
    warp.register_limit = count;
    return true;
  });
}

}  // namespace

bool decode_control(Decoder& d) {
  const std::string_view op = d.opcode();
  if (op == "bra") {
    d.take("uni");
    const u32 target = d.label(0);
    Instruction& branch = d.emit_nothing();
    branch.kind = Instruction::Kind::kBranch;
    branch.target = target;
  } else if (op == "ret" || op == "exit") {
    d.take("uni");
    d.emit_nothing().kind = Instruction::Kind::kExit;
  } else if (op == "trap") {
    d.emit([](Warp& warp, Mask mask) { warp.fail(first_lane(mask), "the kernel trapped"); });
  } else if (op == "shfl") {
    decode_shuffle(d);
  } else if (op == "vote") {
    decode_vote(d);
  } else if (op == "redux") {
    decode_redux(d);
  } else if (op == "elect") {
    decode_elect(d);
  } else if (op == "activemask") {
    d.emit([dest = d.dest(0)](Warp& warp, Mask mask) { write_all(warp, dest.slot, mask, mask); });
  } else if (op == "setmaxnreg") {
    decode_setmaxnreg(d);
  } else if (op == "griddepcontrol" && d.take("wait")) {
    d.emit([](Warp& warp, Mask) { warp.clock.see(kPreviousGrid, 1); });
  } else if (op == "griddepcontrol" && d.take("launch_dependents")) {
    d.emit(
        [](Warp& warp, Mask) { warp.grid->released_early |= warp.clock.seen(kPreviousGrid) == 0; });
  } else if (op == "nanosleep") {
    d.emit_nothing();
  } else {
    return false;
  }
  return true;
}

}  // namespace kiln::emulator
