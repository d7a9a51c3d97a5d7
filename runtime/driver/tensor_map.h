#pragma once

#include <cstdint>

#include "kiln/tensor_map.h"

namespace kiln::driver {

// From the tensor's first byte to just past its last. The recipe must be valid.
std::uint64_t span_bytes(const TensorMapRecipe& recipe);

// Writes a TensorMap's bytes to `out`, which needs no alignment. A context must be current.
void encode_tensor_map(const TensorMapRecipe& recipe, DevicePtr address, void* out);

}  // namespace kiln::driver
