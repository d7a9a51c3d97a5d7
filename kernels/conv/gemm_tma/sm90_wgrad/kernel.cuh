#pragma once

#include "conv/gemm_tma/sm90_wgrad/config.h"
#include "conv/gemm_tma/sm90_wgrad/transpose.cuh"
#include "device/pipeline/sm90_tma_gemm.cuh"

// The filter gradient. Rows are the taps and channels of x, columns are the channels of dy, and
// the reduction runs over pixels. It is long and the tiles are few, so it is cut into slices. A
// box may run on into the next group's channels, whose rows and columns are never stored.
namespace kiln::device::wgrad {

using namespace hopper;

template <class Layer>
class Operands {
  using In = typename Layer::In;
  static constexpr Config kConfig = Layer::kConfig;
  static constexpr Tiling kTiling = kConfig.tiling;
  static constexpr Form kForm = kConfig.form;
  static constexpr int kGroups = Layer::kShape.groups;
  static constexpr int kRank = Layer::kShape.rank;
  static constexpr int kBlocks = kTiling.tile_blocks();
  static constexpr int kColumnBlocks = kConfig.column_blocks();
  static constexpr int kDepth = kConfig.depth(), kBoxes = kConfig.boxes();
  static constexpr int kBoxBytes = kConfig.box_bytes(), kBlockBytes = kConfig.block_bytes();
  static constexpr int kStageBytes = kConfig.stage_bytes();
  static constexpr int kChannelBlocks = ceil_div(Layer::kShape.c, kBlockRows);
  static constexpr OperandLayout kLayout = kForm == Form::kPlanes || kForm == Form::kSquares
                                               ? OperandLayout::along_rows(kSwizzleBytes)
                                               : OperandLayout::down_rows(kBoxes * kDepth);
  using Stages = Ring<kTiling.stages, kStageBytes, kTiling.pair(), false, kTiling.transformers>;
  static_assert(kConfig.element_bytes == sizeof(In));
  static_assert((kForm == Form::kSquares) == (kTiling.transformers > 0));

  struct Rows {
    int channel;  // past the last one for a block that doesn't exist
    Point<int> tap;
  };

 public:
  static constexpr bool kMayBeEmpty = kTiling.split > 1;
  static constexpr int kProducers = 1;

  struct Destination {
    const Operands& operands;
    Tile tile;

    KILN_INLINE RowBlock block(int index) const {
      const Rows rows = operands.rows(tile, index);
      return {rows.channel, operands.shape_.c, rows.tap.offset(operands.shape_.w_strides)};
    }
    KILN_INLINE Location column(int index) const {
      const int k = tile.column * kTiling.columns + index;
      const i64 offset = (group(tile) * operands.shape_.k + k) * operands.shape_.w_strides.outer +
                         slice(tile.layer) * operands.params_.common.slice_stride;
      return {offset, offset, k < operands.shape_.k};
    }
  };

  KILN_INLINE Operands(const hopper::Params& params, const Shape& shape, u32 buffers, u32 barriers)
      : params_(params), shape_(shape), ring_(buffers, barriers) {}

  KILN_INLINE void init(int consumer_warps) const { ring_.init(consumer_warps); }
  KILN_INLINE TileCounts counts() const {
    constexpr Tiling tiling = kTiling;
    return count_tiles(shape_, tiling, params_.common.slices);
  }
  KILN_INLINE Range steps(const Tile& tile) const {
    constexpr Config config = kConfig;
    return Range{0, config.steps(shape_)}.part(slice(tile.layer), params_.common.slices);
  }
  KILN_INLINE Destination destination(const Tile& tile, const Shape&) const {
    return {*this, tile};
  }

  KILN_INLINE void load(const Tile& tile, int) {
#pragma unroll 1
    for (int step = tile.steps.begin; step < tile.steps.end; ++step, ring_.advance()) {
      const int pixel = step * kDepth;
      const Point<int> point = kForm == Form::kPlanes ? run_start(step) : y_pixel(shape_, pixel);
      ring_.acquire(kStageBytes);
      load_x(tile, pixel, point);
      load_dy(tile, pixel, point);
    }
  }
  KILN_INLINE void drain(int) { ring_.drain(); }

  // wgmma can't transpose TF32.
  KILN_INLINE void transform(const Tile& tile, u32 thread) {
#pragma unroll 1
    for (int step = tile.steps.begin; step < tile.steps.end; ++step, ring_.advance()) {
      char* stage = shared_memory() + (ring_.buffer() - shared_address(shared_memory()));
      ring_.wait_until_full();
#pragma unroll 1
      for (u32 box = thread / 32; box < kStageBytes / kBoxBytes; box += kTiling.transformers)
        transpose_square(stage + box * kBoxBytes, thread % 32);
      ring_.hand_on();
    }
  }

  template <class AccTile, class Issued>
  KILN_INLINE void multiply(AccTile& acc, const Tile& tile, int first_block, Issued issued) {
    const auto start = [&](u32 stage, int step) {
      const u32 x = stage + first_block * kBlockBytes, dy = stage + kBlocks * kBlockBytes;
      if constexpr (kForm == Form::kParts) {
        // x has the parts h m l, and dy l m h. Sliding one along the other gives the six products
        // that reach f32's last bit, the smallest first.
        multiply_boxes<3>(acc, x, dy, step > 0);
        multiply_boxes<2>(acc, x, dy + kBoxBytes, true);
        multiply_boxes<1>(acc, x, dy + 2 * kBoxBytes, true);
      } else {
        multiply_boxes<1>(acc, x, dy, step > 0);
      }
    };
    multiply_stages<kForm == Form::kParts ? kParts : 1>(ring_, tile.steps.size(), start, issued);
  }
  KILN_INLINE void skip(const Tile& tile) { ring_.skip(tile.steps.size()); }

 private:
  static KILN_INLINE int group(const Tile& tile) { return static_cast<u32>(tile.layer) % kGroups; }
  static KILN_INLINE int slice(u32 layer) { return layer / kGroups; }

  KILN_INLINE Rows rows(const Tile& tile, int index) const {
    const u32 block = tile.row * kBlocks + index;
    Point<int> tap = filter_tap<int>(shape_, block / kChannelBlocks);
    const int channel_block = tap.outer == 0 ? block % kChannelBlocks : kChannelBlocks;
    tap.outer = 0;
    return {channel_block * kBlockRows, tap};
  }

  template <int kCount, class AccTile>
  static KILN_INLINE void multiply_boxes(AccTile& acc, u32 x, u32 dy, bool accumulate) {
    wgmma_issue<In, kLayout, kLayout, kCount * kDepth * sizeof(In) / 32>(acc, x, dy, accumulate);
  }

  KILN_INLINE Point<int> run_start(int step) const {
    constexpr Config config = kConfig;
    Point<int> point = unflatten(step, config.steps_per_image(shape_), 1, 1);
    point.at[0] *= kDepth;
    return point;
  }

  // Between the first channels of a block's boxes.
  static KILN_INLINE int box_pitch(int channels) {
    return kForm == Form::kParts ? part_pitch(channels) : kSwizzleBytes / sizeof(In);
  }

  static KILN_INLINE int group_pitch(int channels) {
    return kForm == Form::kParts ? kParts * part_pitch(channels) : channels;
  }

  KILN_INLINE void load_x(const Tile& tile, int pixel, Point<int> corner) const {
    constexpr bool kShared = kTiling.multicast == Multicast::kRows;
    constexpr int kOwn = kShared ? kBlocks / 2 : kBlocks;
#pragma unroll
    for (int axis = 0; axis < kAxes; ++axis) {
      corner.at[axis] = corner.at[axis] * shape_.axes[axis].stride - shape_.axes[axis].pad;
    }
#pragma unroll
    for (int i = 0; i < kOwn * kBoxes; ++i) {
      const int block = (kShared ? blockIdx.x % 2 * kOwn : 0) + i / kBoxes, box = i % kBoxes;
      const auto [in_group, tap] = rows(tile, block);
      const int channel =
          group(tile) * group_pitch(shape_.c) + in_group + box * box_pitch(shape_.c);
      const u32 to = ring_.buffer() + block * kBlockBytes + box * kBoxBytes;
      if constexpr (kForm == Form::kPlanes) {
        load_box<kShared>(to, params_.row_map, ring_.full(), corner.at[0], channel, corner.outer);
      } else if constexpr (kConfig.flat_x) {
        load_box<kShared>(to, params_.row_map, ring_.full(), channel, pixel);
      } else {
        const int offsets[kAxes] = {tap_reach(shape_, 0, tap.at[0]),
                                    tap_reach(shape_, 1, tap.at[1]),
                                    tap_reach(shape_, 2, tap.at[2])};
        load_im2col<kRank, kShared>(to, params_.row_map, ring_.full(), channel, corner, offsets);
      }
    }
  }

  KILN_INLINE void load_dy(const Tile& tile, int pixel, const Point<int>& point) const {
    constexpr bool kShared = kTiling.multicast == Multicast::kColumns;
    constexpr int kOwn = kShared ? kColumnBlocks / 2 : kColumnBlocks;
#pragma unroll
    for (int i = 0; i < kOwn * kBoxes; ++i) {
      const int block = (kShared ? blockIdx.x % 2 * kOwn : 0) + i / kBoxes, box = i % kBoxes;
      const int channel = group(tile) * group_pitch(shape_.k) + tile.column * kTiling.columns +
                          block * kBlockRows +
                          (kForm == Form::kParts ? kParts - 1 - box : box) * box_pitch(shape_.k);
      const u32 to = ring_.buffer() + (kBlocks + block) * kBlockBytes + box * kBoxBytes;
      if constexpr (kForm == Form::kPlanes) {
        load_box<kShared>(to, params_.column_map, ring_.full(), point.at[0], channel, point.outer);
      } else if constexpr (kConfig.flat_y) {
        load_box<kShared>(to, params_.column_map, ring_.full(), channel, pixel);
      } else {
        load_im2col<kRank, kShared>(to, params_.column_map, ring_.full(), channel, point,
                                    {0, 0, 0});
      }
    }
  }

  const hopper::Params& params_;
  const Shape& shape_;
  Stages ring_;
};

template <class Layer>
__global__ void __launch_bounds__(Layer::kConfig.tiling.threads(), Layer::kConfig.tiling.resident)
    kernel(const __grid_constant__ ParamsOf<Layer, hopper::Params> params) {
  run<Layer, Operands<Layer>>(params);
}

}  // namespace kiln::device::wgrad
