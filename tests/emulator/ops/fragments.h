#pragma once

#include <span>

#include "emulator/ops/formats.h"

// The 16 x 8 product that both mma.sync and wgmma are made of.
namespace kiln::emulator {

inline constexpr int kMostDepth = 16;
using RowTile = std::array<std::array<float, 16>, kMostDepth>;    // [k][row]
using ColumnTile = std::array<std::array<float, kMostDepth>, 8>;  // [column][k]

// The elements in each 32 bits.
inline int packing(Type type) { return 32 / type.bits; }

// Writes packing(type) floats for each word.
inline void widen_words(Type type, std::span<const u32> words, float* to) {
  const auto each = [&](auto widen_half) {
    for (std::size_t i = 0; i < words.size(); ++i) {
      to[2 * i] = widen_half(words[i]);
      to[2 * i + 1] = widen_half(words[i] >> 16);
    }
  };
  if (type.kind == Type::kFloat) return each([](u32 bits) { return widen_f16(bits); });
  if (type.kind == Type::kBFloat) return each([](u32 bits) { return widen_bf16(bits); });
  for (std::size_t i = 0; i < words.size(); ++i) to[i] = widen_tf32(words[i]);
}

bool is_operand_type(Type type);
RowTile rows_from(const Warp& warp, Type type, std::span<const Slot> registers);

// to = a * b + from, in four registers of f32 or two of f16. An empty `from` stands for zeros.
// Sums round to nearest, where the tensor cores cut them short.
void multiply(Warp& warp, const RowTile& a, const ColumnTile& b, int depth,
              std::span<const Slot> from, std::span<const Slot> to);

}  // namespace kiln::emulator
