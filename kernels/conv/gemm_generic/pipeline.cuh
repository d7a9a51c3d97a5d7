#pragma once

#include "conv/gemm_generic/loader.cuh"
#include "conv/gemm_generic/sm90_cluster_sum.cuh"
#include "device/core/pair.cuh"

// An implicit GEMM for any pass, groups, strides and alignment, on any GPU: one tile for each CTA,
// fed by cp.async. The arithmetic is up to a Math:
//
//   void accumulate(a, b, load) one stage's MMA, from two SharedTiles; calls
//                               load(part, parts) for each part, where it best hides the loads
//   void for_each(visit)        visit(row, column, sum) for each sum that the thread holds
namespace kiln::device::tiled {

// One tile of one convolution.
template <class Layer, class Math>
class GemmTile {
  using In = typename Layer::In;
  using Sum = Accumulator<In>;
  using Matrices = Choose<Layer::kShape.pass == Pass::kBackwardFilter, WgradMatrices<Layer>,
                          FpropMatrices<Layer>>;
  static constexpr Config kConfig = Layer::kConfig;
  static constexpr int kThreads = kConfig.threads();
  // Results are staged in lines along the output's contiguous axis.
  static constexpr int kLines = kConfig.store_along_rows ? kConfig.columns : kConfig.rows;
  static_assert(kConfig.element_bytes == sizeof(In) && kConfig.stages >= 2);
  static_assert(kConfig.rows % kConfig.warp_rows == 0 &&
                kConfig.columns % kConfig.warp_columns == 0);

 public:
  // `place` is the tile's column, row and group, and its phase or slice.
  KILN_INLINE GemmTile(const Params& params, const Shape& shape, const Point<int>& place)
      : params_(params),
        shape_(shape),
        place_(place),
        matrices_(params, shape, place.at[2], place.outer) {}

  // Leaves the stages free.
  KILN_INLINE Math multiply() const {
    constexpr int kAhead = kConfig.stages - 1;
    Loader<Layer, Matrices, true> a(matrices_, shape_, first_row());
    Loader<Layer, Matrices, false> b(matrices_, shape_, first_column());
    const Range steps = own_part(matrices_.steps());
    // Steps past the last load zeros. A branch would keep the loads from mixing with the MMAs.
    const auto start = [&](int stage, int step, int part, int parts) {
      if constexpr (!kConfig.reads_middle) a.start(stage, step, step < steps.end, part, parts);
      b.start(stage, step, step < steps.end, part, parts);
    };
    const auto finish = [&](int stage) {
      if constexpr (!kConfig.reads_middle) a.finish(stage);
      b.finish(stage);
      commit_copies();
    };
    __syncthreads();
    follow_previous_kernel();

#pragma unroll 1
    for (int stage = 0; stage < kAhead; ++stage) {
      start(stage, steps.begin + stage, 0, 1);
      finish(stage);
    }
    Math math;
    int reading = 0, writing = kAhead;
#pragma unroll 1
    for (int step = steps.begin; step < steps.end; ++step) {
      wait_copies<kAhead - 1>();
      __syncthreads();
      math.accumulate(SharedTile<Layer, true>(kConfig.reads_middle ? step : reading),
                      SharedTile<Layer, false>(reading),
                      [&](int part, int parts) { start(writing, step + kAhead, part, parts); });
      finish(writing);
      writing = reading;
      reading = reading == kAhead ? 0 : reading + 1;
    }

    wait_copies<0>();
    __syncthreads();
    return math;
  }

  KILN_INLINE void store(const Math& math) const {
    math.for_each([](int row, int column, Sum sum) { *result(row, column) = sum; });
    if constexpr (kConfig.split > 1) {
      constexpr int kPitch = kConfig.result_pitch() / 4;
      const Range lines = own_part({0, kLines});
      sum_over_cluster<kConfig.split, kThreads>(reinterpret_cast<Vector<Sum, 4>*>(result(0, 0)),
                                                {lines.begin * kPitch, lines.end * kPitch});
    } else {
      __syncthreads();
    }
    store_results(Epilogue<Layer>(params_));
  }

  // Makes the results the A operand of the pair's second convolution.
  KILN_INLINE void hand_over(const Math& math) const {
    using Middle = SharedTile<typename Layer::Last, true>;
    const Epilogue<Layer> epilogue(params_);
    math.for_each([&](int row, int column, Sum sum) {
      if (first_column() + column >= shape_.k) return;
      const u32 channel = place_.at[2] * shape_.k + first_column() + column;
      Middle(channel / kConfig.depth)
          .elements[Middle::swizzle(Middle::offset(row, channel % kConfig.depth))] =
          narrow<In>(epilogue.activate(epilogue.terms(channel)(sum)));
    });
  }

 private:
  static KILN_INLINE Range own_part(const Range& all) {
    return all.part(blockIdx.x % kConfig.split, kConfig.split);
  }
  static KILN_INLINE Sum* result(int row, int column) {
    constexpr int kPitch = kConfig.result_pitch();
    return reinterpret_cast<Sum*>(shared_memory()) +
           (kConfig.store_along_rows ? column * kPitch + row : row * kPitch + column);
  }
  KILN_INLINE int first_row() const { return place_.at[1] * kConfig.rows; }
  KILN_INLINE int first_column() const { return place_.at[0] * kConfig.columns; }

  // Neighbouring threads take neighbouring elements of the output, whichever way that is.
  KILN_INLINE void store_results(const Epilogue<Layer>& epilogue) const {
    constexpr bool kAlongRows = kConfig.store_along_rows;
    constexpr int kVector = kConfig.store_vector;
    constexpr int kPerLine = (kAlongRows ? kConfig.rows : kConfig.columns) / kVector;
    static_assert(kThreads % kPerLine == 0 && (!kAlongRows || kVector == 1));

    const int along = threadIdx.x % kPerLine * kVector;
    const Location fixed = kAlongRows ? matrices_.dest_row(first_row() + along)
                                      : matrices_.dest_column(first_column() + along);
    if (!fixed.valid) return;
    typename Epilogue<Layer>::Terms terms[kVector];
    if constexpr (!kAlongRows) {
#pragma unroll
      for (int i = 0; i < kVector; ++i)
        terms[i] = epilogue.terms(matrices_.channel(first_column() + along + i));
    }
    const Range lines = own_part({0, kLines});
#pragma unroll 2
    for (int line = lines.begin + threadIdx.x / kPerLine; line < lines.end;
         line += kThreads / kPerLine) {
      const Location location = fixed + (kAlongRows ? matrices_.dest_column(first_column() + line)
                                                    : matrices_.dest_row(first_row() + line));
      if (!location.valid) continue;
      if constexpr (kAlongRows) terms[0] = epilogue.terms(matrices_.channel(first_column() + line));
      const auto sums = *reinterpret_cast<const Vector<Sum, kVector>*>(
          kAlongRows ? result(along, line) : result(line, along));
      Vector<typename Epilogue<Layer>::Real, kVector> values;
#pragma unroll
      for (int i = 0; i < kVector; ++i) values[i] = terms[i](sums[i]);
      epilogue.finish(values, location);
    }
  }

  const Params& params_;
  const Shape& shape_;
  const Point<int> place_;
  const Matrices matrices_;
};

// Columns run fastest, then rows, groups, and phases or slices.
template <class Layer, template <class> class Math>
KILN_INLINE void run_single(const Params& params) {
  const Shape shape = resolve<Layer>(params.extents);
  const GemmSizes sizes = gemm_sizes(shape);
  const GemmTile<Layer, Math<Layer>> tile(
      params, shape,
      unflatten<int>(blockIdx.x / Layer::kConfig.split,
                     ceil_div<i64>(sizes.columns, +Layer::kConfig.columns),
                     ceil_div<i64>(sizes.rows, +Layer::kConfig.rows), shape.groups));
  tile.store(tile.multiply());
}

// A CTA takes a tile of rows through both convolutions, and keeps what lies between them.
template <class Layer, template <class> class Math>
KILN_INLINE void run_pair(const Chain<Params, 2>& params) {
  using Last = typename Layer::Last;
  constexpr Config kConfig = Layer::kConfig;
  const Shape first = resolve<Layer>(params.first().extents);
  const Shape last = resolve<Last>(params.last().extents);
  const int row_tile = blockIdx.x;
  if constexpr (Last::kShape.c % kConfig.depth != 0) {
    const SharedTile<Last, true> tail(last.c / kConfig.depth);
    for (int i = threadIdx.x; i < kConfig.rows * tail.kPitch; i += kConfig.threads())
      tail.elements[i] = {};
  }
  const int tiles_in_group = ceil_div(first.k, kConfig.columns);
#pragma unroll 1
  for (int i = 0; i < first.groups * tiles_in_group; ++i) {
    const GemmTile<Layer, Math<Layer>> tile(
        params.first(), first, {0, {i % tiles_in_group, row_tile, i / tiles_in_group}});
    tile.hand_over(tile.multiply());
  }
#pragma unroll 1
  for (int i = 0; i < ceil_div(last.k, kConfig.columns); ++i) {
    const GemmTile<Last, Math<Last>> tile(params.last(), last, {0, {i, row_tile, 0}});
    tile.store(tile.multiply());
    __syncthreads();
  }
}

template <class Layer, template <class> class Math>
KILN_INLINE void run(const ParamsOf<Layer, Params>& params) {
  if constexpr (kIsPair<Layer>) {
    run_pair<Layer, Math>(params);
  } else {
    run_single<Layer, Math>(params.first());
  }
}

// The corner of this warp's part of the tile.
template <class Layer>
KILN_INLINE int warp_row() {
  return threadIdx.x / 32 / (Layer::kConfig.columns / Layer::kConfig.warp_columns) *
         Layer::kConfig.warp_rows;
}
template <class Layer>
KILN_INLINE int warp_column() {
  return threadIdx.x / 32 % (Layer::kConfig.columns / Layer::kConfig.warp_columns) *
         Layer::kConfig.warp_columns;
}

}  // namespace kiln::device::tiled
