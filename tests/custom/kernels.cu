// What the tests bind ops to, written as a user would.

#define TILE 8

extern "C" __global__ void __launch_bounds__(TILE *TILE)
    tiled_product(const float *a, const float *b, float *c, int m, int n, int k) {
  __shared__ float left[TILE][TILE], right[TILE][TILE];
  const int x = threadIdx.x, y = threadIdx.y;
  const int row = blockIdx.y * blockDim.y + y, column = blockIdx.x * blockDim.x + x;
  float sum = 0;
  for (int first = 0; first < k; first += TILE) {
    left[y][x] = row < m && first + x < k ? a[row * k + first + x] : 0;
    right[y][x] = column < n && first + y < k ? b[(first + y) * n + column] : 0;
    __syncthreads();
    for (int i = 0; i < TILE; ++i)
      sum += left[y][i] * right[i][x];
    __syncthreads();
  }
  if (row < m && column < n)
    c[row * n + column] = sum;
}

__device__ __forceinline__ float warp_sum(float value) {
  for (int offset = warpSize / 2; offset > 0; offset /= 2)
    value += __shfl_down_sync(0xffffffff, value, offset);
  return __shfl_sync(0xffffffff, value, 0);
}

__global__ void softmax_rows(const float *x, float *y, int64_t columns) {
  x += blockIdx.x * columns;
  y += blockIdx.x * columns;
  float sum = 0;
  for (int i = threadIdx.x; i < columns; i += blockDim.x)
    sum += y[i] = expf(x[i]);
  sum = warp_sum(sum);
  for (int i = threadIdx.x; i < columns; i += blockDim.x)
    y[i] /= sum;
}

__global__ void quick_gelu(const float *x, const float *unused, float *y, size_t count,
                           float slope) {
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
    y[i] = unused ? 0 : x[i] / (1 + __expf(-slope * x[i]));
}

__global__ void leaves_early(const float *x, float *y) {
  if (threadIdx.x > 0)
    return;
  __syncthreads();
  *y = *x;
}
