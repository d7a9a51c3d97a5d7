// Kiln inside a program that uses the CUDA runtime: cudaMalloc's pointers and cudaStream_t go in as
// they are. It needs no nvcc.
#include <cuda_runtime_api.h>
#include <kiln/manager.h>

#include <algorithm>
#include <iostream>
#include <stdexcept>
#include <vector>

namespace {

constexpr const char* kSource = R"(
__global__ void increment(int* values, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) ++values[i];
})";

void check(cudaError_t result) {
  if (result != cudaSuccess) throw std::runtime_error(cudaGetErrorString(result));
}

}  // namespace

int main() try {
  if (kiln::device_count() == 0) {
    std::cout << "There is no GPU, so nothing was launched.\n";
    return 0;
  }
  kiln::KernelManager manager;
  const auto pack = kiln::KernelPack::from_source({.text = kSource}, {{.name = "increment"}});
  const auto increment = manager.get(pack, "increment");

  constexpr int kCount = 1000;
  constexpr std::size_t kBytes = kCount * sizeof(int);
  const kiln::Geometry geometry{.grid = {(kCount + 255) / 256}, .block = {256}};
  void* values = nullptr;
  check(cudaMalloc(&values, kBytes));
  check(cudaMemset(values, 0, kBytes));
  cudaStream_t own = nullptr;
  check(cudaStreamCreate(&own));

  for (cudaStream_t stream : {own, cudaStream_t{}, cudaStreamLegacy, cudaStreamPerThread}) {
    increment->launch(geometry, stream, values, kCount);
    check(cudaStreamSynchronize(stream));
  }

  std::vector<int> host(kCount);
  check(cudaMemcpy(host.data(), values, kBytes, cudaMemcpyDeviceToHost));
  check(cudaStreamDestroy(own));
  check(cudaFree(values));
  const auto right = std::ranges::count(host, 4);
  std::cout << right << " of " << kCount << " values were incremented on all four streams\n";
  return right == kCount ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
