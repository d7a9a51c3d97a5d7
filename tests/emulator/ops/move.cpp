#include <algorithm>

#include "emulator/memory.h"
#include "emulator/ops/lanewise.h"

// What only moves bits: mov, selp, conversions among integers, and among address spaces.
namespace kiln::emulator {
namespace {

void decode_pack(Decoder& d) {
  const std::vector<Slot> parts = d.sources(d.operand(1));
  const int bits = d.type().bits / static_cast<int>(parts.size());
  d.emit([=, dest = d.dest(0)](Warp& warp, Mask mask) {
    for_lanes(mask, [&](int lane) {
      u64 whole = 0;
      for (std::size_t i = 0; i < parts.size(); ++i) {
        whole |= extend(warp[parts[i]][lane], bits, false) << i * bits;
      }
      warp[dest.slot][lane] = static_cast<u32>(whole);
      if (dest.wide) warp[dest.slot + 1][lane] = whole >> 32;
    });
  });
}

void decode_unpack(Decoder& d) {
  const std::vector<Register> parts = d.dests(d.operand(0));
  const auto bits = static_cast<u32>(d.type().bits / parts.size());
  d.emit([=, source = d.source(1)](Warp& warp, Mask mask) {
    for (u32 i = 0; i < parts.size(); ++i) {
      Lanes part = warp[source + i * bits / 32];
      for (u32& value : part) value >>= i * bits % 32;
      warp.write(parts[i].slot, part, mask);
    }
  });
}

template <class T>
void decode_mov(Decoder& d) {
  if (d.operand(0).kind == Term::Kind::kList) return decode_unpack(d);
  if (d.operand(1).kind == Term::Kind::kList) return decode_pack(d);
  lanewise<T>(d, [](T a) { return a; }).kind = Instruction::Kind::kMove;
}

template <class T>
void decode_select(Decoder& d) {
  lanewise<T, T, u32>(d, [](T a, T b, u32 first) { return (first & 1) != 0 ? a : b; });
}

// Emits a function of 64 bits, whose operands may be narrower.
template <class Compute>
void emit_wide(Decoder& d, Compute compute) {
  if (d.dest(0).wide) {
    lanewise<u64>(d, compute);
  } else {
    lanewise<u64>(d, [=](u64 a) { return static_cast<u32>(compute(a)); });
  }
}

// To a type of up to 32 bits.
i64 saturated(i64 value, Type to) {
  const i64 least = to.kind == Type::kSigned ? -(i64{1} << (to.bits - 1)) : 0;
  return std::clamp(value, least, least + (i64{1} << to.bits) - 1);
}

// The third operand's low bits fill what the two results leave.
void decode_saturating_pack(Decoder& d) {
  Decoder::require(d.take("sat"));
  const std::array in = {d.source(1), d.source(2), d.operands() > 3 ? d.source(3) : d.constant(0)};
  emit_lanewise<i32, i32, u32>(d, d.dest(0), in, [to = d.type(0)](i32 a, i32 b, u32 rest) -> u32 {
    const auto field = [&](i32 value) { return extend(saturated(value, to), to.bits, false); };
    return (u64{rest} << to.bits | field(a)) << to.bits | field(b);
  });
}

void decode_integer_conversion(Decoder& d) {
  if (d.take("pack")) return decode_saturating_pack(d);
  const Type to = d.type(0), from = d.type(1);
  emit_wide(d, [=, saturates = to.bits < 64 && from.bits < 64 && d.take("sat")](u64 a) {
    const u64 value = extend(a, from.bits, from.kind == Type::kSigned);
    return extend(saturates ? saturated(static_cast<i64>(value), to) : value, to.bits,
                  to.kind == Type::kSigned);
  });
}

void decode_cvta(Decoder& d) {
  const bool to_space = d.take("to");
  const u64 window = window_of(d.take_space());
  lanewise<u64>(d, [=](u64 a) { return to_space ? a - window : a + window; });
}

void decode_mapa(Decoder& d) {
  d.take_space();
  if (d.type().bits == 32) {
    lanewise<u32, u32>(d, in_block);
  } else {
    lanewise<u64, u32>(d, [](u64 a, u32 rank) { return a >> 32 << 32 | in_block(a, rank); });
  }
}

}  // namespace

bool decode_move(Decoder& d) {
  const std::string_view op = d.opcode();
  if (op == "mov") {
    d.type().bits == 64 ? decode_mov<u64>(d) : decode_mov<u32>(d);
  } else if (op == "selp") {
    d.type().bits == 64 ? decode_select<u64>(d) : decode_select<u32>(d);
  } else if (op == "cvt" && !d.type(0).is_float() && !d.type(1).is_float()) {
    decode_integer_conversion(d);
  } else if (op == "cvta") {
    decode_cvta(d);
  } else if (op == "mapa") {
    decode_mapa(d);
  } else {
    return false;
  }
  return true;
}

}  // namespace kiln::emulator
