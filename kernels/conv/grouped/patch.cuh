#pragma once

#include "conv/grouped/config.h"
#include "device/load/box_prologue.cuh"

// How the narrow kernels bring patches to shared memory.
namespace kiln::device::grouped {

// The plane of the source that a stored tap joins to one of the destination. Negative if it joins
// none.
KILN_INLINE int source_plane(const Shape& shape, int dest, int tap) {
  const Axis a = shape.axes[2];
  const int reach = tap_reach(shape, 2, tap);
  if (!shape.transposed()) return dest * a.stride - a.pad + reach;
  const int scaled = dest + a.pad - reach;
  return scaled % a.stride == 0 ? scaled / a.stride : -1;
}

// Brings a tensor's patches. A tile's `corner` has the tensor's plane and channel.
template <Patch kPatch, Access kAccess, int kWarps, class T>
struct PatchCopy {
  static constexpr int kThreads = 32 * kWarps;
  static constexpr Box kBox = kPatch.box(kAccess, sizeof(T)).balanced(kThreads);

  static KILN_INLINE void start(char* buffer, const void* tensor, const Frame& frame,
                                const Index& corner) {
    load_box<kBox, kThreads>(reinterpret_cast<T*>(buffer), static_cast<const T*>(tensor), frame,
                             with_halo(corner));
  }

  // As await_source(), for the oldest of kStages.
  template <class Layer, int kStages>
  static KILN_INLINE void await(char* buffer, const Params& params, const Frame& frame,
                                const Index& corner) {
    await_source<Layer, kBox, kThreads, kStages - 2>(reinterpret_cast<T*>(buffer), params, frame,
                                                     with_halo(corner));
  }

 private:
  static KILN_INLINE Index with_halo(Index corner) {
    constexpr Walk kAcross = kPatch.along_w, kDown = kPatch.along_h;
    corner[0] = corner[0] * kAcross.stride + kAcross.lower;
    corner[1] = corner[1] * kDown.stride + kDown.lower;
    return corner;
  }
};

// Buffers that the whole CTA fills, with one group of cp.async each, and reads in the same order.
template <int kStages, int kStageBytes>
class Stages {
 public:
  KILN_INLINE explicit Stages(char* buffers) : buffers_(buffers) {}

  KILN_INLINE char* to_fill() { return advance(filled_); }
  // Has await(buffer) wait for the oldest. The one that was read before it may then be filled.
  template <class Await>
  KILN_INLINE const char* to_read(Await await) {
    await(buffers_ + read_);
    __syncthreads();
    return advance(read_);
  }

 private:
  KILN_INLINE char* advance(int& offset) {
    char* buffer = buffers_ + offset;
    offset = offset == (kStages - 1) * kStageBytes ? 0 : offset + kStageBytes;
    return buffer;
  }

  char* buffers_;
  int filled_ = 0;
  int read_ = 0;
};

}  // namespace kiln::device::grouped
