#pragma once

#include "device/core/pair.cuh"
#include "device/pipeline/sm90_pipeline.cuh"
#include "device/pipeline/sm90_second_gemm.cuh"
#include "device/store/sm90_cluster_reduce.cuh"

// The Feed of a persistent GEMM whose operands both come by TMA. It schedules the tiles, and has
// multicast, split-K in a cluster, ping-pong consumers and fused pairs.
namespace kiln::device::hopper {

struct Tile {
  int row;
  int column;
  int layer;
  Range steps;
};

// What the matrices are. It is made from (params, shape, buffers, barriers). If the tiling has
// transformers, each of their threads calls transform(tile, thread) too.
template <class O, class Sum>
concept TmaOperands =
    requires(O operands, Tile tile, Shape shape, int index, Sum (&acc)[1][4], void (&issued)()) {
      requires O::kProducers > 0;  // warps
      bool{O::kMayBeEmpty};        // whether a tile can have no steps
      operands.init(index);        // its rings, for that many consumer warps
      TileCounts{operands.counts()};
      Range{operands.steps(tile)};  // its whole reduction, in its own units
      operands.load(tile, index);   // by one thread of that producer warp
      operands.drain(index);
      // From that block of rows on. It calls issued() once its last wgmma has started.
      operands.multiply(acc, tile, index, issued);
      operands.skip(tile);  // the other consumer's
      // Of the convolution that is stored: see TileStore.
      RowBlock{operands.destination(tile, shape).block(index)};
      Location{operands.destination(tile, shape).column(index)};
    };

// Channels run fastest, so that tiles which read the same pixels run at the same time. A layer that
// sums its pixels for a norm lies between passes that run forwards, so its columns run backwards.
// Each kernel then starts on what the last one left in the L2.
template <class Layer>
class Schedule {
  static constexpr Tiling kTiling = Layer::kConfig.tiling;
  static constexpr int kCluster = kTiling.cluster();

 public:
  KILN_INLINE explicit Schedule(TileCounts counts) : counts_(counts.paired(kTiling.multicast)) {}

  static KILN_INLINE int rank() { return blockIdx.x % kCluster; }
  static KILN_INLINE u32 first() { return blockIdx.x / kCluster; }
  static KILN_INLINE u32 after(u32 item) { return item + gridDim.x / kCluster; }
  KILN_INLINE bool has(u32 item) const { return item < static_cast<u32>(counts_.total()); }

  // The second tile of a pair may lie past the edge. It loads zeros and stores nothing.
  template <class Operands>
  KILN_INLINE Tile tile(u32 item, const Operands& operands) const {
    const Point<int> place = unflatten<int>(item, counts_.rows, counts_.columns, counts_.layers);
    Tile tile{place.at[0], place.at[1], place.at[2]};
    if constexpr (kTiling.pixel_rows) tile = Tile(item / counts_.columns, item % counts_.columns);
    if constexpr (sums_pixels<typename Layer::Last>())
      tile.column = counts_.columns - 1 - tile.column;
    if constexpr (kTiling.multicast == Multicast::kColumns) tile.row = 2 * tile.row + rank();
    if constexpr (kTiling.multicast == Multicast::kRows) tile.column = 2 * tile.column + rank();
    tile.steps = operands.steps(tile);
    if constexpr (kTiling.split > 1) tile.steps = tile.steps.part(rank(), kTiling.split);
    return tile;
  }

 private:
  TileCounts counts_;
};

template <class Layer, TmaOperands<Accumulator<typename Layer::In>> Operands>
class TmaGemm {
  using Sum = Accumulator<typename Layer::In>;
  static constexpr Tiling kTiling = Layer::kConfig.tiling;
  static constexpr int kBarriers = kTiling.barrier_offset();
  static constexpr int kFirstProducer = 4 * kTiling.consumers;
  static constexpr int kOperandBarriers = kBarriers + 16 * (1 + kTiling.second_stages);
  static constexpr int kTurnBarrier = 1 + kTiling.consumers;  // after TileStore's
  static_assert(!kTiling.pingpong || (kTiling.consumers == 2 && kTiling.split == 1));
  static_assert(kTiling.split == 1 || kTiling.multicast == Multicast::kNone);
  static_assert(kTiling.multicast != Multicast::kRows || kTiling.tile_blocks() % 2 == 0);
  static_assert(kTiling.multicast != Multicast::kColumns || kTiling.columns % 16 == 0);
  static_assert(kTiling.cluster() <= 8 && kTiling.feed_bytes % kTileAlignment == 0);
  static_assert(kTiling.needed_registers() <= kTiling.consumer_registers());
  static_assert(kTiling.producers == Operands::kProducers + kIsPair<Layer>);

 public:
  static constexpr int kSharedBytes = kTiling.shared_bytes();
  static constexpr Roles kRoles{
      .consumers = kTiling.consumers,
      .consumer_registers = kTiling.rebalances() ? kTiling.consumer_registers() : 0,
      .producer_registers = {kTiling.producer_registers},
      .elected_warps = kTiling.producers,
      .transforms = kTiling.transformers > 0,
      .multicasts = kTiling.multicast != Multicast::kNone,
      .splits = kTiling.split > 1};

  KILN_INLINE TmaGemm(const ParamsOf<Layer, Params>& params, const Shape& first, const Shape& last)
      : params_(params.first()),
        last_params_(params.last()),
        last_shape_(last),
        operands_(params_, first, shared_address(shared_memory()),
                  shared_address(shared_memory()) + kOperandBarriers),
        second_(params_.common, shared_address(shared_memory()) + kBarriers + 16),
        schedule_(operands_.counts()),
        cluster_reduce_({shared_address(shared_memory()) + kBarriers}, schedule_.rank()) {}

  // A prefetch is only a hint to the L2, so it is safe even if the previous kernel is still writing
  // the filter.
  KILN_INLINE void set_up(int warp) const {
    if (warp != kFirstProducer || !elect_one()) return;
    prefetch_map(params_.row_map);
    prefetch_map(params_.column_map);
    const u32 begin = blockIdx.x * params_.prefetch_bytes;
    if (begin < params_.filter_bytes) {
      prefetch_range_to_l2(static_cast<const char*>(params_.common.w) + begin,
                           smaller(params_.prefetch_bytes, params_.filter_bytes - begin));
    }
    constexpr int kConsumerWarps = 4 * kTiling.tile_consumers();
    operands_.init(kConsumerWarps);
    if constexpr (kTiling.split > 1) cluster_reduce_.init();
    if constexpr (kIsPair<Layer>) {
      prefetch_map(last_params_.row_map);
      second_.init(kConsumerWarps);
    }
    publish_barriers();
  }

  template <int>
  KILN_INLINE void produce(int producer) {
#pragma unroll 1
    for (u32 item = schedule_.first(); schedule_.has(item); item = schedule_.after(item)) {
      if (!kIsPair<Layer> || producer < Operands::kProducers) {
        operands_.load(schedule_.tile(item, operands_), producer);
      } else if constexpr (kIsPair<Layer>) {
        second_.load(last_params_.row_map);
      }
    }
    if (producer < Operands::kProducers) operands_.drain(producer);
  }

  KILN_INLINE void transform(u32 thread) {
#pragma unroll 1
    for (u32 item = schedule_.first(); schedule_.has(item); item = schedule_.after(item))
      operands_.transform(schedule_.tile(item, operands_), thread);
  }

  KILN_INLINE void consume(int warp) {
    const int consumer = warp / 4;
    TileStore<typename Layer::Last> store(last_params_.common, last_shape_, consumer,
                                          schedule_.rank());
    Sums acc;
    if constexpr (kIsPair<Layer>) second_.prepare(consumer, last_params_.common);
    int turn = 0;
#pragma unroll 1
    for (u32 item = schedule_.first(); schedule_.has(item); item = schedule_.after(item), ++turn) {
      const Tile tile = schedule_.tile(item, operands_);
      if (kTiling.pingpong && turn % 2 != consumer) {
        operands_.skip(tile);
        continue;
      }
      const auto destination = operands_.destination(tile, last_shape_);
      if constexpr (sums_pixels<typename Layer::Last>()) store.use(slot(tile));
      if constexpr (!kIsPair<Layer>) store.begin_tile(destination);

      // Taking turns puts one consumer's epilogue behind the other's MMAs. It also keeps a
      // consumer from running a whole lap ahead, where a barrier's parity would mislead it.
      if (kTiling.pingpong && turn > 0) sync_named(kTurnBarrier + consumer, 2 * kWarpgroup);
      const auto pass_turn = [&] {
        if (kTiling.pingpong && schedule_.has(schedule_.after(item))) {
          arrive_named(kTurnBarrier + 1 - consumer, 2 * kWarpgroup);
        }
      };
      if (Operands::kMayBeEmpty && tile.steps.size() == 0) {
        pass_turn();
        clear(acc);
      } else {
        __builtin_assume(tile.steps.size() > 0);
        if constexpr (kTiling.run > 0) {
          multiply_in_runs(acc, tile, consumer, pass_turn);
        } else {
          multiply(acc, tile, consumer, pass_turn);
        }
      }

      if constexpr (kIsPair<Layer>) {
        second_.run(acc, consumer, store, [&](int row) {
          return operands_.destination({row, tile.column}, last_shape_);
        });
      } else if constexpr (kTiling.split > 1) {
        Accumulators<kTiling.blocks, kTiling.own_columns(), Sum> total;
        cluster_reduce_(acc, total, consumer);
        store(total, destination);
        return;  // a split grid has one tile for each cluster
      } else {
        store(acc, destination);
      }
    }
  }

 private:
  using Sums = Accumulators<kTiling.blocks, kTiling.columns, Sum>;

  // Where statistics are for each image, no tile holds two.
  KILN_INLINE Slot slot(const Tile& tile) const {
    const TileCounts counts = operands_.counts();
    return Slot(last_params_.common.slots,
                sums_each_image<typename Layer::Last>() ? last_shape_.extents.batch : 1,
                counts.columns, tile.column, counts.layers * kTiling.split,
                tile.layer * kTiling.split + schedule_.rank() % kTiling.split);
  }

  template <class Issued>
  KILN_INLINE void multiply(Sums& acc, const Tile& tile, int consumer, Issued issued) {
    // The first wgmma ignores their values, but ptxas would keep them all through the epilogue.
    // That spills if the epilogue is long, or can also be reached from an empty tile, or has
    // its values in other registers, as it does for integer sums.
    constexpr bool kClears = Operands::kMayBeEmpty || kSame<Sum, int> ||
                             Layer::Last::kEpilogue.activation > Activation::kLeakyRelu ||
                             kHasStatistics<typename Layer::Last> || kHasChannelNorm<Layer> ||
                             kHasDerivative<Layer> || Layer::kEpilogue.amax;
    if constexpr (kClears) {
      clear(acc);
      pin(acc);
    } else {
      clear_for_old_ptxas(acc);
    }
    operands_.multiply(acc, tile, kTiling.pingpong ? 0 : consumer * kTiling.blocks, issued);
    pin(acc);
  }

  // wgmma truncates, so its error grows in step with a sum's length. Adding short runs on ordinary
  // cores keeps the error that of rounding. The consumers' first runs differ in length, so that one
  // has MMAs in flight while another adds.
  template <class Issued>
  KILN_INLINE void multiply_in_runs(Sums& total, Tile tile, int consumer, Issued issued) {
    constexpr int kEach = kTiling.columns / 2;
    const int end = tile.steps.end;
    clear(total);
    int length = kTiling.run - (kTiling.pingpong ? 0 : consumer * kTiling.run / kTiling.consumers);
#pragma unroll 1
    for (int begin = tile.steps.begin; begin < end; begin += length, length = kTiling.run) {
      tile.steps = {begin, smaller(begin + length, end)};
      __builtin_assume(tile.steps.size() > 0);
      Sums acc;
      multiply(acc, tile, consumer, [&] {
        if (tile.steps.end == end) issued();
      });
#pragma unroll
      for (int i = 0; i < kTiling.accumulators(); ++i)
        total[i / kEach][i % kEach] += acc[i / kEach][i % kEach];
    }
  }

  const Params& params_;
  const Params& last_params_;
  const Shape& last_shape_;
  Operands operands_;
  Choose<kIsPair<Layer>, SecondGemm<Layer>, NoSecondGemm> second_;
  Schedule<Layer> schedule_;
  ClusterReduce<kTiling> cluster_reduce_;
};

// The shapes live outside the pipeline: an object that points into itself stays in local memory.
template <class Layer, class Operands>
KILN_INLINE void run(const ParamsOf<Layer, Params>& params) {
  const Shape first = resolve<Layer>(params.first().common.extents);
  if constexpr (kIsPair<Layer>) {
    run_pipeline(TmaGemm<Layer, Operands>(
        params, first, resolve<typename Layer::Last>(params.last().common.extents)));
  } else {
    run_pipeline(TmaGemm<Layer, Operands>(params, first, first));
  }
}

}  // namespace kiln::device::hopper
