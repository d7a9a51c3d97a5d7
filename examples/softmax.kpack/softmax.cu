__global__ void exponential(const float* x, float* y, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = expf(x[i]);
}

// One block. Each thread leaves its part in the workspace.
__global__ void sum(const float* x, float* parts, float* total, int n) {
  float part = 0;
  for (int i = threadIdx.x; i < n; i += blockDim.x) part += x[i];
  parts[threadIdx.x] = part;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (int i = 1; i < blockDim.x; ++i) part += parts[i];
  *total = part;
}

__global__ void divide(const float* x, const float* by, float* y, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = x[i] / *by;
}
