#pragma once

#include <span>

#include "emulator/ops/formats.h"

// The 16 x 8 product that both mma.sync and wgmma are made of.
namespace kiln::emulator {

inline constexpr int kMostDepth = 32;
using RowTile = std::array<std::array<float, 16>, kMostDepth>;    // [k][row]
using ColumnTile = std::array<std::array<float, kMostDepth>, 8>;  // [column][k]

// The elements in each 32 bits.
inline int packing(Type type) { return 32 / type.bits; }

// Writes packing(type) floats for each word.
inline void widen_words(Type type, std::span<const u32> words, float* to) {
  const auto halves = [&](auto widen_half) {
    for (std::size_t i = 0; i < words.size(); ++i) {
      to[2 * i] = widen_half(words[i]);
      to[2 * i + 1] = widen_half(words[i] >> 16);
    }
  };
  const auto bytes = [&](auto widen_byte) {
    const auto* from = reinterpret_cast<const u8*>(words.data());
    for (std::size_t i = 0; i < words.size_bytes(); ++i) to[i] = widen_byte(from[i]);
  };
  switch (type.kind) {
    case Type::kFloat: return halves([](u32 bits) { return widen_f16(bits); });
    case Type::kBFloat: return halves([](u32 bits) { return widen_bf16(bits); });
    case Type::kE4M3: return bytes([](u8 bits) { return widen_e4m3(bits); });
    case Type::kE5M2: return bytes([](u8 bits) { return widen_e5m2(bits); });
    case Type::kSigned: return bytes([](u8 bits) { return static_cast<std::int8_t>(bits); });
    case Type::kUnsigned: return bytes([](u8 bits) { return bits; });
    default:
      for (std::size_t i = 0; i < words.size(); ++i) to[i] = widen_tf32(words[i]);
  }
}

// Gives up on the statement unless its first three types are those of a product's sums, A and B.
void require_product_types(const Decoder& d);
RowTile rows_from(const Warp& warp, Type type, std::span<const Slot> registers);

// to = a * b + from, in four registers of f32 or s32, or two of f16. An empty `from` stands for
// zeros. Sums round to nearest, where the tensor cores cut them short, fp8's most of all.
void multiply(Warp& warp, const RowTile& a, const ColumnTile& b, int depth, bool integers,
              std::span<const Slot> from, std::span<const Slot> to);

}  // namespace kiln::emulator
