#pragma once

#include "conv/gemm_generic/matrices.cuh"
#include "device/core/ptx.cuh"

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
    constexpr int kOwnBytes = kConfig.tile_bytes(kAccess, kExtent);
    const int offset = kIsA && kConfig.reads_middle ? kConfig.middle_offset + stage * kOwnBytes
                                                    : kFirst + stage * kStageBytes;
    elements = reinterpret_cast<In*>(shared_memory() + offset);
  }
  // `index` is a row of A or a column of B.
  static KILN_INLINE int offset(int index, int depth) {
    return kAlongDepth ? index * kPitch + depth : depth * kPitch + index;
  }

  // Moving on by a multiple of 8 lines commutes with this, and moving along a line is an XOR.
  static KILN_INLINE u32 swizzle(u32 offset) {
    constexpr u32 kChunk = 16 / sizeof(In);
    constexpr u32 kChunks = kPitch / kChunk;
    if constexpr (!kAccess.swizzled) return offset;
    return offset ^ (offset / (larger(kChunks, 8U) * kChunk) % smaller(kChunks, 8U) * kChunk);
  }

  In* elements;
};

// A thread's share of bringing one operand from global memory. It keeps one place along the
// contiguous axis, and takes every few lines.
template <class Layer, class Matrices, bool kIsA>
class Loader {
  using In = typename Layer::In;
  using Term = TermOf<Layer>;
  using Tile = SharedTile<Layer, kIsA>;
  static constexpr Config kConfig = Layer::kConfig;
  static constexpr int kThreads = kConfig.threads();
  static constexpr int kVector = Tile::kAccess.vector;
  static constexpr int kPerLine = (Tile::kAlongDepth ? kConfig.depth : Tile::kExtent) / kVector;
  static constexpr int kLines = Tile::kAlongDepth ? Tile::kExtent : kConfig.depth;
  static constexpr int kLinesPerPass = kThreads / kPerLine;
  static constexpr int kPasses = ceil_div(+kLines, +kLinesPerPass);
  static constexpr int kOuterTerms = Tile::kAlongDepth ? kPasses : 1;
  // More terms than registers can spare are read from a table in shared memory.
  static constexpr bool kUsesTable = kOuterTerms > 8;
  static constexpr bool kAsync = kVector * sizeof(In) >= 4;  // cp.async moves no less
  using Held = Bits<kVector * sizeof(In)>;
  static constexpr bool kIsSource = kIsA == Matrices::kSourceIsA;
  static_assert(kThreads % kPerLine == 0);

 public:
  // `first` is the tile's first row or column. A barrier must follow.
  KILN_INLINE Loader(const Matrices& matrices, const Shape& shape, int first)
      : matrices_(matrices), shape_(shape) {
    const auto term = [&](int index) {
      return kIsA ? matrices.row(first + index) : matrices.column(first + index);
    };
    if constexpr (kUsesTable) {
      for (int i = threadIdx.x; i < Tile::kExtent; i += kThreads) table()[i] = term(i);
    } else {
#pragma unroll
      for (int i = 0; i < kOuterTerms; ++i) outer_[i] = term(Tile::kAlongDepth ? line(i) : along());
    }
  }

  // Starts part `part` of `parts` of a step's loads.
  KILN_INLINE void start(int stage, int step, bool exists, int part, int parts) {
    const In* base = kIsA ? matrices_.a() : matrices_.b();
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (part != (kAsync ? pass * parts / kPasses : 0) || idle()) continue;
      const int index = step * kConfig.depth + (Tile::kAlongDepth ? along() : line(pass));
      const Term outer =
          kUsesTable ? table()[line(pass)] : outer_[kUsesTable ? 0 : pass % kOuterTerms];
      const Term depth = kIsA ? matrices_.a_depth(index) : matrices_.b_depth(index);
      const In* from = base + (outer.offset + depth.offset);
      const bool valid = exists & inside(outer, depth);
      if constexpr (kAsync) {
        copy_async<kVector * sizeof(In)>(target(stage, pass), from, valid);
      } else {
        held_[pass] = valid ? *reinterpret_cast<const Held*>(from) : 0;
      }
    }
  }

  // Vectors of one or two bytes wait in registers meanwhile.
  KILN_INLINE void finish(int stage) const {
    if constexpr (!kAsync) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        if (!idle()) *reinterpret_cast<Held*>(target(stage, pass)) = held_[pass];
      }
    }
  }

 private:
  static KILN_INLINE int along() { return threadIdx.x % kPerLine * kVector; }
  static KILN_INLINE int line(int pass) { return threadIdx.x / kPerLine + pass * kLinesPerPass; }
  static KILN_INLINE bool idle() { return kLines < kLinesPerPass && line(0) >= kLines; }
  static KILN_INLINE Term* table() {
    return reinterpret_cast<Term*>(shared_memory()) + (kIsA ? 0 : kConfig.rows);
  }
  static KILN_INLINE In* target(int stage, int pass) {
    const int lines = pass * kLinesPerPass;
    return Tile(stage).elements + Tile::swizzle((line(0) + lines % 8) * Tile::kPitch + along()) +
           lines / 8 * 8 * Tile::kPitch;
  }

  KILN_INLINE bool inside(const Term& outer, const Term& depth) const {
    // The other operand's rows or columns are channels, which mostly fill their tiles.
    constexpr int kChannels = kIsA ? Layer::kShape.k : Layer::kShape.dest_channels();
    if constexpr (!kIsSource)
      return depth.at[0] == 0 && (kChannels % Tile::kExtent == 0 || outer.at[0] == 0);
    bool valid = true;
#pragma unroll
    for (int axis = 0; axis < Layer::kShape.rank; ++axis) {
      valid &= static_cast<u32>(outer.at[axis] + depth.at[axis]) <
               static_cast<u32>(shape_.source_size(axis));
    }
    return valid;
  }

  const Matrices& matrices_;
  const Shape& shape_;
  Term outer_[kUsesTable ? 1 : kOuterTerms];
  Held held_[kAsync ? 1 : kPasses];
};

}  // namespace kiln::device::tiled
