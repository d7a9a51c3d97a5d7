#pragma once

#include "device/core/sm90_barrier.cuh"
#include "device/mma/sm90_wgmma.cuh"
#include "device/store/epilogue.cuh"
#include "device/store/sm90_tile_amax.cuh"
#include "device/store/sm90_tile_derivative.cuh"
#include "device/store/sm90_tile_moments.cuh"
#include "device/store/sm90_tile_norm.cuh"

namespace kiln::device::hopper {

// Where a block of 64 rows goes: a run of the output's channel axis, or with pixel_rows of a plane.
struct RowBlock {
  int channel;   // the first
  int channels;  // the axis's size; rows past it are dropped
  i64 offset;    // on the output's other axes
  i64 z_offset = offset;
};

// One consumer's way from accumulators to global memory. A thread holds a few channels of many
// pixels, and memory wants the opposite, so the tile is transposed in shared memory a piece at a
// time. Pieces alternate between two buffers, which takes one barrier for each. A residual
// comes in by the same way, through as many buffers as there is room for. A channel norm or a
// derivative has a buffer for each block, and stages the whole tile.
//
// A Destination has `RowBlock block(int)` and `Location column(int)`, both counted within the tile.
// Ordinary stores let it put each column anywhere, or nowhere. Both functions are inlined dozens of
// times before anything is simplified, so a Destination reads the Shape beforehand. That saves up
// to half of the compile time. With pixel_rows it also has `int channel(int)`, of a column.
template <class Layer>
class TileStore {
  using Out = typename Layer::Out;
  using Real = RealOf<Out>;
  using Terms = typename Epilogue<Layer>::Terms;
  static constexpr Tiling kTiling = Layer::kConfig.tiling;
  static constexpr int kBlocks = kTiling.blocks;
  static constexpr int kColumns = kTiling.own_columns();
  static constexpr int kPiece = kTiling.piece;
  static constexpr int kVector = kTiling.store_vector;
  static constexpr int kThreadsPerColumn = kBlockRows / kVector;
  static constexpr int kColumnsPerPass = kWarpgroup / kThreadsPerColumn;
  // In a channels-first output, neighbouring threads take neighbouring pixels.
  static constexpr bool kAlongPixels = kVector == 1 &&
                                       Layer::kShape.pass != Pass::kBackwardFilter &&
                                       Layer::kShape.dest_strides().spatial[0] == 1;
  using AccTile = Accumulators<kBlocks, kColumns, Real>;
  static constexpr bool kPacks = kTiling.packs();
  static_assert(kPacks ? kVector * sizeof(Out) == 16 : kVector == 1 || kVector == 4);
  static_assert(kPiece % (kVector == 16 ? 32 : 16) == 0);
  static_assert(kVector == 8 ||
                !(kHasStatistics<Layer> || kHasChannelNorm<Layer> || kHasDerivative<Layer>));

 public:
  KILN_INLINE TileStore(const device::Params& params, const Shape& shape, int consumer, int rank)
      : params_(params),
        epilogue_(params),
        out_stride_(kTiling.pixel_rows ? 1 : shape.dest_strides().channel),
        z_stride_(kTiling.pixel_rows ? 1 : shape.extents.z_strides.channel),
        consumer_(consumer),
        first_column_(kTiling.split > 1 ? rank * kColumns : 0) {}

  // For the statistics or the sums of the tiles from now on.
  KILN_INLINE void use(const Slot& slot) { slot_ = slot; }

  // Starts the loads that the epilogue needs, so that the main loop hides them.
  template <class Destination>
  KILN_INLINE void begin_tile(const Destination& to) {
    if constexpr (Layer::kEpilogue.residual) {
      if (epilogue_.reads_z()) prefetch_z(to);
    }
    if constexpr (!kTiling.pixel_rows) load_terms_of_rows(to);
    if constexpr (prefetches_for_derivative<Layer>()) {
#pragma unroll 1
      for (int i = thread(); i < kBlocks * kColumns; i += kWarpgroup)
        TileDerivative<Layer>::prefetch(params_, locate(to, i % kBlocks, 0, i / kBlocks));
    }
  }

  template <class Destination>
  KILN_INLINE void operator()(AccTile& acc, const Destination& to) {
    thread_ = opaque(threadIdx.x);
    if constexpr (kTiling.pixel_rows) {
      apply_terms_of_columns(acc, to);
    } else {
      apply_terms_of_rows(acc);
    }
    if constexpr (kPacks) {
      if (epilogue_.reads_z()) add_z<0>(acc, to);
    }
    if constexpr (kHasChannelNorm<Layer>) {
      store_normalized(acc, to);
    } else if constexpr (kHasDerivative<Layer>) {
      store_through_derivative(acc, to);
    } else {
      store_pieces(acc, to);
    }
  }

  template <class Destination>
    requires kSame<Real, float>
  KILN_INLINE void operator()(const Accumulators<kBlocks, kColumns, int>& sums,
                              const Destination& to) {
    constexpr int kEach = kColumns / 2;
    AccTile acc;
#pragma unroll
    for (int i = 0; i < kBlocks * kEach; ++i)
      acc[i / kEach][i % kEach] = sums[i / kEach][i % kEach];
    (*this)(acc, to);
  }

 private:
  static constexpr int kPieces = kTiling.pieces();
  static constexpr int kBuffers = kTiling.buffers;
  static constexpr int kZAhead = smaller(+kPieces, +kBuffers);

  KILN_INLINE int thread() const { return thread_ % kWarpgroup; }
  KILN_INLINE int first_block() const { return kTiling.pingpong ? 0 : consumer_ * kBlocks; }
  KILN_INLINE void sync() const { sync_named(1 + consumer_, kWarpgroup); }
  KILN_INLINE char* staging(int buffer) const {
    constexpr int kOffset = kTiling.staging_offset(), kBytes = kTiling.piece_bytes();
    return shared_memory() + kOffset + (kBuffers * consumer_ + buffer) * kBytes;
  }

  template <class Destination>
  KILN_INLINE void load_terms_of_rows(const Destination& to) {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const RowBlock rows = to.block(first_block() + block);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        terms_[block][half] = epilogue_.terms(
            smaller(rows.channel + accumulator_row(thread(), half), rows.channels - 1));
      }
    }
  }

  KILN_INLINE void apply_terms_of_rows(AccTile& acc) const {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const Terms low = terms_[block][0], high = terms_[block][1];
#pragma unroll
      for (int i = 0; i < kColumns / 2; ++i)
        acc[block][i] = (i / 2 % 2 == 0 ? low : high)(acc[block][i]);
    }
  }

  // A thread has too many columns to keep their terms through the main loop.
  template <class Destination>
  KILN_INLINE void apply_terms_of_columns(AccTile& acc, const Destination& to) const {
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) {
      const Terms terms =
          epilogue_.terms(to.channel(first_column_ + i / 2 * 8 + thread() % 4 * 2 + i % 2));
#pragma unroll
      for (int row = 0; row < 2 * kBlocks; ++row) {
        auto& value = acc[row / 2][i / 2 * 4 + row % 2 * 2 + i % 2];
        value = terms(value);
      }
    }
  }

  template <class Destination>
  KILN_INLINE Location locate(const Destination& to, int column) const {
    Location location = to.column(first_column_ + column);
    location.valid &= column < kColumns && first_column_ + column < kTiling.columns;
    return location;
  }

  template <class Destination>
  KILN_INLINE Location locate(const Destination& to, int block, int row, int column) const {
    const RowBlock rows = to.block(first_block() + block);
    const int channel = rows.channel + row;
    return locate(to, column) + Location{rows.offset + channel * out_stride_,
                                         rows.z_offset + channel * z_stride_,
                                         channel < rows.channels};
  }

  // In a packed piece, each thread moves one chunk in each pass from `column` on.
  KILN_INLINE int own_row() const { return thread() % kThreadsPerColumn * kVector; }
  KILN_INLINE int own_column() const { return thread() / kThreadsPerColumn; }
  KILN_INLINE Bits<16>* own_chunk(char* piece, int column) const {
    return reinterpret_cast<Bits<16>*>(
        piece + (column * kBlockRows * int{sizeof(Out)} +
                 packed_offset<sizeof(Out)>(own_column(), thread() % kThreadsPerColumn)));
  }

  template <class Destination>
  KILN_INLINE void store_pieces(const AccTile& acc, const Destination& to) {
    [[maybe_unused]] BlockMoments<Out> moments[kBlocks];
#pragma unroll
    for (int i = 0; i < kPieces; ++i, buffer_ ^= 1) {
      const int block = i % kBlocks, first = i / kBlocks * kPiece;
      if constexpr (kPacks) {
        store_packed(acc[block], to, block, first);
      } else {
        store_through_floats(acc[block], to, block, first);
      }
      if constexpr (kHasStatistics<Layer>) gather(moments[block], to, block, first);
    }
    // The next tile's z may overwrite only what its own thread has read.
    if constexpr (kHasStatistics<Layer> && Layer::kEpilogue.residual) sync();
  }

  template <class Destination>
  KILN_INLINE void gather(BlockMoments<Out>& moments, const Destination& to, int block,
                          int first) const {
    if (first == 0) {
      const RowBlock rows = to.block(first_block() + block);
      const int channel = rows.channel + BlockMoments<Out>::row(thread());
      auto* slots = static_cast<Moments<float>*>(params_.moments);
      moments.begin(slot_.exists && channel < rows.channels
                        ? slots + (i64{slot_.index} * rows.channels + channel)
                        : nullptr,
                    slot_.is_fresh);
    }
#pragma unroll 1
    for (int column = 0; column < smaller(+kPiece, kColumns - first); column += 32) {
      moments.add(staging(buffer_) + column * kSwizzleBytes,
                  __ballot_sync(~0U, locate(to, first + column + thread() % 32).valid), thread());
    }
    if (first + kPiece >= kColumns) moments.end();
  }

  template <class Destination>
  KILN_INLINE void store_normalized(const AccTile& acc, const Destination& to) const {
    constexpr int kThreads = kTiling.tile_consumers() * kWarpgroup;
    const int barrier = 1 + (kTiling.pingpong ? consumer_ : kTiling.consumers);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) stage(staging(block), acc[block], to, block, 0);
    const TileNorm<Layer> norm(params_, thread_ % kThreads);
    sync_named(barrier, kThreads);
    norm.store(staging(-first_block()), [&](int column) { return locate(to, column); });
    sync_named(barrier, kThreads);
  }

  template <class Destination>
  KILN_INLINE void store_through_derivative(const AccTile& acc, const Destination& to) const {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) stage(staging(block), acc[block], to, block, 0);
    sync();
    const TileDerivative<Layer> derivative(params_, slot_, thread());
    const auto first_channel = [&](int block) { return to.block(first_block() + block).channel; };
#pragma unroll 1
    for (int block = 0; block < kBlocks; ++block) {
      derivative.store(staging(block), first_channel(block),
                       [&](int column) { return locate(to, block, thread() % 8 * 8, column); });
    }
    sync();
    if constexpr (Layer::kDerivative.sums()) {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block)
        derivative.add_to_slot(staging(block), first_channel(block));
      sync();
    }
  }

  template <class Destination>
  KILN_INLINE void stage(char* piece, const float (&acc)[kColumns / 2], const Destination& to,
                         int block, int first) const {
    const int end = smaller(first + kPiece, +kColumns);
    if constexpr (Layer::kEpilogue.amax) {
      TileAmax<kPiece> amax(thread(), [&](int column) { return locate(to, first + column).valid; });
      write_packed<Out>(piece, thread(), first, end, [&](int i) {
        return epilogue_.divide(amax.add(i - first / 2, epilogue_.activate(acc[i])));
      });
      const RowBlock rows = to.block(first_block() + block);
      const u32 largest = amax.of_warp(rows.channels - rows.channel);
      if (thread() % 32 == 0) epilogue_.raise_amax(largest);
      __syncwarp();
    } else {
      write_packed<Out>(piece, thread(), first, end,
                        [&](int i) { return epilogue_.divide(epilogue_.activate(acc[i])); });
    }
  }

  template <class Destination>
  KILN_INLINE void store_packed(const float (&acc)[kColumns / 2], const Destination& to, int block,
                                int first) const {
    char* piece = staging(buffer_);
    stage(piece, acc, to, block, first);
    sync();
    Bits<16> chunks[kPiece / kColumnsPerPass];
#pragma unroll
    for (int column = 0; column < kPiece; column += kColumnsPerPass) {
      if (first + column < kColumns) chunks[column / kColumnsPerPass] = *own_chunk(piece, column);
    }
#pragma unroll
    for (int column = 0; column < kPiece; column += kColumnsPerPass) {
      if (first + column >= kColumns) continue;
      const Location location = locate(to, block, own_row(), first + column + own_column());
      const Bits<16>& chunk = chunks[column / kColumnsPerPass];
      store_if(location.valid, epilogue_.out() + location.out,
               sizeof(Out) == 1 ? deinterleave(chunk) : chunk);
    }
  }

  // As much of z as has room goes to shared memory, and the rest to the L2.
  template <class Destination>
  KILN_INLINE void prefetch_z(const Destination& to) const {
    if constexpr (kPacks) fetch_z(to, 0);
    constexpr int kFetched = kPacks ? kZAhead / kBlocks * kPiece : 0;
#pragma unroll 1
    for (int i = kBlocks * kFetched + thread(); i < kBlocks * kColumns; i += kWarpgroup) {
      const Location location = locate(to, i % kBlocks, 0, i / kBlocks);
      if (location.valid) prefetch_to_l2(epilogue_.z() + location.z);
    }
  }

  // The packed route backwards, so that the result is rounded only once, from piece kFirst on. Each
  // warp reads only the bytes that its stmatrix will write, so no barrier need follow. CUDA 12.4
  // wouldn't unroll a loop that had the fetches in it.
  template <int kFirst, class Destination>
  KILN_INLINE void add_z(AccTile& acc, const Destination& to) const {
    constexpr int kEnd = smaller(kFirst + kZAhead, +kPieces);
    if constexpr (kFirst > 0 || !Layer::kEpilogue.residual) {
      sync();
      fetch_z(to, kFirst);
    }
    wait_copies<0>();
    if constexpr (sizeof(Out) == 1) interleave_z(kEnd - kFirst);
    sync();
#pragma unroll
    for (int i = kFirst; i < kEnd; ++i) {
      const int first = i / kBlocks * kPiece;
#pragma unroll
      for (int column = 0; column < kPiece; column += kColumnsPerPass) {
        if (first + column >= kColumns) continue;
        const Vector<u32, 4> fragment = load_matrices<true>(
            staging(i - kFirst) + fragment_offset<sizeof(Out)>(thread(), column));
#pragma unroll
        for (int j = 0; j < kVector; ++j) {
          const int at = (first + column) / 2 + j;
          if (at >= kColumns / 2) continue;
          float& value = acc[i % kBlocks][at];
          value = epilogue_.add_z(value, fragment_element<Out>(fragment, j));
        }
      }
    }
    if constexpr (kEnd < kPieces) add_z<kEnd>(acc, to);
  }

  // Of as many pieces from `first` on as there are buffers.
  template <class Destination>
  KILN_INLINE void fetch_z(const Destination& to, int first) const {
#pragma unroll 1
    for (u32 piece = first; piece < smaller(first + kZAhead, +kPieces); ++piece) {
#pragma unroll(Layer::kEpilogue.residual ? 4 : 1)
      for (int column = 0; column < kPiece; column += kColumnsPerPass) {
        const Location location = locate(to, piece % kBlocks, own_row(),
                                         piece / kBlocks * kPiece + column + own_column());
        if (location.valid)
          copy_async<16>(own_chunk(staging(piece - first), column), epilogue_.z() + location.z,
                         true);
      }
    }
    commit_copies();
  }

  // Each thread reorders the chunks that it fetched itself.
  KILN_INLINE void interleave_z(int pieces) const {
#pragma unroll 2
    for (int column = 0; column < pieces * kPiece; column += kColumnsPerPass) {
      Bits<16>* chunk = own_chunk(staging(0), column);
      *chunk = interleave(*chunk);
    }
  }

  // For f32 results, any strides, and activations too long to unroll over every accumulator.
  template <class Destination>
  KILN_INLINE void store_through_floats(const Real (&acc)[kColumns / 2], const Destination& to,
                                        int block, int first) const {
    auto* piece = reinterpret_cast<Real(*)[Tiling::kStagedFloats]>(staging(buffer_));
#pragma unroll
    for (int i = 0; i < kPiece / 2; ++i) {
      if (first / 2 + i >= kColumns / 2) continue;
      piece[i / 4 * 8 + thread() % 4 * 2 + i % 2][accumulator_row(thread(), i / 2 % 2)] =
          acc[first / 2 + i];
    }
    sync();
    if constexpr (kAlongPixels) {
      store_along_pixels(piece[thread() % kPiece], to, block, first + thread() % kPiece);
    } else {
      const int row = own_row();
#pragma unroll(Layer::kEpilogue.raw ? 4 : 1)
      for (int pass = 0; pass < smaller(+kPiece, kColumns - first); pass += kColumnsPerPass) {
        const int column = pass + own_column();
        const auto values = *reinterpret_cast<const Vector<Real, kVector>*>(&piece[column][row]);
        const Location location = locate(to, block, row, first + column);
        if (location.valid) epilogue_.finish(values, location);
      }
    }
  }

  // A thread keeps one pixel. It reads four channels at a time, which has no bank conflicts.
  template <class Destination>
  KILN_INLINE void store_along_pixels(const Real* staged, const Destination& to, int block,
                                      int column) const {
    using Z = typename Epilogue<Layer>::Z;
    const RowBlock rows = to.block(first_block() + block);
    const Location top = locate(to, block, 0, column);
    const int count = top.valid ? rows.channels - rows.channel : 0;
#pragma unroll 1
    for (int row = thread() / kPiece * 4; row < kBlockRows; row += kWarpgroup / kPiece * 4) {
      const auto four = *reinterpret_cast<const Vector<Real, 4>*>(staged + row);
      Vector<Real, 1> values[] = {{four[0]}, {four[1]}, {four[2]}, {four[3]}};
      epilogue_.finish(
          values,
          [&](int i) { return Z{row + i < count, epilogue_.z() + top.z + (row + i) * z_stride_}; },
          [&](int i, const Vector<Real, 1>& result) {
            store_if(row + i < count, epilogue_.out() + top.out + (row + i) * out_stride_,
                     narrowed<Out>(result));
          });
    }
  }

  const device::Params& params_;
  Epilogue<Layer> epilogue_;
  i64 out_stride_;
  i64 z_stride_;
  int consumer_;
  int first_column_;
  int buffer_ = 0;
  u32 thread_ = threadIdx.x;
  Terms terms_[kBlocks][2];
  Slot slot_;
};

}  // namespace kiln::device::hopper
