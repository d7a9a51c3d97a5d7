#pragma once

#include "device/ptx.cuh"
#include "device/tiled/matrices.cuh"

// An implicit GEMM for any pass, groups, strides and alignment, on any GPU: one tile for each CTA,
// fed by cp.async. The arithmetic is up to a Math:
//
//   void accumulate(a, b)       one stage's product, from two SharedTiles
//   void for_each(visit)        visit(row, column, sum) for each sum that the thread holds
namespace kiln::device::tiled {

// One operand of one stage.
template <class Layer, bool kIsA>
struct SharedTile {
  using In = typename Layer::In;
  static constexpr Config kConfig = Layer::kConfig;
  static constexpr Access kAccess = kIsA ? kConfig.a : kConfig.b;
  static constexpr bool kAlongDepth = kAccess.along_depth;
  static constexpr int kExtent = kIsA ? kConfig.rows : kConfig.columns;
  static constexpr int kPitch = kConfig.pitch(kAccess, kExtent);

  KILN_INLINE explicit SharedTile(int stage) {
    constexpr int kFirst =
        kConfig.table_bytes() + (kIsA ? 0 : kConfig.tile_bytes(kConfig.a, kConfig.rows));
    constexpr int kStageBytes = kConfig.stage_bytes();
    elements = reinterpret_cast<In*>(shared_memory() + kFirst + stage * kStageBytes);
  }
  // `index` is a row of A or a column of B.
  KILN_INLINE In* at(int index, int depth) const {
    return elements + (kAlongDepth ? index * kPitch + depth : depth * kPitch + index);
  }

  In* elements;
};

template <class Layer, class Math>
class Pipeline {
  using In = typename Layer::In;
  using Real = Sum<In>;
  using Term = TermOf<Layer>;
  using Matrices = Choose<Layer::kShape.pass == Pass::kBackwardFilter,
                          FilterGradientMatrices<Layer>, GatherMatrices<Layer>>;
  static constexpr Config kConfig = Layer::kConfig;
  static constexpr int kThreads = kConfig.threads();

 public:
  // Columns run fastest, then rows, groups, and phases or slices.
  KILN_INLINE Pipeline(const Params& params, const Shape& shape)
      : params_(params),
        shape_(shape),
        place_(unflatten<int>(
            blockIdx.x, ceil_div<i64>(matrix_sizes(shape_).columns, +kConfig.columns),
            ceil_div<i64>(matrix_sizes(shape_).rows, +kConfig.rows), shape_.groups)),
        matrices_(params, shape_, place_.at[2], place_.outer) {}

  KILN_INLINE void run() {
    for (int i = threadIdx.x; i < kConfig.rows; i += kThreads)
      table(true)[i] = matrices_.row(first_row() + i);
    for (int i = threadIdx.x; i < kConfig.columns; i += kThreads)
      table(false)[i] = matrices_.column(first_column() + i);
    __syncthreads();
    follow_previous_kernel();

    // The first laps only load, so that the loading code appears once.
    constexpr int kAhead = kConfig.stages - 1;
    const Range steps = matrices_.steps();
    Math math;
    int stage = 0;
#pragma unroll 1
    for (int step = steps.begin; step < steps.end + kAhead; ++step) {
      wait_copies<kAhead - 1>();
      __syncthreads();
      if (step < steps.end) {
        load(SharedTile<Layer, true>(stage), step);
        load(SharedTile<Layer, false>(stage), step);
      }
      commit_copies();
      stage = stage == kAhead ? 0 : stage + 1;
      if (step >= steps.begin + kAhead)
        math.accumulate(SharedTile<Layer, true>(stage), SharedTile<Layer, false>(stage));
    }

    __syncthreads();
    math.for_each([](int row, int column, Real sum) { *result(row, column) = sum; });
    __syncthreads();
    store();
  }

 private:
  static KILN_INLINE Term* table(bool rows) {
    return reinterpret_cast<Term*>(shared_memory()) + (rows ? 0 : kConfig.rows);
  }
  static KILN_INLINE Real* result(int row, int column) {
    constexpr int kPitch = kConfig.result_pitch();
    return reinterpret_cast<Real*>(shared_memory()) +
           (kConfig.store_along_rows ? column * kPitch + row : row * kPitch + column);
  }
  KILN_INLINE int first_row() const { return place_.at[1] * kConfig.rows; }
  KILN_INLINE int first_column() const { return place_.at[0] * kConfig.columns; }

  template <bool kIsSource>
  KILN_INLINE bool inside(const Term& outer, const Term& depth) const {
    if constexpr (!kIsSource) return outer.at[0] + depth.at[0] >= 0;
    bool valid = true;
#pragma unroll
    for (int axis = 0; axis < Layer::kShape.rank; ++axis) {
      valid &= static_cast<u32>(outer.at[axis] + depth.at[axis]) <
               static_cast<u32>(shape_.source_size(axis));
    }
    return valid;
  }

  template <bool kIsA>
  KILN_INLINE void load(SharedTile<Layer, kIsA> tile, int step) const {
    using Tile = SharedTile<Layer, kIsA>;
    constexpr int kVector = Tile::kAccess.vector;
    constexpr int kPerLine = (Tile::kAlongDepth ? kConfig.depth : Tile::kExtent) / kVector;
    constexpr int kLines = Tile::kAlongDepth ? Tile::kExtent : kConfig.depth;
    constexpr int kLinesPerPass = kThreads / kPerLine;
    constexpr int kPasses = ceil_div(kLines, kLinesPerPass);
    constexpr bool kAsync = kVector * sizeof(In) >= 4;  // cp.async moves no less
    static_assert(kThreads % kPerLine == 0);

    const In* base = kIsA ? matrices_.a() : matrices_.b();
    const int along = threadIdx.x % kPerLine * kVector;
    const int first_line = threadIdx.x / kPerLine;
    if (kLines < kLinesPerPass && first_line >= kLines) return;
    In* to = tile.elements + first_line * Tile::kPitch + along;

    In held[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int line = first_line + pass * kLinesPerPass;
      const int index = step * kConfig.depth + (Tile::kAlongDepth ? along : line);
      const Term outer = table(kIsA)[Tile::kAlongDepth ? line : along];
      const Term depth = kIsA ? matrices_.a_depth(index) : matrices_.b_depth(index);
      const bool valid = inside<kIsA == Matrices::kSourceIsA>(outer, depth);
      const In* from = base + (outer.offset + depth.offset);
      if constexpr (kAsync) {
        copy_async<kVector * sizeof(In)>(to + pass * kLinesPerPass * Tile::kPitch, from, valid);
      } else {
        held[pass].bits = valid ? __ldg(&from->bits) : 0;
      }
    }
    if constexpr (!kAsync) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass)
        to[pass * kLinesPerPass * Tile::kPitch] = held[pass];
    }
  }

  // Neighbouring threads take neighbouring elements of the output, whichever way that is.
  KILN_INLINE void store() const {
    constexpr bool kAlongRows = kConfig.store_along_rows;
    constexpr int kVector = kConfig.store_vector;
    constexpr int kPerLine = (kAlongRows ? kConfig.rows : kConfig.columns) / kVector;
    constexpr int kLines = kAlongRows ? kConfig.columns : kConfig.rows;
    static_assert(kThreads % kPerLine == 0 && (!kAlongRows || kVector == 1));

    const Epilogue<Layer> epilogue(params_);
    const int along = threadIdx.x % kPerLine * kVector;
    const Spot fixed = kAlongRows ? matrices_.dest_row(first_row() + along)
                                  : matrices_.dest_column(first_column() + along);
    if (!fixed.valid) return;
    typename Epilogue<Layer>::Terms terms[kVector];
    if constexpr (!kAlongRows) {
#pragma unroll
      for (int i = 0; i < kVector; ++i)
        terms[i] = epilogue.terms(matrices_.channel(first_column() + along + i));
    }
#pragma unroll 2
    for (int line = threadIdx.x / kPerLine; line < kLines; line += kThreads / kPerLine) {
      const Spot spot = fixed + (kAlongRows ? matrices_.dest_column(first_column() + line)
                                            : matrices_.dest_row(first_row() + line));
      if (!spot.valid) continue;
      if constexpr (kAlongRows) terms[0] = epilogue.terms(matrices_.channel(first_column() + line));
      auto values = *reinterpret_cast<const Vector<Real, kVector>*>(
          kAlongRows ? result(along, line) : result(line, along));
#pragma unroll
      for (int i = 0; i < kVector; ++i) values[i] = terms[i](values[i]);
      epilogue.finish(values, spot);
    }
  }

  const Params& params_;
  const Shape& shape_;
  const Point<int> place_;
  const Matrices matrices_;
};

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
