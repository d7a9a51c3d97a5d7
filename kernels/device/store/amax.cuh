#pragma once

#include "device/core/ptx.cuh"

// The largest magnitude of an output. Magnitudes are compared by their bits, so a NaN wins.
namespace kiln::device {

KILN_INLINE u32 magnitude(float value) { return __float_as_uint(value) & 0x7fffffff; }

class Amax {
 public:
  // Each atomic teaches the thread what others have found, so it soon needs no more.
  KILN_INLINE void raise(void* amax, u32 to) {
    if (to > known_) known_ = larger(to, atomicMax(static_cast<u32*>(amax), to));
  }

 private:
  u32 known_ = 0;
};

namespace clear_amax {

template <class Layer>
__global__ void kernel(float* amax) {
  follow_previous_kernel();
  *amax = 0;
}

}  // namespace clear_amax
}  // namespace kiln::device
