// out = values * scale, in FP8.

#include "common.cuh"
#include "fp8.cuh"

extern "C" __global__ void quantise(const half_t* values, int vectors, fp8_t* out, float scale) {
    const int index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index >= vectors) return;
    float mine[VECTOR];
    load_vector(values + size_t(index) * VECTOR, mine);
    store_fp8(out + size_t(index) * VECTOR, mine, scale);
}
