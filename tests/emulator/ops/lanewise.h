#pragma once

#include <utility>

#include "emulator/decoder.h"

namespace kiln::emulator {

template <class T>
T read_lane(const Lanes* slot, int lane) {
  if constexpr (sizeof(T) == 8) {
    return std::bit_cast<T>(slot[0][lane] | u64{slot[1][lane]} << 32);
  } else if constexpr (sizeof(T) == 4) {
    return std::bit_cast<T>(slot[0][lane]);
  } else {
    return static_cast<T>(slot[0][lane]);
  }
}

// Emits dest = compute(sources...), in a loop that the host's compiler can vectorise. It computes
// every lane, active or not, so `compute` must be safe for any bits.
template <class... In, class Compute>
Instruction& emit_lanewise(Decoder& d, Register dest, std::array<Slot, sizeof...(In)> sources,
                           Compute compute) {
  using Out = std::invoke_result_t<Compute, In...>;
  Decoder::require(sizeof(Out) < 8 || dest.wide, "this destination");
  return [&]<std::size_t... kIndex>(std::index_sequence<kIndex...>) -> Instruction& {
    return d.emit([=](Warp& warp, Mask mask) {
      const std::array<const Lanes*, sizeof...(In)> in = {&warp[sources[kIndex]]...};
      Lanes low, high;
      for (int lane = 0; lane < kLanes; ++lane) {
        const Out value = compute(read_lane<In>(in[kIndex], lane)...);
        if constexpr (sizeof(Out) == 8) {
          low[lane] = static_cast<u32>(std::bit_cast<u64>(value));
          high[lane] = std::bit_cast<u64>(value) >> 32;
        } else if constexpr (sizeof(Out) == 4) {
          low[lane] = std::bit_cast<u32>(value);
        } else {
          low[lane] = value;
        }
      }
      warp.write(dest.slot, low, mask);
      if constexpr (sizeof(Out) == 8) warp.write(dest.slot + 1, high, mask);
    });
  }(std::index_sequence_for<In...>());
}

// The same, for operands in the statement's own order.
template <class... In, class Compute>
Instruction& lanewise(Decoder& d, Compute compute) {
  Decoder::require(d.operands() == 1 + sizeof...(In), "these operands");
  std::array<Slot, sizeof...(In)> sources;
  for (std::size_t i = 0; i < sources.size(); ++i) sources[i] = d.source(i + 1);
  return emit_lanewise<In...>(d, d.dest(0), sources, compute);
}

// Widens the low `bits` of a value to 64.
inline u64 extend(u64 value, int bits, bool is_signed) {
  const int spare = 64 - bits;
  return is_signed ? static_cast<i64>(value << spare) >> spare : value << spare >> spare;
}

// Of two numbers. A comparison is the set of those that make it true.
enum Relation : u32 { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };

template <class T>
u32 relate(T a, T b) {
  return a < b ? kLess : a == b ? kEqual : a > b ? kGreater : kUnordered;
}

inline u32 take_comparison(Decoder& d) {
  const int code = d.take_one(
      {"lt", "eq", "le", "gt", "ne", "ge", "num", "nan", "ltu", "equ", "leu", "gtu", "neu", "geu"});
  if (code >= 0) return code + 1;
  constexpr std::array<u32, 4> kUnsigned = {kLess, kLess | kEqual, kGreater, kGreater | kEqual};
  const int other = d.take_one({"lo", "ls", "hi", "hs"});
  Decoder::require(other >= 0, "this comparison");
  return kUnsigned.at(other);
}

}  // namespace kiln::emulator
