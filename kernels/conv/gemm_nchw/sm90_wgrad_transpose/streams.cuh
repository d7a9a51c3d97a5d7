#pragma once

#include "conv/gemm_nchw/sm90_wgrad_transpose/tile.cuh"
#include "device/core/params.h"
#include "device/core/ptx.cuh"

namespace kiln::device::turned {

// Where a CTA's streams lie in the tensors. dy's come first.
template <class Layer>
class Streams {
  using T = typename Layer::In;
  static constexpr Config kConfig = Layer::kConfig;
  static constexpr int kDyStreams = kConfig.dy_streams(), kStreams = kConfig.streams();

 public:
  // A row of a stream. One outside the tensor lies at the nearest inside, whose line its neighbours
  // need anyway.
  struct Row {
    const T* first;
    i64 channel_stride;
    int channels;
    bool valid;
  };

  KILN_INLINE Streams(const Params& params, const Shape& shape, const FilterTile<Layer>& tile,
                      const Range& stages)
      : params_(params), shape_(shape), tile_(tile), stages_(stages) {}

  KILN_INLINE const Range& stages() const { return stages_; }

  // The iterations before the first stage fill only the halo of a shifted stream.
  KILN_INLINE Row row(int stream, int stage, int row) const {
    const Extents& extents = shape_.extents;
    if (stream < kDyStreams) {
      return locate(params_.y, extents.y, extents.y_strides, shape_.k, tile_.dy(stream),
                    position(larger(stage, stages_.begin) * kDepth + row));
    }
    const Block block = tile_.x(stream - kDyStreams);
    Point<int> point =
        position((stage + kConfig.lead) * kDepth + (kConfig.shifts ? tile_.start_of(0) : 0) + row);
#pragma unroll
    for (int axis = 0; axis < kAxes; ++axis) {
      const Axis& window = shape_.axes[axis];
      const int tap = kConfig.shifts && axis < 2 ? 0 : block.tap.at[axis];
      point.at[axis] = point.at[axis] * window.stride - window.pad + tap * window.dilation;
    }
    return locate(params_.x, extents.x, extents.x_strides, shape_.c, block.channels, point);
  }

  // The producer waits for all its loads at once, so one trip to DRAM would hold up a stage. The
  // CTAs that share a stream alternate in bringing it to the L2, with two warps of consumers.
  KILN_INLINE void prefetch_after(int multiplied) const {
    constexpr int kAhead = kConfig.stages + 2;
    const int stage = stages_.begin + multiplied + kAhead, warp = warp_index();
    if (stage >= stages_.end) return;
#pragma unroll
    for (int stream = 0; stream < kStreams; ++stream) {
      if (warp / 2 != stream % (2 * kConfig.consumers) ||
          !tile_.prefetches(stream < kDyStreams, stage))
        continue;
      const Row last = row(stream, stage, kDepth - 1);
      const int channel = warp % 2 * 32 + lane_index();
      if (channel < last.channels) prefetch_to_l2(last.first + channel * last.channel_stride);
    }
  }

 private:
  KILN_INLINE Point<int> position(int index) const {
    return unflatten(index, kConfig.pitch[0], kConfig.pitch[1], shape_.extents.y[2]);
  }

  KILN_INLINE Row locate(const void* tensor, const Extent (&sizes)[kAxes], const Strides& strides,
                         int count, const Channels& channels, Point<int> point) const {
    bool valid = point.outer < shape_.extents.batch;
    point.outer = smaller<int>(point.outer, shape_.extents.batch - 1);
#pragma unroll
    for (int axis = 0; axis < kAxes; ++axis) {
      const int inside = larger(0, smaller<int>(point.at[axis], sizes[axis] - 1));
      valid &= inside == point.at[axis];
      point.at[axis] = inside;
    }
    const int first = tile_.group() * count + channels.first;
    return {static_cast<const T*>(tensor) + point.offset(strides) + first * strides.channel,
            strides.channel, count, valid};
  }

  const Params& params_;
  const Shape& shape_;
  const FilterTile<Layer>& tile_;
  Range stages_;
};

}  // namespace kiln::device::turned
