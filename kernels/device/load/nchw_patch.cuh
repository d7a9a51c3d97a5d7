#pragma once

#include "device/core/params.h"
#include "device/core/ptx.cuh"
#include "device/load/nchw_lines.cuh"

namespace kiln::device::nchw {

// Which of a tile's patches: its first channel, and how far its taps reach along H and D.
struct PatchPlace {
  int channel;
  int down;
  int deep;
};

// kThreads threads copy a patch of the source, with zeros for whatever lies outside it. Each works
// out where one vector lies, and then copies it in many planes.
//
// The rows of a ragged source start anywhere. Its patch takes the aligned vectors that cover each
// row, so a row lies there as far off alignment as it did in device memory. Planes that are a
// vector's length apart are off by the same amount, so those are the ones that share a Piece.
template <class Layer, Patch kPatch, int kThreads>
class PatchLoader {
  using T = typename Layer::In;
  static constexpr bool kRuntimeShapes = Layer::kShape.extents.batch == kRuntime;
  static constexpr int kPlaneVectors = kPatch.rows * kPatch.row_vectors;
  static constexpr int kVectors = kPlaneVectors * (kPatch.ragged ? kPatch.vector : 1);
  static constexpr int kGroups = kThreads / kPatch.lanes;
  static constexpr int kPlaneStep = kPatch.ragged ? kPatch.vector : kGroups;
  static constexpr int kOwnPlanes = ceil_div(+kPatch.planes, +kPlaneStep);
  static constexpr int kInFlight = 16;
  // cp.async moves no less than 4 bytes. Single 16-bit elements go through registers.
  static constexpr bool kAsync = kPatch.vector * sizeof(T) >= 4;
  static constexpr int kPadding = -walk_of(Layer::kShape, 0).lower;
  static_assert(!kPatch.ragged || (kGroups == 1 && kPatch.planes % kPatch.vector == 0));

 public:
  // Of a ragged row, in elements. That of a sum of pixels and planes is the sum of theirs, modulo a
  // vector.
  static KILN_INLINE u32 misalignment(const Shape& shape, const Point<int>& pixel, int plane) {
    const Strides strides = shape.source_strides();
    return (pixel.offset<u32>(strides) + plane * static_cast<u32>(strides.channel)) % kPatch.vector;
  }

  // Returns whether the thread's copies are still on their way.
  template <class Lines>
  static KILN_INLINE bool load(char* to, const Params& params, const Shape& shape,
                               const Lines& lines, const PatchPlace& place, u32 thread) {
    const int group = kPatch.ragged ? 0 : thread / kPatch.lanes;
    if (group >= kGroups) return kAsync;
    const i64 plane_stride = shape.source_strides().channel;
    const T* from = static_cast<const T*>(shape.transposed() ? params.y : params.x) +
                    (place.channel + group) * plane_stride;
    T* patch = reinterpret_cast<T*>(to) + group * kPatch.plane_pitch;
    const bool is_whole = shape.source_channels() % (kPatch.planes * kPatch.packed) == 0;
    const int planes_left = shape.source_channels() - place.channel;
    bool straddles = false;

#pragma unroll 1
    for (int first = thread % kPatch.lanes; first < kVectors; first += kBatch * kPatch.lanes) {
      Piece pieces[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        pieces[i] = locate(shape, lines, place, first + i * kPatch.lanes);
        straddles |= kPatch.ragged && kPadding > 0 && pieces[i].valid && pieces[i].element < 0;
      }
#pragma unroll 1
      for (int round = 0; round < kOwnPlanes; round += kRound) {
        // Multiples of a constant stride go in the instructions. Others must not wait in registers.
        const Choose<kRuntimeShapes, u32, i64> stride =
            kRuntimeShapes ? opaque(plane_stride) : plane_stride;
        const int own = group + round * kPlaneStep;
        const int planes_due = kEven ? 0 : opaque(kPatch.planes - own);
        const int planes_valid = is_whole ? 0 : opaque(planes_left - own);
        const T* starts[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          starts[i] = from + (pieces[i].from + round * kPlaneStep * stride);
          if constexpr (kAsync) starts[i] = opaque(starts[i]);
        }
        const auto copy_of = [&](int i) {
          const Piece& piece = pieces[i / kRound];
          const int plane = i % kRound * kPlaneStep;
          const bool due =
              first + i / kRound * kPatch.lanes < kVectors && (kEven || plane < planes_due);
          return Copy{patch + piece.to + (round * kPlaneStep + plane) * kPatch.plane_pitch,
                      starts[i / kRound] + plane * stride, due,
                      piece.valid && (is_whole || piece.plane + plane < planes_valid), piece.count};
        };
        run<kBatch * kRound>(copy_of);
      }
    }
    if (!straddles) return kAsync;

    commit_copies();
    wait_copies<0>();
#pragma unroll 1
    for (int vector = thread % kPatch.lanes; vector < kVectors; vector += kPatch.lanes) {
      const Piece piece = locate(shape, lines, place, vector);
      if (piece.valid) wipe_padding(patch + piece.to, piece);
    }
    return false;
  }

 private:
  // A thread copies kBatch vectors of kRound planes at a time.
  static constexpr int kRound = ceil_div(+kOwnPlanes, ceil_div(+kOwnPlanes, +kInFlight));
  static constexpr int kBatch = smaller(smaller(kInFlight / kRound, kPatch.ragged ? 1
                                                                    : kAsync      ? 2
                                                                                  : 8),
                                        ceil_div(+kVectors, +kPatch.lanes));

  static constexpr bool kEven = kPatch.planes % (kPlaneStep * kRound) == 0;

  // One vector, in the first of a thread's planes.
  struct Piece {
    u32 from;
    int to;
    bool valid;   // some of it lies in the source
    int plane;    // 0 unless the patch is ragged
    int element;  // its first, counted along the source's row
    int count;    // of its elements before the row ends
  };

  struct Copy {
    T* to;
    const T* from;
    bool due;
    bool valid;  // otherwise it writes zeros
    int count;
  };

  template <int kCount, class CopyOf>
  static KILN_INLINE void run(CopyOf copy_of) {
    T held[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Copy copy = copy_of(i);
      if constexpr (!kAsync) {
        held[i] = copy.due && copy.valid ? *copy.from : T{};
      } else if constexpr (kPatch.ragged) {
        if (copy.due) copy_part_async(copy.to, copy.from, copy.valid ? copy.count * sizeof(T) : 0);
      } else if (copy.due) {
        copy_async<kPatch.vector * sizeof(T)>(copy.to, copy.from, copy.valid);
      }
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (const Copy copy = copy_of(i); !kAsync && copy.due) *copy.to = held[i];
    }
  }

  // A copy can end early but not start late, so it brought what precedes a ragged row.
  static KILN_INLINE void wipe_padding(T* vector, const Piece& piece) {
#pragma unroll 1
    for (int i = larger(-piece.element - kPadding, 0); i < -piece.element; ++i) {
#pragma unroll
      for (int plane = 0; plane < kPatch.planes; plane += kPlaneStep)
        vector[plane * kPatch.plane_pitch + i] = {};
    }
  }

  template <class Lines>
  static KILN_INLINE Piece locate(const Shape& shape, const Lines& lines, const PatchPlace& place,
                                  u32 vector) {
    const Strides strides = shape.source_strides();
    const int plane = kPatch.ragged ? vector / kPlaneVectors : 0;
    const int row = (vector - plane * kPlaneVectors) / kPatch.row_vectors;
    const int column = vector % kPatch.row_vectors * kPatch.vector;
    Point<int> point = lines.row_start(row, place.down, place.deep);
    const u32 lead = kPatch.ragged ? misalignment(shape, point, plane) : kPatch.lead;
    const u32 element = point.at[0] * kPatch.packed - lead + column;
    const u32 length = static_cast<u32>(shape.source_size(0)) * kPatch.packed;
    constexpr u32 kEarly = kPatch.ragged ? kPatch.vector - 1 : 0;
    point.at[0] = 0;
    const bool valid = element + kEarly < length + kEarly && has_row(shape, point);
    const u32 from =
        point.template offset<u32>(strides) + element + plane * static_cast<u32>(strides.channel);
    return {.from = valid ? from : 0,
            .to = plane * kPatch.plane_pitch + row * kPatch.pitch + column,
            .valid = valid,
            .plane = plane,
            .element = static_cast<int>(element),
            .count = smaller<int>(length - element, kPatch.vector)};
  }

  static KILN_INLINE bool has_row(const Shape& shape, const Point<int>& pixel) {
    return static_cast<u32>(pixel.at[1]) < static_cast<u32>(shape.source_size(1)) &&
           static_cast<u32>(pixel.at[2]) < static_cast<u32>(shape.source_size(2)) &&
           pixel.outer < static_cast<int>(shape.extents.batch);
  }
};

}  // namespace kiln::device::nchw
