#pragma once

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
  static constexpr int kAhead = 4;  // passes that are loaded before they are needed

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

  // Rows for which is_pixel(row) is false are padding, and keep TMA's zeros.
  template <int kRows, class IsPixel>
  KILN_INLINE void apply(u32 buffer, IsPixel is_pixel) const {
    constexpr int kPasses = ceil_div(kRows, +kRowsPerPass);
    if (kChannels % (kVectors * kElements) != 0 && channel_ >= kChannels) return;
    u32 wanted = 0;  // a bit for each pass that is loaded and not yet stored
    Bits<16> vectors[kAhead];
    const auto load = [&](int i, int row) {
      const bool valid = (row < kRows) & is_pixel(row);
      wanted = (wanted & ~(1U << i)) | u32{valid} << i;
      vectors[i] = load_shared_if(valid, address(buffer, row));
    };
    const auto finish = [&](int i, int row) {
      store_shared_if(wanted >> i & 1, address(buffer, row), transformed(vectors[i]));
    };

    int row = opaque(thread_) / u32{kVectors};
#pragma unroll
    for (int i = 0; i < smaller(+kAhead, kPasses); ++i) load(i, row + i * kRowsPerPass);
#pragma unroll 1
    for (int lap = 0; lap < (kPasses - 1) / kAhead; ++lap) {
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        finish(i, row + i * kRowsPerPass);
        load(i, row + (kAhead + i) * kRowsPerPass);
      }
      row = opaque(row + kAhead * kRowsPerPass);
    }
#pragma unroll
    for (int i = 0; i <= (kPasses - 1) % kAhead; ++i) finish(i, row + i * kRowsPerPass);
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
