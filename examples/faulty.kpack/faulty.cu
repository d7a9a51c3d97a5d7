// Each kernel is meant to compute y[i] = 2 * x[i] for i < n. Only the first does.
// docs/debugging.md shows how the debug launcher catches the others.

__device__ long long thread_index() {
  return blockIdx.x * static_cast<long long>(blockDim.x) + threadIdx.x;
}

__global__ void correct(const float* x, float* y, long long n) {
  const long long i = thread_index();
  if (i < n) y[i] = 2 * x[i];
}

// Caught by KILN_DEBUG=1.

__global__ void illegal_address(const float* x, float* y, long long n) {
  const long long i = thread_index();
  if (i < n) y[i << 40] = 2 * x[i];
}

__global__ void misaligned_address(const float* x, float* y, long long n) {
  const long long i = thread_index();
  if (i + 1 < n) *reinterpret_cast<float2*>(y + i) = {2 * x[i], 2 * x[i + 1]};
}

// Caught by KILN_DEBUG=full.

__global__ void past_the_end(const float* x, float* y, long long n) {
  const long long i = thread_index();
  if (i <= n) y[i] = 2 * x[i];
}

__global__ void before_the_start(const float* x, float* y, long long n) {
  const long long i = thread_index();
  if (i < n) y[i - 1] = 2 * x[i];
}

__global__ void skips_the_last(const float* x, float* y, long long n) {
  const long long i = thread_index();
  if (i < n - 1) y[i] = 2 * x[i];
}

__global__ void changes_its_input(float* x, float* y, long long n) {
  const long long i = thread_index();
  if (i < n) y[i] = x[i] *= 2;
}

__global__ void divides_by_zero(const float* x, float* y, long long n) {
  const long long i = thread_index();
  if (i < n) y[i] = 2 * x[i] * x[i] / x[i];
}
