#include "emulator/ops/formats.h"

#include <algorithm>
#include <cmath>

namespace kiln::emulator {
namespace {

struct Format {
  int exponent_bits;
  int fraction_bits;
  bool has_infinity = true;

  [[nodiscard]] int least_exponent() const { return 2 - (1 << (exponent_bits - 1)); }
};

Format format_of(Type type) {
  if (type.kind == Type::kBFloat) return {8, 7};
  if (type.kind == Type::kTf32) return {8, 10};
  if (type.kind == Type::kE4M3) return {4, 3, false};
  if (type.kind == Type::kE5M2) return {5, 2};
  return type.bits == 16 ? Format{5, 10} : type.bits == 32 ? Format{8, 23} : Format{11, 52};
}

u64 round_to(Format format, double value, Rounding rounding) {
  const u64 sign = u64{1} << (format.exponent_bits + format.fraction_bits);
  if (std::isnan(value)) return sign - 1;
  const u64 infinity = sign - (u64{1} << format.fraction_bits);
  const bool negative = std::signbit(value);
  const bool nearest = rounding == Rounding::kNearest || rounding == Rounding::kNearestAway;
  const bool away = rounding == (negative ? Rounding::kDown : Rounding::kUp);

  const auto bits = std::bit_cast<u64>(value);
  const int exponent = static_cast<int>(bits >> 52 & 0x7FF) - 1023;
  const u64 significand = bits << 12 >> 12 | u64{value != 0} << 52;
  const int above = exponent - format.least_exponent();
  const int dropped = std::min(52 - format.fraction_bits + std::max(-above, 0), 63);
  u64 kept = significand >> dropped;
  const u64 rest = significand - (kept << dropped);
  const u64 half = u64{1} << (dropped - 1);
  const u64 tie_up = rounding == Rounding::kNearestAway ? 1 : kept & 1;
  kept += nearest ? rest + tie_up > half : away && rest != 0;
  // The leading one, and any carry, spill into the exponent.
  const u64 magnitude = (static_cast<u64>(std::max(above, 0)) << format.fraction_bits) + kept;
  const u64 most = nearest || away || std::isinf(value) ? infinity : infinity - 1;
  return std::min(magnitude, format.has_infinity ? most : sign - 2) | (negative ? sign : 0);
}

double flushed(Type type, double value) {
  const bool tiny = std::abs(value) < std::ldexp(1.0, format_of(type).least_exponent());
  return tiny ? std::copysign(0.0, value) : value;
}

}  // namespace

double widen(Type type, u64 bits) {
  if (type.bits == 64) return std::bit_cast<double>(bits);
  if (type.bits == 32) return std::bit_cast<float>(static_cast<u32>(bits));
  if (type.bits == 8) return type.kind == Type::kE4M3 ? widen_e4m3(bits) : widen_e5m2(bits);
  return type.kind == Type::kBFloat ? widen_bf16(bits) : widen_f16(bits);
}

u64 narrow(Type type, double value, Rounding rounding) {
  if (type.bits == 64) return std::bit_cast<u64>(value);
  return round_to(format_of(type), value, rounding) << (type.kind == Type::kTf32 ? 13 : 0);
}

Finish::Finish(Decoder& d)
    : rounding(static_cast<Rounding>(std::max(d.take_one({"rn", "rz", "rm", "rp", "rna"}), 0))),
      flush(d.take("ftz")),
      saturate(d.take("sat")),
      relu(d.take("relu")),
      finite(d.take("satfinite")) {}

double Finish::input(Type type, u64 bits) const {
  return flush ? flushed(type, widen(type, bits)) : widen(type, bits);
}

u64 Finish::result(Type type, double value) const {
  if (flush) value = flushed(type, value);
  if (saturate) value = value > 0 ? std::min(value, 1.0) : 0;
  if (relu && value <= 0) value = 0;
  const u64 bits = narrow(type, value, rounding);
  if (!finite || !std::isinf(widen(type, bits))) return bits;
  return narrow(type, std::copysign(0x1p1000, value), Rounding::kZero);
}

RoundingScope::RoundingScope(Rounding rounding)
    : changed_(rounding != Rounding::kNearest && rounding != Rounding::kNearestAway) {
  constexpr std::array kModes = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
  if (changed_) std::fesetround(kModes.at(static_cast<int>(rounding)));
}

}  // namespace kiln::emulator
