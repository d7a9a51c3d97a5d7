"""Copies a matrix tile by tile through shared memory with TMA. Needs Hopper or later, and CuPy."""

import kiln

ROWS, COLUMNS = TILE = (32, 64)
SOURCE = """
#include <cuda/ptx>

namespace ptx = cuda::ptx;
struct alignas(64) TensorMap { unsigned long long opaque[16]; };

template <int Rows, int Columns>
__global__ void copy(const __grid_constant__ TensorMap from, const __grid_constant__ TensorMap to) {
  __shared__ alignas(128) float tile[Rows][Columns];
  __shared__ cuda::std::uint64_t barrier;
  const int corner[2] = {int(blockIdx.x * Columns), int(blockIdx.y * Rows)};

  ptx::mbarrier_init(&barrier, 1);
  ptx::fence_proxy_async(ptx::space_shared);
  ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &barrier,
                                 sizeof tile);
  ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, tile, &from, corner, &barrier);
  while (!ptx::mbarrier_try_wait_parity(&barrier, 0)) {}

  ptx::cp_async_bulk_tensor(ptx::space_global, ptx::space_shared, &to, corner, tile);
  ptx::cp_async_bulk_commit_group();
  ptx::cp_async_bulk_wait_group(ptx::n32_t<0>());
}
"""


def copy(source: object, target: object, shape: tuple[int, int]) -> None:
    """Tiles that hang over an edge are clipped by the hardware."""
    tiles = {"type": "tensor_map", "element": "f32", "box": [COLUMNS, ROWS]}
    params = {"from": tiles, "to": {**tiles, "role": "output"}}
    kernel = kiln.compile(SOURCE, f"copy<{ROWS}, {COLUMNS}>", params=params, block=1)
    grid = -(-shape[1] // COLUMNS), -(-shape[0] // ROWS)
    kernel(kiln.TensorMap.tiled(source, TILE), kiln.TensorMap.tiled(target, TILE), grid=grid)


if __name__ == "__main__":
    import cupy

    matrix = cupy.random.random((100, 200), cupy.float32)
    copied = cupy.empty_like(matrix)
    copy(matrix, copied, matrix.shape)
    print("equal:", bool((copied == matrix).all()))
