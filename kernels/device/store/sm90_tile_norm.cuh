#pragma once

#include "device/core/predicated.cuh"
#include "device/store/channel_norm.cuh"
#include "device/store/location.cuh"
#include "device/store/sm90_packed.cuh"

namespace kiln::device::hopper {

// Stores a staged tile that holds every channel of its pixels, and its channel norm. A few lanes
// share each pixel, and keep the same channels throughout.
template <class Layer>
class TileNorm {
  using Out = typename Layer::Out;
  using Formula = ChannelNorm<Layer>;
  static constexpr Tiling kTiling = Layer::kConfig.tiling;
  static constexpr int kVectors = Formula::kChannels / 8;
  static constexpr int kLanes = kVectors <= 12 ? 4 : kVectors <= 24 ? 8 : kVectors <= 48 ? 16 : 32;
  static constexpr int kEach = ceil_div(+kVectors, +kLanes);
  static constexpr int kColumnsPerPass = kTiling.tile_consumers() * kWarpgroup / kLanes;
  static_assert(Formula::kChannels % 8 == 0 && Formula::kChannels <= kTiling.rows());
  static_assert(kTiling.piece >= kTiling.own_columns() && kTiling.buffers == kTiling.blocks);

 public:
  // `thread` counts within the tile's consumers.
  KILN_INLINE TileNorm(const device::Params& params, u32 thread)
      : params_(params), thread_(thread) {
#pragma unroll
    for (int i = 0; i < 8 * kEach; ++i)
      terms_[i] = Formula::terms(params, smaller(vector(i / 8), kVectors - 1) * 8 + i % 8);
  }

  // `tile` has a piece for each block, and locate(column) gives a pixel's first channel.
  template <class Locate>
  KILN_INLINE void store(const char* tile, Locate locate) const {
    constexpr int kColumns = kTiling.own_columns(), kPieceBytes = kTiling.piece_bytes();
#pragma unroll 1
    for (int first = 0; first < kColumns; first += kColumnsPerPass) {
      const int column = first + thread_ / kLanes;
      const Location location = locate(column);
      float values[8 * kEach];
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        Bits<16> bits{};
        if (has(i)) {
          bits = *reinterpret_cast<const Bits<16>*>(
              tile + vector(i) / 8 * kPieceBytes +
              packed_offset(smaller(column, kColumns - 1), vector(i) % 8));
        }
        if constexpr (!Formula::kConfig.in_place) store_vector(params_.out, location, i, bits);
#pragma unroll
        for (int j = 0; j < 8; ++j) values[8 * i + j] = widen_half_of<Out>(bits[j / 2], j % 2);
      }
      const float factor = normalise(values);
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        Vector<float, 8> results;
#pragma unroll
        for (int j = 0; j < 8; ++j)
          results[j] = Formula::finish(params_, values[8 * i + j], factor, terms_[8 * i + j]);
        store_vector(params_.normalized, location, i, narrowed<Out>(results));
      }
    }
  }

 private:
  KILN_INLINE int vector(int i) const { return i * kLanes + thread_ % kLanes; }
  KILN_INLINE bool has(int i) const { return vector(i) < kVectors; }

  KILN_INLINE void store_vector(void* tensor, const Location& pixel, int i,
                                const Bits<16>& bits) const {
    store_if(pixel.valid && has(i), static_cast<Out*>(tensor) + pixel.out + 8 * vector(i), bits);
  }

  // Of term(value) over a pixel's channels.
  template <class Term>
  KILN_INLINE float sum(const float (&values)[8 * kEach], Term term) const {
    float total = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      float part = term(values[8 * i]);
#pragma unroll
      for (int j = 1; j < 8; ++j) part += term(values[8 * i + j]);
      if (has(i)) total += part;
    }
#pragma unroll
    for (int step = 1; step < kLanes; step *= 2) total += __shfl_xor_sync(~0U, total, step);
    return total;
  }

  // Centres the values if the norm does, and gives what they are then multiplied by.
  KILN_INLINE float normalise(float (&values)[8 * kEach]) const {
    if constexpr (Formula::kCentres) {
      const float mean = sum(values, [](float v) { return v; }) / Formula::kChannels;
#pragma unroll
      for (float& value : values) value -= mean;
    }
    return Formula::factor(params_, sum(values, [](float v) { return v * v; }));
  }

  const device::Params& params_;
  u32 thread_;
  typename Formula::Terms terms_[8 * kEach];
};

}  // namespace kiln::device::hopper
