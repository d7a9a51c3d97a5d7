#pragma once

#include <cfenv>

#include "emulator/decoder.h"

// Floating-point formats, held as bits.
namespace kiln::emulator {

// In the order of .rn, .rz, .rm, .rp and .rna.
enum class Rounding { kNearest, kZero, kDown, kUp, kNearestAway };

inline float widen_f16(u32 bits) {
  const u32 magnitude = (bits & 0x7FFF) << 13;
  const u32 normal = magnitude + (magnitude >= 0x7C00U << 13 ? 224U << 23 : 112U << 23);
  const float subnormal = static_cast<float>(static_cast<i32>(bits & 0x3FF)) * 0x1p-24F;
  const u32 wide = magnitude < 0x400U << 13 ? std::bit_cast<u32>(subnormal) : normal;
  return std::bit_cast<float>(wide | (bits & 0x8000) << 16);
}
inline float widen_bf16(u32 bits) { return std::bit_cast<float>(bits << 16); }
inline float widen_e5m2(u32 bits) { return widen_f16(bits << 8); }
inline float widen_e4m3(u32 bits) {
  const u32 magnitude = (bits & 0x7F) == 0x7F ? 0x7FFF : (bits & 0x7F) << 7;
  return widen_f16((bits & 0x80) << 8 | magnitude) * 0x1p8F;
}
// As the tensor cores do, which drop the low bits.
inline float widen_tf32(u32 bits) { return std::bit_cast<float>(bits & 0xFFFFE000); }

// Of one element, which is in the low bits.
double widen(Type type, u64 bits);
// e4m3 has no infinity, and saturates.
u64 narrow(Type type, double value, Rounding rounding = Rounding::kNearest);

// What the modifiers of an instruction do to its inputs and its result.
struct Finish {
  explicit Finish(Decoder& d);

  [[nodiscard]] double input(Type type, u64 bits) const;
  [[nodiscard]] u64 result(Type type, double value) const;
  [[nodiscard]] bool plain() const {
    return rounding == Rounding::kNearest && !flush && !saturate && !relu && !finite;
  }

  Rounding rounding;
  bool flush;
  bool saturate;
  bool relu;
  bool finite;
};

// Has the host round that way for a while. Rounding twice in one direction does no harm.
class RoundingScope {
 public:
  explicit RoundingScope(Rounding rounding);
  RoundingScope(const RoundingScope&) = delete;
  RoundingScope& operator=(const RoundingScope&) = delete;
  ~RoundingScope() {
    if (changed_) std::fesetround(FE_TONEAREST);
  }

 private:
  bool changed_;
};

}  // namespace kiln::emulator
