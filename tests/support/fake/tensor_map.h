#pragma once

#include <array>
#include <cstdint>

namespace kiln::fake {

// What the fake driver puts in a CUtensorMap. The first two words are as in a real one.
struct EncodedMap {
  static constexpr std::uint16_t kMark = 0x7A3A;

  std::uint64_t address = 0;
  std::uint64_t flags = 1ULL << 21;
  std::uint64_t inner_size = 0;
  std::array<std::uint64_t, 4> strides{};
  std::array<std::uint32_t, 5> last{};  // each size, less one
  std::array<std::uint16_t, 5> box{};   // for im2col, channels and pixels
  std::array<std::int16_t, 3> lower{};
  std::array<std::int16_t, 3> upper{};
  std::uint16_t mark = kMark;
  std::array<std::uint8_t, 5> steps{};
  std::uint8_t rank = 0;
  std::uint8_t element_bytes = 0;
  std::uint8_t swizzle_bytes = 0;  // 16 for none
  bool im2col = false;
  bool fills_nan = false;
  bool rounds_to_tf32 = false;
  bool spare = false;  // in place of padding, so that equal maps have equal bytes
};

}  // namespace kiln::fake
