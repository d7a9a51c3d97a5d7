#include <algorithm>

#include "emulator/ops/lanewise.h"

namespace kiln::emulator {
namespace {

// For what gives the same low bits whatever the sign and the width.
template <class Decode>
bool by_width(Decoder& d, Decode decode) {
  d.type().bits == 64 ? decode(u64{0}) : decode(u32{0});
  return true;
}

template <class Decode>
bool by_type(Decoder& d, Decode decode) {
  const bool is_signed = d.type().kind == Type::kSigned;
  switch (d.type().bits) {
    case 16: is_signed ? decode(i16{0}) : decode(u16{0}); break;
    case 32: is_signed ? decode(i32{0}) : decode(u32{0}); break;
    case 64: is_signed ? decode(i64{0}) : decode(u64{0}); break;
    default: Decoder::require(false, "this type");
  }
  return true;
}

template <class Compute>
bool binary(Decoder& d, Compute) {
  return by_width(
      d, [&]<class T>(T) { lanewise<T, T>(d, [](T a, T b) -> T { return Compute()(a, b); }); });
}

template <class T>
constexpr u32 kWidth = 8 * sizeof(T);

// Twice as wide, and as signed.
template <class T>
using Double = std::conditional_t<
    sizeof(T) == 8, std::conditional_t<std::is_signed_v<T>, __int128_t, __uint128_t>,
    std::conditional_t<sizeof(T) == 4, std::conditional_t<std::is_signed_v<T>, i64, u64>,
                       std::conditional_t<std::is_signed_v<T>, i32, u32>>>;

bool multiply(Decoder& d) {
  const int part = d.take_one({"lo", "hi", "wide"});
  Decoder::require(part >= 0);
  const std::array in = {d.source(1), d.source(2),
                         d.opcode() == "mad" ? d.source(3) : d.constant(0)};
  if (part == 0) {
    return by_width(d, [&]<class T>(T) {
      emit_lanewise<T, T, T>(d, d.dest(0), in, [](T a, T b, T c) { return a * b + c; });
    });
  }
  return by_type(d, [&]<class T>(T) {
    using Bits = std::make_unsigned_t<T>;
    if (part == 1) {
      emit_lanewise<T, T, Bits>(d, d.dest(0), in, [](T a, T b, Bits c) -> Bits {
        return static_cast<Bits>(Double<T>{a} * b >> kWidth<T>) + c;
      });
    } else if constexpr (sizeof(T) < 8) {
      using Wide = std::make_unsigned_t<Double<T>>;
      emit_lanewise<T, T, Wide>(d, d.dest(0), in,
                                [](T a, T b, Wide c) -> Wide { return Double<T>{a} * b + c; });
    }
  });
}

// The GPU doesn't trap, and gives all ones for a division by zero.
bool divide(Decoder& d) {
  return by_type(d, [&, remainder = d.opcode() == "rem"]<class T>(T) {
    lanewise<T, T>(d, [remainder](T a, T b) -> T {
      if (b == 0) return static_cast<T>(-1);
      if (std::is_signed_v<T> && b == static_cast<T>(-1)) return remainder ? 0 : 0 - u64(a);
      return remainder ? a % b : a / b;
    });
  });
}

// The compiler uses these for some remainders of small numbers.
bool dot_product(Decoder& d) {
  const int count = d.opcode() == "dp4a" ? 4 : 2;
  const int first = d.take_one({"lo", "hi"}) == 1 ? 2 : 0;
  const bool signed_a = d.type(0).kind == Type::kSigned, signed_b = d.type(1).kind == Type::kSigned;
  lanewise<u32, u32, u32>(d, [=](u32 a, u32 b, u32 sum) {
    for (int i = 0; i < count; ++i) {
      sum += extend(a >> 32 / count * i, 32 / count, signed_a) *
             extend(b >> 8 * (first + i), 8, signed_b);
    }
    return sum;
  });
  return true;
}

u32 permute_bytes(u32 a, u32 b, u32 selectors) {
  u32 result = 0;
  for (int i = 0; i < 4; ++i) {
    const u32 selector = selectors >> 4 * i;
    const u32 byte = ((selector & 4) != 0 ? b : a) >> 8 * (selector & 3) & 0xFF;
    result |= ((selector & 8) != 0 ? (byte >> 7) * 0xFF : byte) << 8 * i;
  }
  return result;
}

u32 look_up(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
  for (int row = 0; row < 8; ++row) {
    result |= -(table >> row & 1) & (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  }
  return result;
}

bool decode_arithmetic(Decoder& d, std::string_view op) {
  if (op == "add") return binary(d, std::plus());
  if (op == "sub") return binary(d, std::minus());
  if (op == "mul" || op == "mad") return multiply(d);
  if (op == "div" || op == "rem") return divide(d);
  if (op == "dp2a" || op == "dp4a") return dot_product(d);
  if (op == "neg") return by_width(d, [&]<class T>(T) { lanewise<T>(d, std::negate<T>()); });
  if (op == "abs") {
    return by_type(d, [&]<class T>(T) {
      lanewise<T>(d, [](T a) -> T { return a > 0 ? a : 0 - std::make_unsigned_t<T>(a); });
    });
  }
  if (op == "min" || op == "max") {
    return by_type(d, [&, least = op == "min"]<class T>(T) {
      lanewise<T, T>(d, [least](T a, T b) { return (a < b) == least ? a : b; });
    });
  }
  if (op != "setp") return false;
  return by_type(d, [&, accepted = take_comparison(d)]<class T>(T) {
    lanewise<T, T>(d, [accepted](T a, T b) -> u32 { return (relate(a, b) & accepted) != 0; });
  });
}

bool decode_logic(Decoder& d, std::string_view op) {
  if (op == "and") return binary(d, std::bit_and());
  if (op == "or") return binary(d, std::bit_or());
  if (op == "xor") return binary(d, std::bit_xor());
  if (op == "not") return by_width(d, [&]<class T>(T) { lanewise<T>(d, std::bit_not<T>()); });
  if (op == "shl") {
    return by_width(d, [&]<class T>(T) {
      lanewise<T, u32>(d, [](T a, u32 by) -> T { return by < kWidth<T> ? a << by : 0; });
    });
  }
  if (op == "shr") {
    return by_type(d, [&]<class T>(T) {
      lanewise<T, u32>(
          d, [](T a, u32 by) -> T { return by < kWidth<T> ? a >> by : a >> (kWidth<T> - 1) >> 1; });
    });
  }
  if (op == "shf") {
    const bool left = d.take_one({"r", "l"}) == 1;
    const bool clamp = d.take_one({"wrap", "clamp"}) == 1;
    lanewise<u32, u32, u32>(d, [=](u32 low, u32 high, u32 count) -> u32 {
      const u32 by = clamp ? std::min(count, 32U) : count % 32;
      return (u64{high} << 32 | low) >> (left ? 32 - by : by);
    });
  } else if (op == "prmt") {
    lanewise<u32, u32, u32>(d, [](u32 a, u32 b, u32 c) { return permute_bytes(a, b, c); });
  } else if (op == "lop3") {
    lanewise<u32, u32, u32, u32>(d, look_up);
  } else {
    return false;
  }
  return true;
}

bool decode_bit_fields(Decoder& d, std::string_view op) {
  if (op == "bfe") {
    return by_width(d, [&, is_signed = d.type().kind == Type::kSigned]<class T>(T) {
      lanewise<T, u8, u8>(d, [is_signed](T a, u32 start, u32 count) -> T {
        if (count == 0 || (start >= kWidth<T> && !is_signed)) return 0;
        const u64 field = extend(a, kWidth<T>, is_signed) >> std::min(start, kWidth<T> - 1);
        return extend(field, std::clamp<int>(kWidth<T> - start, 1, count), is_signed);
      });
    });
  }
  if (op == "bfi") {
    return by_width(d, [&]<class T>(T) {
      lanewise<T, T, u8, u8>(d, [](T field, T into, u32 start, u32 count) -> T {
        if (start >= kWidth<T>) return into;
        const T mask = (count >= kWidth<T> ? ~T() : (T{1} << count) - 1) << start;
        return (into & ~mask) | (field << start & mask);
      });
    });
  }
  if (op == "popc") return by_width(d, [&]<class T>(T) { lanewise<T>(d, std::popcount<T>); });
  if (op == "clz") return by_width(d, [&]<class T>(T) { lanewise<T>(d, std::countl_zero<T>); });
  if (op == "bfind" && d.type().kind == Type::kUnsigned) {
    return by_width(d, [&, shift = d.take("shiftamt")]<class T>(T) {
      lanewise<T>(d, [shift](T a) -> u32 {
        if (a == 0) return ~0U;
        return shift ? std::countl_zero(a) : std::bit_width(a) - 1;
      });
    });
  }
  if (op != "brev") return false;
  return by_width(d, [&]<class T>(T) {
    lanewise<T>(d, [](T a) {
      T reversed = 0;
      for (u32 i = 0; i < kWidth<T>; ++i) reversed = reversed << 1 | (a >> i & 1);
      return reversed;
    });
  });
}

}  // namespace

bool decode_integer(Decoder& d) {
  const std::string_view op = d.opcode();
  return decode_arithmetic(d, op) || decode_logic(d, op) || decode_bit_fields(d, op);
}

}  // namespace kiln::emulator
