#pragma once

#include "device/core/extent.cuh"
#include "device/core/predicated.cuh"
#include "device/core/sm90_barrier.cuh"
#include "device/core/sm90_tiling.h"
#include "device/load/prologue.cuh"
#include "device/mma/sm80_mma.cuh"

namespace kiln::device::hopper {

// TMA can't transform what it loads, so warps of their own apply the prologue to each stage in
// place, before the consumers get it. A row of the stage holds a chunk of a pixel's channels, with
// TMA's swizzle. A thread takes the same 16 bytes of each row, and so keeps its coefficients.
template <class Layer>
class StageTransform {
  using In = typename Layer::In;
  static constexpr int kRowBytes = Layer::kConfig.chunk_bytes;
  static constexpr int kChannels = Layer::kShape.source_channels();
  static constexpr int kElements = 16 / sizeof(In), kVectors = kRowBytes / 16;
  static constexpr int kThreads = 32 * Layer::kConfig.tiling.transformers;
  static constexpr int kRowsPerPass = kThreads / kVectors;
  static constexpr int kBatch = 4;  // passes whose loads overlap

 public:
  // For the chunk that starts at `channel`. The image must exist.
  KILN_INLINE StageTransform(const device::Params& params, int image, int channel, u32 thread)
      : thread_(thread), channel_(channel + thread % kVectors * kElements) {
    const int first = smaller(channel_, (kChannels - 1) / kElements * kElements);
#pragma unroll
    for (int i = 0; i < kElements; ++i) {
      transforms_[i] = {params, image,
                        kChannels % kElements == 0 ? first + i : smaller(first + i, kChannels - 1)};
    }
  }

  // Of some images' coefficients, for a tile whose stages are too short to hide a trip to the L2.
  static KILN_INLINE void prefetch(const device::Params& params, const Range& images, u32 thread) {
    constexpr int kPerSector = 8;
#pragma unroll 1
    for (i64 i = i64{images.begin} * kChannels + thread * kPerSector;
         i < i64{images.end} * kChannels; i += kThreads * kPerSector) {
      if constexpr (Layer::kPrologue.a) prefetch_to_l1(static_cast<const float*>(params.a) + i);
      if constexpr (Layer::kPrologue.b) prefetch_to_l1(static_cast<const float*>(params.b) + i);
    }
  }

  // Rows for which is_pixel(row) is false are padding, and keep TMA's zeros.
  template <class IsPixel>
  KILN_INLINE void operator()(u32 buffer, const Range& rows, IsPixel is_pixel) const {
    if (kChannels % (kVectors * kElements) != 0 && channel_ >= kChannels) return;
#pragma unroll 1
    for (int first = rows.begin + thread_ / kVectors; first < rows.end;
         first += kBatch * kRowsPerPass) {
      first = opaque(first);
      bool wanted[kBatch];
      Bits<16> vectors[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int row = first + i * kRowsPerPass;
        wanted[i] = (row < rows.end) & is_pixel(row);
        vectors[i] = load_shared_if(wanted[i], address(buffer, row));
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        store_shared_if(wanted[i], address(buffer, first + i * kRowsPerPass),
                        transformed(vectors[i]));
      }
    }
  }

 private:
  KILN_INLINE u32 address(u32 buffer, int row) const {
    const u32 plain = buffer + row * kRowBytes + thread_ % kVectors * 16;
    return plain ^ plain / kSwizzleBytes % kVectors * 16;
  }

  KILN_INLINE Bits<16> transformed(const Bits<16>& bits) const {
    Vector<float, kElements> values;
#pragma unroll
    for (int i = 0; i < kElements; ++i) {
      if constexpr (kPacksInPairs<In>) {
        values[i] = transforms_[i](widen_half_of<In>(bits[i / 2], i % 2));
      } else {
        values[i] = transforms_[i](__uint_as_float(bits[i]));
      }
      if (kChannels % kElements != 0 && channel_ + i >= kChannels) values[i] = 0;
    }
    return to_operand<In>(narrowed<In>(values));
  }

  // Given an `if`, the compiler would branch around each vector's arithmetic, and overlap none.
  static KILN_INLINE Bits<16> load_shared_if(bool valid, u32 from) {
    Bits<16> bits{};
    asm volatile("{.reg .pred p;\nsetp.ne.b32 p, %5, 0;\n@p ld.shared.v4.b32 {%0,%1,%2,%3}, [%4];}"
                 : "+r"(bits[0]), "+r"(bits[1]), "+r"(bits[2]), "+r"(bits[3])
                 : "r"(from), "r"(u32{valid})
                 : "memory");
    return bits;
  }
  static KILN_INLINE void store_shared_if(bool valid, u32 to, const Bits<16>& bits) {
    asm volatile(
        "{.reg .pred p;\nsetp.ne.b32 p, %1, 0;\n@p st.shared.v4.b32 [%0], {%2,%3,%4,%5};}" ::"r"(
            to),
        "r"(u32{valid}), "r"(bits[0]), "r"(bits[1]), "r"(bits[2]), "r"(bits[3])
        : "memory");
  }

  u32 thread_;
  int channel_;  // the first of the thread's
  Transform<Layer> transforms_[kElements];
};

}  // namespace kiln::device::hopper
