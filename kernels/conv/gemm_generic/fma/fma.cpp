#include "conv/gemm_generic/tiling.h"

#include "conv/problem/refusals.h"

namespace kiln::conv {
namespace {

constexpr tiled::Tile kFloatTiles[] = {
    {128, 128, 64, 64, 32, 1}, {128, 64, 64, 64, 32, 2}, {64, 64, 64, 32, 32, 3},
    {128, 16, 32, 32, 16, 3},  {32, 32, 64, 32, 16, 4},
};
constexpr tiled::Tile kDoubleTiles[] = {
    {128, 64, 64, 32, 32, 1},
    {64, 64, 64, 32, 32, 2},
    {64, 32, 64, 32, 16, 3},
    {32, 16, 64, 16, 8, 4},
};

std::vector<Variant> variants(const Request& request) {
  tiled::Math math{
      "fused_multiply_add", "conv/gemm_generic/fma/kernel.cuh", kFloatTiles, false, 128,
      KernelKind::kFma};
  if (request.element().accumulator == DataType::kF64) {
    math.tiles = kDoubleTiles;
    math.macs_per_clock = 64;
  }
  return tiled::variants(request, math);
}

}  // namespace

extern const Algorithm kFma{.name = "fma",
                            .takes_any_strides = true,
                            .quantizes = true,
                            .refusal = gemm_refusal,
                            .variants = variants};

}  // namespace kiln::conv
