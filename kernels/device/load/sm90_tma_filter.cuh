#pragma once

#include "device/load/sm90_tma.cuh"
#include "device/mma/sm90_wgmma.cuh"

namespace kiln::device::hopper {

// The row operand of an fprop: one tap of the filter, for a chunk of the source's channels. The
// map's axes are (contiguous channel, tap, other channel), so a short chunk ends in zeros, or in
// the next group's channels.
template <class Layer>
struct FilterTile {
  static constexpr Tiling kTiling = Layer::kConfig.tiling;
  static constexpr int kChunkBytes = Layer::kConfig.chunk_bytes;
  static constexpr int kChunk = kChunkBytes / sizeof(typename Layer::In);
  static constexpr int kChunks = ceil_div(Layer::kShape.source_channels(), +kChunk);
  // The data gradient reads the forward pass's filter, whose contiguous axis is then M.
  static constexpr bool kTransposed = Layer::kConfig.filter_transposed;
  static constexpr OperandLayout kLayout =
      kTransposed ? OperandLayout::down_rows(kChunk) : OperandLayout::along_rows(kChunkBytes);
  static constexpr int kBlockBytes = kBlockRows * kChunkBytes;
  static constexpr int kBlocks = kTiling.tile_blocks();
  static constexpr int kBytes = kBlocks * kBlockBytes;

  static KILN_INLINE void load(u32 to, const TensorMap& map, Barrier full, int row_tile, int tap,
                               int channel, int group = 0) {
    // The filter's output channels count on through the groups.
    constexpr bool kRowsAreOutputs = !Layer::kShape.transposed();
    const int first_row = kRowsAreOutputs ? group * Layer::kShape.k : 0;
    channel += kRowsAreOutputs ? 0 : group * Layer::kShape.k;
    constexpr bool kShared = kTiling.multicast == Multicast::kRows;
    constexpr int kOwn = kShared ? kBlocks / 2 : kBlocks;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const int block = kShared ? blockIdx.x % 2 * kOwn + i : i;
      const int row = first_row + (row_tile * kBlocks + block) * kBlockRows;
      load_box<kShared>(to + block * kBlockBytes, map, full, kTransposed ? row : channel, tap,
                        kTransposed ? channel : row);
    }
  }

  // Starts the MMAs of a step, whose chunks run fastest. Those past a short chunk's end are left
  // out.
  template <OperandLayout kPixels, class AccTile>
  static KILN_INLINE void multiply(AccTile& acc, u32 blocks, u32 pixels, u32 step,
                                   bool accumulate) {
    using In = typename Layer::In;
    constexpr int kBytesLeft =
        Layer::kShape.source_channels() * sizeof(In) - (kChunks - 1) * kChunkBytes;
    constexpr int kDepth = kChunkBytes / 32, kLastDepth = ceil_div(kBytesLeft, 32);
    if (kLastDepth < kDepth && step % kChunks == kChunks - 1) {
      wgmma_issue<In, kLayout, kPixels, kLastDepth>(acc, blocks, pixels, accumulate);
    } else {
      wgmma_issue<In, kLayout, kPixels, kDepth>(acc, blocks, pixels, accumulate);
    }
  }
};

}  // namespace kiln::device::hopper
