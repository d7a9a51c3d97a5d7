#pragma once

#include "conv/depthwise/sm80_banded/config.h"
#include "conv/depthwise/tiles.cuh"
#include "device/mma/sm80_mma.cuh"

namespace kiln::device::banded {

// For each row r of the filter,
//
//   band[j][i] = sum over h of dy[h][j] * x[h + r][i]
//   dw[r][s]   = sum over j of band[j][j + s + lead]
//
// Only the diagonals' totals matter, so every 16 columns of dy add to the same 16 rows of
// accumulators. A warp keeps those of a few filter rows through all of the CTA's tiles.
template <class Layer>
class Wgrad {
  using In = typename Layer::In;
  using Tiles = depthwise::Tiles<Layer>;
  static constexpr Config kConfig = Layer::kConfig;
  static constexpr int kRows = kConfig.filter_rows;
  static constexpr int kHeight = Layer::kShape.axes[1].filter;
  static constexpr int kWide = kConfig.piece[0] / kSide;
  static constexpr int kBlocks = kConfig.source_blocks(Layer::kShape, kSide);
  // 16 outputs reach one block of 8 columns further than 8 do.
  static constexpr int kHalves = kConfig.diagonals(Layer::kShape) + 1;
  static constexpr int kPitch = kConfig.acc_pitch(Layer::kShape);
  // The warps, by slot, group of filter rows, filter plane and channel.
  static constexpr Index kRoles{kConfig.slots, ceil_div(+kHeight, +kRows),
                                Layer::kShape.axes[2].filter,
                                kConfig.pieces(Layer::kShape)[kChannel], 1};

 public:
  KILN_INLINE Wgrad(const Params& params, const Shape& shape)
      : tiles_(params, shape), shape_(shape) {}

  KILN_INLINE void run() {
    tiles_.for_each([] {},
                    [&](const In* stage, const Index& corner, u32) { use_tile(stage, corner); });
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      __syncthreads();
      stage_accumulators(row);
      __syncthreads();
      add_diagonals(row);
    }
  }

 private:
  KILN_INLINE void use_tile(const In* stage, const Index& corner) {
    constexpr Index kStrips = kConfig.pieces(Layer::kShape).with(kChannel, 1), kWarps = kRoles;
    constexpr Index kPiece = kConfig.piece, kSpacing = kConfig.tiling.spacing;
    constexpr Index kX = kConfig.source.pitch, kDy = kConfig.dest.pitch;
    const Index role = unravel(opaque(warp_index()), kWarps, 0);
    const int lane = opaque(lane_index());
#pragma unroll 1
    for (int index = role[0]; index < kStrips.product(); index += kWarps[0]) {
      const Index at = (unravel(index, kStrips, 0) * kPiece).with(kChannel, role[kChannel]);
      if (!tiled_frame(shape_).contains(corner + at * kSpacing)) continue;
      const In* dy = Tiles::dy_of(stage) +
                     kDy.dot(at + Index{lane / 8 % 2 * kHalf, lane / 16 * kHalf + lane % 8});
      Vector<u32, 4> transposed[kWide];
#pragma unroll
      for (int j = 0; j < kWide; ++j) transposed[j] = load_matrices<true>(dy + j * kSide);

      const In* x = stage + kX.dot(at.with(kChannel, static_cast<u32>(at[kChannel]) / shape_.k) +
                                   Index{lane / 16 * kHalf, lane % 16, role[2]});
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        // Past the filter's last row, that one is repeated and the accumulators are dropped.
        multiply(acc_[row], transposed, x + smaller(role[1] * kRows + row, kHeight - 1) * kX[1]);
        // Or ptxas starts every row's loads at once, and spills.
        __syncwarp();
      }
    }
  }

  static KILN_INLINE void multiply(float (&acc)[kHalves][4], const Vector<u32, 4> (&dy)[kWide],
                                   const In* x) {
#pragma unroll
    for (int block = 0; block < kWide - 1 + kBlocks; ++block) {
      const auto b = load_matrices<true>(x + block * kSide);
#pragma unroll
      for (int j = 0; j < kWide; ++j) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const int i = 2 * (block - j) + half;
          if (i >= 0 && i < kHalves) mma_sync<In>(acc[i], dy[j], b[2 * half], b[2 * half + 1]);
        }
      }
    }
  }

  static KILN_INLINE float* band_of(int warp) {
    return reinterpret_cast<float*>(shared_memory()) + warp * kSide * kPitch;
  }

  KILN_INLINE void stage_accumulators(int row) const {
    float* own = band_of(warp_index()) + lane_index() / 4 * kPitch + lane_index() % 4 * 2;
#pragma unroll
    for (int i = 0; i < 2 * kHalves; ++i) {
      const float* pair = acc_[row][i / 2] + i % 2 * 2;
      *reinterpret_cast<Vector<float, 2>*>(own + (i % 2 * kPitch + i / 2) * kHalf) = {pair[0],
                                                                                      pair[1]};
    }
  }

  KILN_INLINE void add_diagonals(int row) const {
    constexpr Index kWarps = kRoles, kTaps = kRoles.with(0, Layer::kShape.axes[0].filter);
    constexpr int kLead = kConfig.tiling.lead;
#pragma unroll 1
    for (u32 index = threadIdx.x; index < kTaps.product(); index += kConfig.tiling.threads) {
      const Index tap = unravel(index, kTaps, 0);
      float sum = 0;
#pragma unroll 1
      for (int slot = 0; slot < kWarps[0]; ++slot) {
        const float* diagonal = band_of(index / kTaps[0] * kWarps[0] + slot) + tap[0] + kLead;
#pragma unroll
        for (int j = 0; j < kSide; ++j) sum += diagonal[j * (kPitch + 1)];
      }
      const Index place{tap[0], tap[1] * kRows + row, tap[2],
                        Tiles::first_group() * shape_.k + tap[kChannel]};
      // The zeros past dy's edges carry an infinity or a NaN in x to taps that never meet it.
      if (sum != sum) sum = tiles_.sum_tap(place);
      tiles_.store_tap(place, sum);
    }
  }

  Tiles tiles_;
  const Shape& shape_;
  float acc_[kRows][kHalves][4] = {};
};

}  // namespace kiln::device::banded
