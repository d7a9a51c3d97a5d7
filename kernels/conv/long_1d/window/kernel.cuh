#pragma once

#include "conv/long_1d/line.cuh"
#include "conv/long_1d/window/config.h"
#include "device/core/ptx.cuh"

// Long 1-D filters, directly. A thread keeps a run of outputs and a window of inputs that slides
// along in registers, so each input and tap that it loads serves `outputs` products.
namespace kiln::device::window {

template <class Layer>
class Tile {
  static constexpr Config kConfig = Layer::kConfig;
  static constexpr int kThreads = kConfig.threads;
  static constexpr int kRun = kConfig.outputs;
  static constexpr int kTile = kConfig.tile();
  static constexpr int kChunk = kConfig.chunk;
  // Padding between runs keeps the threads' 16-byte loads in different banks.
  static constexpr int kPitch = kRun > 4 ? kRun + 4 : kRun;
  static constexpr int kRuns = kThreads + kChunk / kRun;
  using Run = Vector<float, kRun>;
  static_assert(kChunk % kRun == 0);

 public:
  KILN_INLINE Tile(const Line<Layer>& line, i64 first) : line_(line), first_(first) {}

  KILN_INLINE void accumulate(int taps) {
#pragma unroll 1
    for (int done = 0; done < taps; done += kChunk) {
      const int count = smaller(+kChunk, taps - done);
      stage(done, count);
      slide(count);
      __syncthreads();
    }
  }

  // Through shared memory, so that neighbouring threads store neighbouring outputs.
  KILN_INLINE void store() const {
    *reinterpret_cast<Run*>(inputs() + threadIdx.x * kPitch) = acc_;
    __syncthreads();
    const auto terms = line_.terms();
    const int count = line_.outputs_from(first_, kTile);
#pragma unroll 4
    for (int i = threadIdx.x; i < count; i += kThreads) line_.store(first_ + i, terms(input(i)));
  }

 private:
  static KILN_INLINE float* inputs() {
    __shared__ __align__(16) float memory[kRuns * kPitch];
    return memory;
  }
  static KILN_INLINE float* weights() {
    __shared__ __align__(16) float memory[kChunk];
    return memory;
  }
  static KILN_INLINE float& input(u32 index) {
    return inputs()[index / kRun * kPitch + index % kRun];
  }

  KILN_INLINE void stage(int done, int count) const {
    const i64 own = first_ + done + threadIdx.x;
    line_.template read_sources<kThreads, kRun>(
        own, [](int i, float value) { input(threadIdx.x + i * kThreads) = value; });
#pragma unroll 4
    for (int i = threadIdx.x; i < count; i += kThreads) {
      input(kTile + i) = line_.source(first_ + done + kTile + i);
      weights()[i] = line_.tap(done + i);
    }
    __syncthreads();
  }

  KILN_INLINE void slide(int taps) {
    const auto sources = [](int run) {
      return *reinterpret_cast<const Run*>(inputs() + (threadIdx.x + run) * kPitch);
    };
    const auto factors = [](int run) {
      return *reinterpret_cast<const Run*>(weights() + run * kRun);
    };
    Run low = sources(0);
    const int whole = taps / kRun;
#pragma unroll kConfig.unroll
    for (int run = 0; run < whole; ++run) {
      const Run high = sources(run + 1);
      multiply(low, high, factors(run), kRun);
      low = high;
    }
    // Padding the filter with zeros instead would let a NaN reach outputs that don't depend on it.
    if (taps % kRun != 0) multiply(low, sources(whole + 1), factors(whole), taps % kRun);
  }

  KILN_INLINE void multiply(const Run& low, const Run& high, const Run& weights, int taps) {
#pragma unroll
    for (int t = 0; t < kRun; ++t) {
      if (t >= taps) break;
#pragma unroll
      for (int i = 0; i < kRun; ++i)
        acc_[i] += (i + t < kRun ? low : high)[(i + t) % kRun] * weights[t];
    }
  }

  const Line<Layer>& line_;
  i64 first_;
  Run acc_{};
};

template <class Layer>
__global__ void __launch_bounds__(Layer::kConfig.threads, 4)
    kernel(const __grid_constant__ Params params) {
  constexpr i64 kTile = Layer::kConfig.tile();
  const Shape shape = resolve<Layer>(params.extents);
  const Point<int> place = unflatten<int>(blockIdx.x, ceil_div(shape.dest_size(0), kTile),
                                          shape.groups * shape.dest_channels(), 1);
  const Line<Layer> line(params, shape, place.outer, place.at[1]);
  Tile<Layer> tile(line, place.at[0] * kTile);
  follow_previous_kernel();
  tile.accumulate(shape.axes[0].filter);
  tile.store();
}

}  // namespace kiln::device::window
