// out = x + residual. `out` may be `residual`, and both are of SUM_T.

#include "common.cuh"

extern "C" __global__ void add(const half_t* x, const SUM_T* residual, int vectors, SUM_T* out) {
    const size_t index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index >= vectors) return;

    float values[VECTOR], sums[VECTOR];
    load_vector(x + index * VECTOR, values);
    load_vector(residual + index * VECTOR, sums);
#pragma unroll
    for (int j = 0; j < VECTOR; ++j) sums[j] += values[j];
    store_vector(out + index * VECTOR, sums);
}
