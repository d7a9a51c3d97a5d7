#pragma once

#include "device/core/ptx.cuh"

// The largest magnitude of an output. Magnitudes are compared by their bits, so a NaN wins.
namespace kiln::device {

KILN_INLINE u32 magnitude(float value) { return __float_as_uint(value) & 0x7fffffff; }

class Amax {
 public:
  // Atomics on one address queue up, so a thread first looks at what others have found. That may
  // come from the L1, where it can only be too small. With no result, a warp's atomics become one.
  KILN_INLINE void raise(void* amax, u32 to) {
    if (to <= known_) return;
    asm volatile("ld.global.u32 %0, [%1];" : "=r"(known_) : "l"(amax));
    if (to > known_) atomicMax(static_cast<u32*>(amax), to);
    known_ = larger(known_, to);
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
