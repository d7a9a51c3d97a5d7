#pragma once

#include "conv/gemm_generic/pipeline.cuh"
#include "device/mma/sm80_mma.cuh"

namespace kiln::device::tiled {

// A warp's part of the tile, as mma.sync lays out its operands and accumulators.
template <class Layer>
class WarpTile {
  using In = typename Layer::In;
  static constexpr int kHalfDepth = 16 / sizeof(In);

 public:
  template <class Visit>
  KILN_INLINE void for_each(Visit visit) const {
    visit_each(acc_, visit);
  }

 protected:
  static constexpr int kRowFragments = Layer::kConfig.warp_rows / 16;
  static constexpr int kColumnFragments = Layer::kConfig.warp_columns / 16;
  // A stage has this many MMAs' depth.
  static constexpr int kParts = Layer::kConfig.depth / (2 * kHalfDepth);
  using Fragment = Vector<u32, 4>;  // 16 rows or columns by 32 bytes of depth
  using Sums = Accumulator<In>[kRowFragments][2 * kColumnFragments][4];

  struct Fragments {
    Fragment left[kRowFragments], right[kColumnFragments];
  };

  // Loads a stage's fragments as they lie, and passes each through `convert`.
  template <class A, class B>
  struct Reader {
    A a;
    B b;
    int row = opaque(A::swizzle(lane_offset<true, A>(warp_row<Layer>())));
    int column = opaque(B::swizzle(lane_offset<false, B>(warp_column<Layer>())));

    template <class Convert>
    KILN_INLINE Fragments operator()(int part, Convert convert) const {
      const int depth = 2 * kHalfDepth * part;
      Fragments all;
#pragma unroll
      for (int j = 0; j < kColumnFragments; ++j)
        all.right[j] = convert(load<false>(b, column, 16 * j, depth));
#pragma unroll
      for (int i = 0; i < kRowFragments; ++i)
        all.left[i] = convert(load<true>(a, row, 16 * i, depth));
      return all;
    }
  };

  static KILN_INLINE void multiply(Sums& sums, const Fragment (&left)[kRowFragments],
                                   const Fragment (&right)[kColumnFragments]) {
#pragma unroll
    for (int i = 0; i < kRowFragments; ++i) {
#pragma unroll
      for (int j = 0; j < 2 * kColumnFragments; ++j)
        mma_sync<In>(sums[i][j], left[i], right[j / 2][j % 2 * 2], right[j / 2][j % 2 * 2 + 1]);
    }
  }

  template <class AnySums, class Visit>
  static KILN_INLINE void visit_each(AnySums& sums, Visit visit) {
    constexpr Order kDown = order_of<true>(), kAcross = order_of<false>();
    const int row = warp_row<Layer>() + lane_index() / 4 * kDown.step;
    const int column = warp_column<Layer>() + lane_index() % 4 * 2 * kAcross.step;
#pragma unroll
    for (int i = 0; i < kRowFragments; ++i) {
#pragma unroll
      for (int j = 0; j < 8 * kColumnFragments; ++j) {
        visit(row + 16 * i + j / 2 % 2 * kDown.half,
              column + j / 8 * 16 + j / 4 % 2 * kAcross.half + j % 2 * kAcross.step,
              sums[i][j / 4][j % 4]);
      }
    }
  }

  Sums acc_ = {};

 private:
  // ldmatrix transposes bytes only in pairs. So the first half of such a fragment has the even rows
  // or columns, and the second the odd ones.
  template <bool kIsA>
  static constexpr bool kTransposesPairs = sizeof(In) == 1 && !SharedTile<Layer, kIsA>::kAlongDepth;
  struct Order {
    int step, half;
  };
  template <bool kIsA>
  static KILN_CONSTEXPR Order order_of() {
    return kTransposesPairs<kIsA> ? Order{2, 1} : Order{1, 8};
  }

  // A fragment is four quarters. A's registers step through the rows first, B's through the depth.
  template <bool kIsA, class Tile>
  static KILN_INLINE int quarter(int which) {
    return Tile::offset((kIsA ? which % 2 : which / 2) * 8,
                        (kIsA ? which / 2 : which % 2) * kHalfDepth);
  }

  template <bool kIsA, class Tile>
  static KILN_INLINE int lane_offset(int index) {
    const int lane = lane_index();
    if constexpr (kTransposesPairs<kIsA>) {
      // Two matrices give a lane two bytes each of its word of depth. Words 2 and 3 come in the
      // other order, so that a matrix's eight lines are in different banks.
      const int word = lane / 2 % 4, pair = lane / 8 % 2 ^ word / 2;
      return Tile::offset(index, lane / 16 * kHalfDepth + 4 * word + 2 * pair + lane % 2);
    }
    if constexpr (!Tile::kAlongDepth && !kTransposes<In>)
      return Tile::offset(index + lane / 4, lane % 4);
    return Tile::offset(index, 0) + quarter<kIsA, Tile>(lane / 8) + lane % 8 * Tile::kPitch;
  }

  // ldmatrix can't transpose 32-bit elements.
  template <bool kIsA, class Tile>
  static KILN_INLINE Fragment load(Tile tile, int lane_offset, int index, int depth) {
    const int along = Tile::kAlongDepth ? depth : index;
    const In* own = tile.elements +
                    (Tile::kAccess.swizzled ? lane_offset ^ along : lane_offset + along) +
                    (Tile::kAlongDepth ? index : depth) * Tile::kPitch;
    Fragment fragment;
    if constexpr (Tile::kAlongDepth || kTransposes<In>) {
      fragment = load_matrices<!Tile::kAlongDepth>(own);
    } else if constexpr (kTransposesPairs<kIsA>) {
      const Fragment pairs = load_matrices<true>(own);
      const u32 even = lane_index() % 4 < 2 ? 0x6420 : 0x2064;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int odd = kIsA ? i % 2 : i / 2, half = kIsA ? i / 2 : i % 2;
        fragment[i] = __byte_perm(pairs[2 * half], pairs[2 * half + 1], even + odd * 0x1111);
      }
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) fragment[i] = bits_of(own[quarter<kIsA, Tile>(i)]);
    }
    return fragment;
  }
};

}  // namespace kiln::device::tiled
