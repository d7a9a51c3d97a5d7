"""Sums each row of a matrix with CUB's block reduction. Run it with CuPy installed."""

import kiln

SOURCE = """
#include <cub/block/block_reduce.cuh>

template <int Threads>
__global__ void row_sums(const float* matrix, float* sums, int rows, int columns) {
  using Reduce = cub::BlockReduce<float, Threads>;
  __shared__ typename Reduce::TempStorage storage;
  const float* row = matrix + static_cast<long long>(blockIdx.x) * columns;
  float part = 0;
  for (int i = threadIdx.x; i < columns; i += Threads) part += row[i];
  const float total = Reduce(storage).Sum(part);
  if (threadIdx.x == 0) sums[blockIdx.x] = total;
}
"""


def build() -> kiln.Kernel:
    return kiln.compile(
        SOURCE,
        "row_sums<256>",
        params={
            "matrix": "const f32*[rows * columns]",
            "sums": "output f32*[rows]",
            "rows": "i32",
            "columns": "i32",
        },
        grid="rows",
        block=256,
    )


if __name__ == "__main__":
    import cupy

    matrix = cupy.ones((4, 1000), cupy.float32)
    sums = cupy.empty(4, cupy.float32)
    build()(matrix, sums, *matrix.shape)
    print(sums)
