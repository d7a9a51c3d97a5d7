#pragma once

#include "conv/depthwise/sm80_banded/config.h"
#include "conv/depthwise/tiles.cuh"
#include "device/load/direct_sum.cuh"
#include "device/mma/sm80_mma.cuh"

namespace kiln::device::banded {

// The forward pass and the data gradient. For each row r of the filter,
//
//   out[h][j] += sum over i of source[h + r][i] * band[i][j],  band[i][j] = w[r][i - j - lead]
//
// The band is constant along its diagonals, so a few registers hold all of it, and its blocks of
// zeros are skipped. A register is two neighbouring taps, so the filter is kept as a table that has
// the pair starting at every tap.
template <class Layer>
class Fprop {
  using In = typename Layer::In;
  using Tiles = depthwise::Tiles<Layer>;
  static constexpr Config kConfig = Layer::kConfig;
  static constexpr int kThreads = kConfig.tiling.threads;
  static constexpr int kHigh = kConfig.piece[1] / kSide, kWide = kConfig.piece[0] / kHalf;
  static constexpr int kBlocks = kConfig.source_blocks(Layer::kShape, kConfig.piece[0]);
  static constexpr int kDiagonals = kConfig.diagonals(Layer::kShape);
  static constexpr int kUnroll = kHigh * kWide <= 8 ? 2 : 1;
  using AccTile = float[kHigh][kWide][4];

 public:
  KILN_INLINE Fprop(const Params& params, const Shape& shape)
      : params_(params), shape_(shape), store_(params, shape) {}

  KILN_INLINE void run() const {
    Tiles(params_, shape_)
        .for_each([&] { load_table(); },
                  [&](In* stage, const Index& corner, u32) { use_tile(stage, corner); });
  }

 private:
  static KILN_INLINE In* table() { return reinterpret_cast<In*>(Tiles::past_stages()); }

  // Pair i starts at the tap that is 7 + lead before i. The filter's frame supplies the zeros.
  KILN_INLINE void load_table() const {
    constexpr int kFirst = 1 - kHalf - kConfig.tiling.lead;
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      load_box<kConfig.filter, kThreads>(table() + half, static_cast<const In*>(params_.w),
                                         depthwise::filter_frame(shape_),
                                         {kFirst + half, 0, 0, Tiles::first_group() * shape_.k});
    }
  }

  KILN_INLINE void use_tile(In* stage, const Index& corner) const {
    constexpr Index kPieces = kConfig.pieces(Layer::kShape), kPiece = kConfig.piece;
    constexpr Index kSpacing = kConfig.tiling.spacing;
    const Index at = unravel(warp_index(), kPieces, 0) * kPiece;
    const Index place = corner + at * kSpacing;
    const bool exists = tiled_frame(shape_).contains(place);
    const auto terms = store_.epilogue().terms(exists ? place[kChannel] : 0);
    AccTile acc = {};
    if (exists) accumulate(acc, stage, at);
    __syncthreads();

    constexpr Index kPitch = kConfig.dest.pitch;
    float* results = reinterpret_cast<float*>(stage);
    float* own = results + kPitch.dot(at + Index{lane_index() % 4 * 2, lane_index() / 4});
#pragma unroll
    for (int i = 0; i < 2 * kHigh; ++i) {
#pragma unroll
      for (int j = 0; j < kWide; ++j) {
        const float* pair = acc[i / 2][j] + i % 2 * 2;
        *reinterpret_cast<Vector<float, 2>*>(own + kPitch.dot({j * kHalf, i * kHalf})) = {
            terms(pair[0]), terms(pair[1])};
      }
    }
    if (!are_finite(acc))
      repair(own, place + Index{lane_index() % 4 * 2, lane_index() / 4} * kSpacing);
    __syncthreads();
    store_.template store_box<kConfig.dest, kThreads>(results, corner);
  }

  // An input that isn't finite leaves no column of its row finite, so one column tells. A product
  // that overflows is only a false alarm.
  static KILN_INLINE bool are_finite(const AccTile& acc) {
    float probe = 0;
#pragma unroll
    for (int i = 0; i < kHigh * kWide; ++i)
      probe += acc[i / kWide][i % kWide][0] * acc[i / kWide][i % kWide][2];
    return probe - probe == 0;
  }

  // The band's zeros turn an infinity or a NaN into NaNs outside its window, so a lane works those
  // of its results out again. The first of them is the output at `first`.
  KILN_INLINE void repair(float* results, const Index& first) const {
    constexpr Index kPitch = kConfig.dest.pitch, kSpacing = kConfig.tiling.spacing;
#pragma unroll 1
    for (u32 i = 0; i < 4 * kHigh * kWide; ++i) {
      const Index step{int(i / 2 % kWide * kHalf + i % 2), int(i / 2 / kWide * kHalf)};
      const Index place = first + step * kSpacing;
      float& result = results[kPitch.dot(step)];
      if (result == result || !tiled_frame(shape_).contains(place)) continue;
      result = store_.epilogue().terms(place[kChannel])(
          fprop_sum<Layer, true>(params_, shape_, place[kChannel], pixel_of(place)));
    }
  }

  // With a channel multiplier, several channels of y share one of x, and dx sums over them.
  KILN_INLINE void accumulate(AccTile& acc, const In* stage, const Index& at) const {
    constexpr Index kSource = kConfig.source.pitch, kFilter = kConfig.filter.pitch;
    constexpr Index kTaps = kConfig.filter.size;
    constexpr int kMembers = Layer::kShape.source_channels();
    const int lane = lane_index();
    stage += kSource.dot(at.with(kChannel, 0) + Index{lane / 16 * kHalf, lane % 16});
    const In* pairs = table() + 2 * (kHalf - 1 + lane % 4 * 2 - lane / 4);
#pragma unroll 1
    for (u32 layer = 0; layer < kMembers * kTaps[2]; ++layer) {
      const int plane = layer % kTaps[2], y_channel = at[kChannel] * kMembers + layer / kTaps[2];
      const int channel = static_cast<u32>(y_channel) / shape_.dest_channels();
#pragma unroll kUnroll
      for (int r = 0; r < kTaps[1]; ++r) {
        multiply(acc, stage + kSource.dot({0, r, plane, channel}),
                 reinterpret_cast<const u32*>(pairs + kFilter.dot({0, r, plane, y_channel})));
      }
    }
  }

  static KILN_INLINE void multiply(AccTile& acc, const In* sources, const u32* pairs) {
    constexpr Index kPitch = kConfig.source.pitch;
    u32 band[kDiagonals + 2] = {};  // with a diagonal of zeros on each side
#pragma unroll
    for (int d = 0; d < kDiagonals; ++d) band[d + 1] = pairs[d * kHalf];
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
#pragma unroll
      for (int i = 0; i < kHigh; ++i) {
        const auto a = load_matrices<false>(sources + kPitch.dot({block * kSide, i * kSide}));
#pragma unroll
        for (int j = 0; j < kWide; ++j) {
          const int d = 2 * block - j + 1;
          if (d >= 0 && d <= kDiagonals) mma_sync<In>(acc[i][j], a, band[d], band[d + 1]);
        }
      }
    }
  }

  const Params& params_;
  const Shape& shape_;
  BoxStore<Layer> store_;
};

}  // namespace kiln::device::banded
