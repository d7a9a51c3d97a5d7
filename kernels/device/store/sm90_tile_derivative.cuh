#pragma once

#include "device/core/predicated.cuh"
#include "device/store/derivative.cuh"
#include "device/store/location.cuh"
#include "device/store/sm90_tile_moments.cuh"

namespace kiln::device::hopper {

// A 1x1 layer keeps memory busy unless its derivative is long, and a prefetch then costs 7%.
template <class Layer>
KILN_CONSTEXPR bool prefetches_for_derivative() {
  if constexpr (kHasDerivative<Layer>)
    return Layer::kShape.taps() > 1 || Layer::kDerivative.activation == Activation::kGelu;
  return false;
}

// Stores the staged blocks of a consumer's tile through the derivative. A thread takes eight
// channels of every 16th column. By then the accumulators' registers are free, so it reads the
// forward pass's tensors straight into those, many columns at a time.
template <class Layer>
class TileDerivative {
  using Out = typename Layer::Out;
  using Line = Bits<16>;
  static constexpr Tiling kTiling = Layer::kConfig.tiling;
  static constexpr DerivativeConfig kConfig = Layer::kDerivative;
  static constexpr bool kReadsRaw = kConfig.reads_raw();
  static constexpr int kChannels = Layer::kShape.dest_channels();
  static constexpr int kLines = ceil_div(kTiling.own_columns(), 16);
  static constexpr int kRoom =
      (kTiling.consumer_registers() - kTiling.spare_registers - 48) / (4 * kConfig.tensors() + 4);
  static constexpr int kAtOnce =
      ceil_div(+kLines, ceil_div(+kLines, larger(smaller(+kRoom, 8), 1)));
  static_assert(kTiling.piece == 16 * kLines && kTiling.buffers == kTiling.blocks);

 public:
  // `thread` counts within the warpgroup.
  KILN_INLINE TileDerivative(const device::Params& params, const Slot& slot, int thread)
      : params_(params), slot_(slot), thread_(thread) {}

  // Of the line of 64 channels that starts at `location`.
  static KILN_INLINE void prefetch(const device::Params& params, const Location& location) {
    if (!location.valid) return;
    if constexpr (kReadsRaw) prefetch_to_l2(static_cast<const Out*>(params.raw) + location.out);
    if constexpr (kConfig.from_result)
      prefetch_to_l2(static_cast<const Out*>(params.activated) + location.out);
  }

  // locate(column) is of the thread's first channel there. Each warp leaves its sums in the piece.
  template <class Locate>
  KILN_INLINE void store(char* piece, int first_channel, Locate locate) const {
    ChannelDerivative<Layer> channels[8];
#pragma unroll
    for (int i = 0; i < 8; ++i)
      channels[i] = {params_, slot_.image,
                     smaller(first_channel + thread_ % 8 * 8, kChannels - 8) + i};
#pragma unroll 1
    for (int first = 0; first < kLines; first += kAtOnce) {
      Location locations[kAtOnce];
      Line raw[kAtOnce], results[kAtOnce];
      bool any_valid = false;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        locations[i] = locate((first + i) * 16 + thread_ / 8);
        any_valid |= locations[i].valid;
        raw[i] = kReadsRaw ? load(params_.raw, locations[i]) : Line{};
        results[i] = kConfig.from_result ? load(params_.activated, locations[i]) : Line{};
      }
      // Without both, ptxas starts on the first lines before it has asked for the last.
      __syncwarp();
      if (!any_valid) continue;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        Line line{};  // other columns hold anything, even NaNs
        if (locations[i].valid) {
          line = *reinterpret_cast<const Line*>(piece + (first + i) * 16 * kSwizzleBytes +
                                                packed_offset(thread_ / 8, thread_ % 8));
        }
        Vector<float, 8> values;
#pragma unroll
        for (int j = 0; j < 8; ++j) {
          const auto element = [&](const Line& of) { return widen_half_of<Out>(of[j / 2], j % 2); };
          values[j] = channels[j](element(line), element(raw[i]), element(results[i]));
        }
        store_if(locations[i].valid, static_cast<Out*>(params_.out) + locations[i].out,
                 narrowed<Out>(values));
      }
    }
    if constexpr (Layer::kDerivative.sums()) leave_sums(piece, channels);
  }

  // After a barrier, adds the warps' sums to the slot. Only this thread ever adds to its float, so
  // the order is fixed, and an atomic merely spares it the wait for a load.
  KILN_INLINE void add_to_slot(const char* piece, int first_channel) const {
    const float* sums = reinterpret_cast<const float*>(piece) + thread_;
    const float total =
        (sums[0] + sums[kWarpgroup]) + (sums[2 * kWarpgroup] + sums[3 * kWarpgroup]);
    if (!slot_.exists || first_channel + thread_ / 2 >= kChannels) return;
    float* to = static_cast<float*>(params_.moments) +
                (i64{slot_.index} * kChannels + first_channel) * 2 + thread_;
    if (slot_.is_fresh) {
      *to = total;
    } else {
      atomicAdd(to, total);
    }
  }

 private:
  static KILN_INLINE Line load(const void* tensor, const Location& location) {
    return load_words_if<16>(location.valid, static_cast<const Out*>(tensor) + location.out);
  }

  // Adds up the two lanes that are `distance` apart, each of which keeps half of the values.
  template <int kCount>
  KILN_INLINE Vector<float, kCount / 2> fold(const Vector<float, kCount>& values,
                                             int distance) const {
    const bool upper = (thread_ & distance) != 0;
    Vector<float, kCount / 2> kept;
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      const float low = values[i], high = values[i + kCount / 2];
      kept[i] = (upper ? high : low) + __shfl_xor_sync(~0U, upper ? low : high, distance);
    }
    return kept;
  }

  // The warp's 64 GradientSums replace the first four lines that it has read.
  KILN_INLINE void leave_sums(char* piece, const ChannelDerivative<Layer> (&channels)[8]) const {
    Vector<float, 16> sums;
#pragma unroll
    for (int i = 0; i < 16; ++i) sums[i] = channels[i / 2].sums()[i % 2];
    const Vector<float, 4> own = fold(fold(sums, 16), 8);
    __syncwarp();
    reinterpret_cast<Vector<float, 4>*>(
        piece)[thread_ / 32 * 32 + thread_ % 8 * 4 + thread_ / 8 % 4] = own;
  }

  const device::Params& params_;
  const Slot& slot_;
  int thread_;
};

}  // namespace kiln::device::hopper
