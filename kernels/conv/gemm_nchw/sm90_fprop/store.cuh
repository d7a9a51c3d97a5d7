#pragma once

#include "conv/gemm_nchw/sm90_fprop/config.h"
#include "device/core/predicated.cuh"
#include "device/core/ptx.cuh"
#include "device/mma/sm90_wgmma.cuh"
#include "device/store/epilogue.cuh"

namespace kiln::device::planar {

// One warp's way from accumulators to global memory. It holds 16 consecutive positions for each
// block, and waits for no other warp. Results are finished in the registers where they lie. They
// leave from there, or through shared memory as rows of pixels, which is then also how z comes in.
template <class Layer>
class WarpStore {
  using Out = typename Layer::Out;
  static constexpr Config kConfig = Layer::kConfig;
  static constexpr int kColumns = kConfig.columns, kRows = 16 * kConfig.blocks;
  static constexpr int kPhases = kConfig.phases_together, kInterleaved = kConfig.interleaved_phases;
  static constexpr int kRuns = kRows / 8 / kConfig.run;
  static constexpr int kChannels = Layer::kShape.dest_channels();
  static constexpr bool kStaged = kConfig.staged_columns > 0;
  static constexpr int kPiece = kStaged ? kConfig.staged_columns : kColumns;
  static constexpr int kPitch = kConfig.staged_pitch();
  using AccTile = hopper::Accumulators<kConfig.blocks, kColumns>;
  static_assert(!kStaged || (kConfig.channel_vector * kConfig.run * kPhases == 1 &&
                             sizeof(Out) == kConfig.element_bytes));

 public:
  // Made for each tile, or the multiples of a run-time stride would be kept in registers.
  KILN_INLINE WarpStore(const device::Params& params, const Shape& shape, int warp,
                        int first_channel)
      : epilogue_(params),
        out_stride_(afresh(shape.dest_strides().channel)),
        z_stride_(afresh(shape.extents.z_strides.channel)),
        warp_(warp),
        lane_(opaque(lane_index())),
        first_channel_(first_channel) {}

  // `phase` counts along W, and its pixels lie `start` after each position's first.
  // locate(index, start) gives the Location of such a pixel.
  template <class Locate>
  KILN_INLINE void operator()(const AccTile (&acc)[kPhases], int phase, int start,
                              Locate locate) const {
    constexpr Config config = kConfig;
    using Row = Vector<Out, kConfig.staged_vector>;
    Target targets[kRuns];
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      targets[run] =
          target_of(locate(config.position(warp_, lane_, run * config.run), start), own_channel());
    }
#pragma unroll
    for (int first = 0; first < kColumns; first += kPiece) {
      if (kStaged && phase % kInterleaved == 0 && epilogue_.reads_z()) {
        for_each_staged(first, locate, [](const Target& target, Out* staged) {
          *reinterpret_cast<Row*>(staged) =
              load_if<Out, kConfig.staged_vector>(target.channels > 0, target.z);
        });
      }
      finish(acc, first, targets, kInterleaved > 1 ? start : 0);
      if constexpr (kStaged) {
        if ((phase + 1) % kInterleaved != 0) continue;
        for_each_staged(first, locate, [](const Target& target, const Out* staged) {
          store_if(target.channels > 0, target.out,
                   *reinterpret_cast<const Bits<sizeof(Row)>*>(staged));
        });
      }
    }
  }

 private:
  static constexpr bool kWholeTiles = kChannels % kColumns == 0;

  // A position's results, from some channel on.
  struct Target {
    Out* out;
    const Out* z;
    int channels;  // none if the position doesn't exist
  };

  static KILN_INLINE int afresh(i64 stride) {
    constexpr bool kVaries = Layer::kShape.dest_strides().channel == kRuntime;
    return kVaries ? opaque(stride) : stride;
  }

  KILN_INLINE int own_channel() const {
    return first_channel_ + lane_ % 4 * larger(+kConfig.channel_vector, 2);
  }
  KILN_INLINE Target target_of(const Location& location, int channel) const {
    return {epilogue_.out() + location.out + i64{channel} * out_stride_,
            epilogue_.z() + location.z + i64{channel} * z_stride_,
            !location.valid ? 0
            : kWholeTiles   ? kColumns
                            : kChannels - channel};
  }
  KILN_INLINE Target after(const Target& target, int channels) const {
    return {target.out + i64{channels} * out_stride_, target.z + i64{channels} * z_stride_,
            kWholeTiles ? target.channels : target.channels - channels};
  }
  KILN_INLINE Out* staging() const {
    constexpr int kOffset = kConfig.staging_offset(), kBytes = kConfig.staging_bytes();
    return reinterpret_cast<Out*>(shared_memory() + kOffset + warp_ * kBytes);
  }

  // The piece that starts at column `piece`. A vector is neighbouring channels of a pixel, or
  // neighbouring pixels of a channel.
  KILN_INLINE void finish(const AccTile (&acc)[kPhases], int piece, const Target (&targets)[kRuns],
                          int start) const {
    constexpr int kAlong = kConfig.channel_vector, kPixels = kConfig.run * kPhases;
    constexpr int kGrain = kColumns | kPiece;
    constexpr int kTogether = kGrain % 32 == 0 && kPhases == 1 ? 8 : kGrain % 16 == 0 ? 4 : 2;
    static_assert(kAlong == 1 || kPixels == 1);
    using Values = Vector<float, kAlong * kPixels>;
    // Of the lane's `own`th column, counted from own_channel().
    const auto channel_of = [](int own) {
      return channel_of_column(own / 2 * 8 + own % 2, kAlong);
    };
    Out* const staged = staging() + lane_ % 4 * 2 * kPitch + lane_ / 4 * kInterleaved + start;

#pragma unroll
    for (int done = 0; done < kPiece / 4; done += kTogether) {
      const int first = piece / 4 + done;
      if (first >= kColumns / 4) continue;
      Values values[kTogether / kAlong * kRuns];
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        const int own = first + i, channel = own_channel() + channel_of(own);
        const auto terms = epilogue_.terms(kWholeTiles ? channel : smaller(channel, kChannels - 1));
#pragma unroll
        for (int pixel = 0; pixel < kRuns * kPixels; ++pixel) {
          const int row = pixel / kPhases;
          values[i / kAlong * kRuns + pixel / kPixels][i % kAlong + pixel % kPixels] =
              terms(acc[pixel % kPhases][row / 2][own / 2 * 4 + row % 2 * 2 + own % 2]);
        }
      }
      const auto column = [&](int i) { return channel_of(first + i / kRuns * kAlong); };
      const auto target = [&](int i) { return after(targets[i % kRuns], column(i)); };
      const auto staged_at = [&](int i) {
        return staged + (column(i) - piece) * kPitch + 8 * (i % kRuns) * kInterleaved;
      };
      using Z = typename Epilogue<Layer>::Z;
      epilogue_.finish(
          values,
          [&](int i) {
            return kStaged ? Z{true, staged_at(i)} : Z{target(i).channels > 0, target(i).z};
          },
          [&](int i, const Values& results) {
            if constexpr (kStaged) {
              const auto bits = narrowed<Out>(results);
              *reinterpret_cast<Bits<sizeof(bits)>*>(staged_at(i)) = bits;
            } else {
              store_if(target(i).channels > 0, target(i).out, narrowed<Out>(results));
            }
          });
    }
  }

  // Calls visit(target, staged) for each vector of pixels in a piece.
  template <class Locate, class Visit>
  KILN_INLINE void for_each_staged(int piece, Locate locate, Visit visit) const {
    constexpr int kVector = kConfig.staged_vector, kVectors = kRows * kInterleaved / kVector;
    constexpr int kAcross = kVectors <= 4 ? 4 : kVectors <= 8 ? 8 : kVectors <= 16 ? 16 : 32;
    const u32 lane = lane_;
    // Eight lanes read together, and short rows are in other banks only four channels apart.
    const int own = kAcross == 4 ? lane / 4 % 2 * 4 + lane / 8 : lane / kAcross;
    __syncwarp();
#pragma unroll 1
    for (int round = 0; round < kVectors; round += kAcross) {
      const u32 pixel = (round + lane % kAcross) * kVector;
      if (kVectors % kAcross != 0 && pixel >= kVectors * kVector) break;
      const Target first = target_of(
          locate(warp_ * kRows + pixel / kInterleaved, pixel % kInterleaved), first_channel_ + own);
      Out* staged = staging() + own * kPitch + pixel;
#pragma unroll(kInterleaved > 1 ? 4 : 32)
      for (int column = 0; column < kPiece; column += 32 / kAcross) {
        if (piece + column < kColumns)
          visit(after(first, piece + column), staged + column * kPitch);
      }
    }
    __syncwarp();
  }

  Epilogue<Layer> epilogue_;
  int out_stride_;
  int z_stride_;
  int warp_;
  int lane_;
  int first_channel_;
};

}  // namespace kiln::device::planar
