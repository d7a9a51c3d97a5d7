#pragma once

#include "conv/gemm_generic/sm80_mma/warp_tile.cuh"

// The tiled implicit GEMM on the tensor cores of sm_80 and later, in any type that they take.
namespace kiln::device::mma {

using namespace tiled;

template <class Layer>
class Math : public WarpTile<Layer> {
  using Base = WarpTile<Layer>;

 public:
  template <class A, class B, class Load>
  KILN_INLINE void accumulate(A a, B b, Load load_next) {
    const typename Base::template Reader<A, B> read{a, b};
#pragma unroll
    for (int part = 0; part < Base::kParts; ++part) {
      const auto fragments = read(part, [](const Vector<u32, 4>& fragment) {
        return to_operand<typename Layer::In, Ties::kAway>(fragment);
      });
      Base::multiply(this->acc_, fragments.left, fragments.right);
      load_next(part, Base::kParts);
    }
  }
};

template <class Layer>
__global__ void __launch_bounds__(Layer::kConfig.threads(), Layer::kConfig.resident)
    kernel(const __grid_constant__ ParamsOf<Layer, Params> params) {
  run<Layer, Math>(params);
}

}  // namespace kiln::device::mma
