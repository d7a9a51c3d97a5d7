#pragma once

#include "conv/gemm_nchw/sm90_wgrad_transpose/producer.cuh"
#include "device/load/direct_sum.cuh"
#include "device/pipeline/sm90_pipeline.cuh"
#include "device/store/epilogue.cuh"

// The filter gradient of 16-bit channels-first tensors, transposed to channels-last on their way to
// shared memory. Rows are dy's channels, columns are x's at each tap, and the reduction runs over
// positions, straight through rows and images.
namespace kiln::device::turned {

using namespace hopper;

template <class Layer>
class Consumer {
  static constexpr Config kConfig = Layer::kConfig;
  static constexpr int kColumns = kConfig.blocks * kBlockRows;
  static constexpr int kThreads = kConfig.consumers * kWarpgroup;
  static constexpr int kColumnBlocks = kConfig.column_blocks();
  static constexpr int kBlockPitch = kConfig.block_pitch(), kAccPitch = kConfig.acc_pitch();

 public:
  KILN_INLINE Consumer(const device::Params& params, const Shape& shape,
                       const FilterTile<Layer>& tile)
      : params_(params), shape_(shape), tile_(tile), index_(warp_index() / 4) {}

  template <class Ring>
  KILN_INLINE void multiply(Ring& ring, const Streams<Layer>& streams) {
    constexpr OperandLayout kDy = OperandLayout::down_rows(kDepth);
    constexpr OperandLayout kX =
        OperandLayout::down_rows(kConfig.shifts ? Layer::kShape.axes[0].dilation : kDepth);
    constexpr int kRingOffset = kConfig.ring_offset(), kRingRows = kConfig.ring_rows();
    constexpr int kXOffset = kConfig.dy_streams() * kChunkBytes;
    int ring_row = kConfig.splits_taps ? tile_.start_of(index_) - tile_.start_of(0) : 0;

    const auto start = [&](u32 buffer, int stage) {
      // In the producer, the fence would wait for its loads.
      fence_proxy_async();
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < kDepth / kStep; ++step) {
        const u32 rows = buffer + step * kDy.step_bytes();
        const u32 dy = rows + (kConfig.splits_taps ? 0 : index_ * kChunkBytes);
        const u32 x = kConfig.shifts
                          ? shared_address(shared_memory()) + kRingOffset + ring_row * kSwizzleBytes
                          : rows + kXOffset;
        Wgmma<kColumns>::template start<typename Layer::In, true, true>(
            acc_[0], descriptor(kDy.low_word(dy), kDy.high_word()),
            descriptor(kX.low_word(x), kX.high_word()), stage > 0 || step > 0);
        ring_row += ring_row + kStep < kRingRows ? kStep : kStep - kRingRows;
      }
      wgmma_commit();
      streams.prefetch_after(stage);
    };
    clear_for_old_ptxas(acc_);
    multiply_stages(ring, streams.stages().size(), start, [] {});
    pin(acc_);
  }

  // Through shared memory, half of the rows at a time, so that lanes follow the output's order.
  KILN_INLINE void store(const Range& stages) const {
    auto* staged = reinterpret_cast<float (*)[kAccPitch]>(shared_memory() + kBarrierBytes);
    float* own = &staged[threadIdx.x % kWarpgroup / 4]
                        [index_ * kConfig.blocks * kBlockPitch + lane_index() % 4 * 2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      sync_named(1, kThreads);
#pragma unroll
      for (int i = 0; i < kColumns / 8; ++i) {
        *reinterpret_cast<Vector<float, 2>*>(own + i / 8 * kBlockPitch + i % 8 * 8) = {
            acc_[0][4 * i + 2 * half], acc_[0][4 * i + 2 * half + 1]};
      }
      sync_named(1, kThreads);
      write(staged, half, stages);
    }
  }

 private:
  // An item is half of the staged rows of one column.
  KILN_INLINE void write(float (*staged)[kAccPitch], int half, const Range& stages) const {
    constexpr int kAllColumns = kConfig.consumers * kColumns, kWidth = kColumnBlocks * kBlockRows;
    constexpr bool kTapsInner = Layer::kShape.w_strides.channel != 1;
    const Epilogue<Layer> epilogue(params_);
    const Strides strides = shape_.w_strides;
#pragma unroll 1
    for (u32 item = threadIdx.x; item < 2 * kAllColumns; item += kThreads) {
      const int stream = item % kAllColumns / kWidth, element = item % kWidth;
      const int index = kTapsInner ? element % kColumnBlocks : element / kBlockRows;
      const int column = kTapsInner ? element / kColumnBlocks : element % kBlockRows;
      Block block = tile_.x(index);
      const int c = block.channels.first + column;
      if (!block.exists || c < block.channels.own || c >= shape_.c) continue;
#pragma unroll
      for (int axis = 0; axis < kAxes; ++axis) {
        if (shape_.flip) block.tap.at[axis] = shape_.axes[axis].filter - 1 - block.tap.at[axis];
      }

      const int first_row = item / kAllColumns * (kStagedRows / 2);
      const Channels rows = tile_.dy(stream);
      const int first_k = rows.first + 2 * first_row + 8 * half;
      const i64 first = blockIdx.y * params_.slice_stride + block.tap.offset(strides) +
                        c * strides.channel + (tile_.group() * shape_.k + first_k) * strides.outer;
      float* acc = &staged[first_row][(stream * kColumnBlocks + index) * kBlockPitch + column];
      // dy's padding carries an infinity or a NaN in x to every row of taps that never meet it.
      if (acc[0] != acc[0]) {
#pragma unroll 1
        for (int row = 0; row < kStagedRows / 2 && first_k + down(row) < shape_.k; ++row) {
          block.tap.outer = tile_.group() * shape_.k + first_k + down(row);
          acc[row * kAccPitch] = sum_alone(block.tap, c, stages);
        }
      }
#pragma unroll
      for (int row = 0; row < kStagedRows / 2; ++row) {
        const i64 offset = first + down(row) * strides.outer;
        const float sum = acc[row * kAccPitch];
        if (first_k + down(row) >= rows.own && first_k + down(row) < shape_.k)
          epilogue.store(sum, 0, {offset, offset});
      }
    }
  }

  // Staged rows are eight of every 16.
  static KILN_INLINE int down(int row) { return row / 8 * 16 + row % 8; }

  // One of this CTA's sums, slowly, from its own terms.
  KILN_INLINE float sum_alone(const Point<int>& tap, int c, const Range& stages) const {
    const Extents& extents = shape_.extents;
    WgradSum<Layer> sum(params_, shape_, tap, c);
#pragma unroll 1
    for (int index = stages.begin * kDepth; index < stages.end * kDepth && !sum.is_nan(); ++index) {
      const Point<int> pixel = unflatten(index, kConfig.pitch[0], kConfig.pitch[1], extents.y[2]);
      if (pixel.at[0] < extents.y[0] && pixel.at[1] < extents.y[1] && pixel.outer < extents.batch)
        sum.add(pixel);
    }
    return sum.value();
  }

  const device::Params& params_;
  const Shape& shape_;
  const FilterTile<Layer>& tile_;
  int index_;
  Accumulators<1, kColumns> acc_;
};

template <class Layer>
class Wgrad {
  static constexpr Config kConfig = Layer::kConfig;
  static_assert(kTransposes<typename Layer::In>);
  static_assert(!kConfig.shifts ||
                (Layer::kShape.axes[0].stride == 1 && Layer::kShape.axes[1].stride == 1));

 public:
  static constexpr int kSharedBytes = kConfig.shared_bytes();
  static constexpr Roles kRoles{.consumers = kConfig.consumers};

  KILN_INLINE Wgrad(const device::Params& params, const Shape& shape, const FilterTile<Layer>& tile,
                    const Streams<Layer>& streams)
      : params_(params),
        shape_(shape),
        tile_(tile),
        streams_(streams),
        ring_(shared_address(shared_memory()) + kBarrierBytes, shared_address(shared_memory())) {}

  KILN_INLINE void set_up(int) const {
    if (threadIdx.x == 0) ring_.init(4 * kConfig.consumers, 4);
  }

  template <int>
  KILN_INLINE void produce(int) {
    Producer<Layer>(streams_).run(ring_);
  }

  KILN_INLINE void consume(int) {
    Consumer<Layer> consumer(params_, shape_, tile_);
    consumer.multiply(ring_, streams_);
    consumer.store(streams_.stages());
  }

 private:
  const device::Params& params_;
  const Shape& shape_;
  const FilterTile<Layer>& tile_;
  const Streams<Layer>& streams_;
  Ring<kConfig.stages, kConfig.stage_bytes()> ring_;
};

template <class Layer>
__global__ void __launch_bounds__(Layer::kConfig.threads(), 1)
    kernel(const __grid_constant__ device::Params params) {
  constexpr Config kConfig = Layer::kConfig;
  const Shape shape = resolve<Layer>(params.extents);
  const FilterTile<Layer> tile(shape);
  const Range stages =
      Range{0, static_cast<int>(count_stages(shape, kConfig))}.part(blockIdx.y, params.slices);
  const Streams<Layer> streams(params, shape, tile, stages);
  run_pipeline(Wgrad<Layer>(params, shape, tile, streams));
}

}  // namespace kiln::device::turned
