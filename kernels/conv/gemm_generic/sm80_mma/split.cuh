#pragma once

#include "conv/gemm_generic/sm80_mma/warp_tile.cuh"

// Strict f32 on the tensor cores of sm_80 and later. Each value is split in registers into a high
// and a low TF32 part, and three MMAs make every product but that of the low parts.
namespace kiln::device::split_mma {

using namespace tiled;

// It keeps the last bit of a subnormal value within TF32's range.
constexpr float kScale = 0x1p13F;

// Adding a value to 2^13 times itself rounds its last 13 bits away.
template <int kCount>
KILN_INLINE void split(Vector<u32, 4> (&high)[kCount], Vector<u32, 4> (&low)[kCount]) {
  constexpr float kShifted = kScale * 0x1p13F;
#pragma unroll
  for (int i = 0; i < 4 * kCount; ++i) {
    const float value = __uint_as_float(high[i / 4][i % 4]);
    const float rounded = __fmaf_rn(value, -kShifted, __fmul_rn(value, kShifted + kScale));
    high[i / 4][i % 4] = bits_of(rounded);
    low[i / 4][i % 4] = bits_of(__fmaf_rn(value, kScale, -rounded));
  }
}

template <class Layer>
class Math : public WarpTile<Layer> {
  using Base = WarpTile<Layer>;
  static constexpr int kEach = 8 * Base::kColumnFragments, kSums = Base::kRowFragments * kEach;

 public:
  // The tensor cores truncate as they add, so they sum only one stage, and ordinary cores the rest.
  template <class A, class B, class Load>
  KILN_INLINE void accumulate(A a, B b, Load load_next) {
    const typename Base::template Reader<A, B> read{a, b};
    typename Base::Sums stage = {};
#pragma unroll
    for (int part = 0; part < Base::kParts; ++part) {
      typename Base::Fragments high = read(part, [](auto fragment) { return fragment; }), low;
      split(high.right, low.right);
      split(high.left, low.left);
      Base::multiply(stage, low.left, high.right);
      Base::multiply(stage, high.left, low.right);
      Base::multiply(stage, high.left, high.right);
      load_next(part, Base::kParts);
    }

    float checks[4] = {};
#pragma unroll
    for (int i = 0; i < kSums; ++i) checks[i % 4] += at(stage, i);
    if (isfinite(checks[0] + checks[1] + (checks[2] + checks[3]))) {
#pragma unroll
      for (int i = 0; i < kSums; ++i) at(this->acc_, i) += at(stage, i) * (1 / (kScale * kScale));
    } else {
      accumulate_unsplit(a, b);
    }
  }

 private:
  static KILN_INLINE float& at(typename Base::Sums& sums, int i) {
    return sums[i / kEach][i % kEach / 4][i % 4];
  }

  // The parts of an infinity are NaNs, and scaled values may overflow.
  template <class A, class B>
  KILN_INLINE void accumulate_unsplit(A a, B b) {
#pragma unroll 1
    for (int depth = 0; depth < Layer::kConfig.depth; ++depth) {
      Base::visit_each(this->acc_, [&](int row, int column, float& sum) {
        sum += a.elements[A::swizzle(A::offset(row, depth))] *
               b.elements[B::swizzle(B::offset(column, depth))];
      });
    }
  }
};

template <class Layer>
__global__ void __launch_bounds__(Layer::kConfig.threads(), Layer::kConfig.resident)
    kernel(const __grid_constant__ ParamsOf<Layer, Params> params) {
  run<Layer, Math>(params);
}

}  // namespace kiln::device::split_mma
