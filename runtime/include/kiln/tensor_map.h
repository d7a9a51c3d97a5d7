#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>

#include "kiln/types.h"

namespace kiln {

// A TMA descriptor, passed to a kernel by value as a `const __grid_constant__` parameter.
struct alignas(64) TensorMap {
  std::array<std::uint64_t, 16> opaque{};
};

enum class Swizzle : std::uint8_t { kNone, k32B, k64B, k128B };

// All of a tensor map but its address. Axes run innermost first, as in the driver and in PTX.
// Reads outside the tensor give zeros.
struct TensorMapRecipe {
  DataType type = DataType::kF16;
  bool round_to_tf32 = false;  // for f32: round while copying
  int rank = 0;
  std::array<std::uint64_t, 5> sizes{};
  std::array<std::uint64_t, 5> strides{};  // in bytes; that of axis 0 is ignored
  std::array<std::uint32_t, 5> steps{1, 1, 1, 1, 1};
  Swizzle swizzle = Swizzle::kNone;
  int l2_promotion = 128;  // bytes: 0, 64, 128 or 256

  // Tiled: the box on each axis. Im2col: {channels for each pixel, pixels}.
  std::array<std::uint32_t, 5> box{};

  bool im2col = false;
  std::array<int, 3> lower{};  // the corners of the im2col walk, W first
  std::array<int, 3> upper{};
};

// The constraint that `recipe` breaks, if any. Needs no driver.
KILN_API std::optional<std::string> check_tensor_map(const TensorMapRecipe& recipe);

// Throws an Error that names the broken constraint. Allocates nothing otherwise.
KILN_API TensorMap encode_tensor_map(const TensorMapRecipe& recipe, DevicePtr address);

}  // namespace kiln
