#include <cuda_fp16.h>

constexpr int kTaps = 5;
constexpr int kHalo = kTaps / 2;

__constant__ float weights[kTaps][kTaps];

// A 5x5 filter over an image with zeros around it. A block stages one tile and its halo in shared
// memory, and each thread then computes `Each` pixels of one column.
template <class T, int Columns, int Rows, int Each>
__global__ void __launch_bounds__(Columns* Rows) filter(const T* x, T* y, int height, int width) {
  constexpr int kWide = Columns + 2 * kHalo;
  constexpr int kTall = Rows * Each + 2 * kHalo;
  __shared__ float tile[kTall][kWide];

  const int left = blockIdx.x * Columns;
  const int top = blockIdx.y * Rows * Each;
  for (int i = threadIdx.y * Columns + threadIdx.x; i < kTall * kWide; i += Columns * Rows) {
    const long long row = top + i / kWide - kHalo;
    const int column = left + i % kWide - kHalo;
    const bool inside = row >= 0 && row < height && column >= 0 && column < width;
    tile[i / kWide][i % kWide] = inside ? static_cast<float>(x[row * width + column]) : 0;
  }
  __syncthreads();

  float sums[Each] = {};
#pragma unroll
  for (int pixel = 0; pixel < Each; ++pixel) {
#pragma unroll
    for (int tap = 0; tap < kTaps * kTaps; ++tap) {
      const int r = tap / kTaps;
      const int s = tap % kTaps;
      sums[pixel] += weights[r][s] * tile[threadIdx.y * Each + pixel + r][threadIdx.x + s];
    }
  }
  const int column = left + threadIdx.x;
#pragma unroll
  for (int pixel = 0; pixel < Each; ++pixel) {
    const long long row = top + threadIdx.y * Each + pixel;
    if (row < height && column < width) y[row * width + column] = static_cast<T>(sums[pixel]);
  }
}
