#pragma once

#include "emulator/machine.h"
#include "support/fake/tensor_map.h"

// Which bytes of a tensor TMA pairs with which of shared memory.
namespace kiln::emulator {

// Exchanges the 16-byte chunks within rows of `width` bytes: 16 (for none), 32, 64 or 128.
inline u32 swizzle(u32 address, u32 width) { return address ^ (address >> 3 & (width - 16)); }

// A chunk of shared memory, of which the first `size` bytes lie inside the tensor.
struct Link {
  [[nodiscard]] std::array<u32, 4> read() const;

  u32 shared = 0;
  u32 size = 0;
  u8* global = nullptr;
  bool fills_nan = false;
  bool rounds_to_tf32 = false;
};

struct TensorCopy {
  fake::EncodedMap map;
  u32 shared = 0;
  int rank = 0;
  bool im2col = false;
  bool stores = false;
  std::array<i64, 5> start{};
  std::array<i64, 3> offsets{};
};

std::vector<Link> links_of(const TensorCopy& copy, const Warp& warp, int lane);

}  // namespace kiln::emulator
