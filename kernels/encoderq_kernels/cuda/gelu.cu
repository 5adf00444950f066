// GELU in its exact (erf) form, in place.

#include "common.cuh"

// erfc by formula 7.1.26 of Abramowitz and Stegun. Its error, 1.5e-7, is far below FP16's, and it
// takes half the instructions of erff, which would be slower than the memory that feeds it.
__device__ __forceinline__ float gelu_of(float x) {
    const float t = __fdividef(1.0f, 1.0f + 0.3275911f * 0.70710678f * fabsf(x));
    const float series =
        t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
    const float tail = 0.5f * series * fast_exp2(-0.72134752f * x * x);
    return x * (x > 0 ? 1.0f - tail : tail);
}

extern "C" __global__ void gelu(half_t* values, int vectors) {
    // Last block first: the product before us left its last rows in L2, and the product after us
    // wants the first rows there.
    const int first = (gridDim.x - 1 - blockIdx.x) * blockDim.x * UNROLL + threadIdx.x;

    float mine[UNROLL][VECTOR];
#pragma unroll
    for (int i = 0; i < UNROLL; ++i) {
        const int index = first + i * blockDim.x;
        if (index < vectors) load_vector(values + size_t(index) * VECTOR, mine[i]);
    }
#pragma unroll
    for (int i = 0; i < UNROLL; ++i) {
        const int index = first + i * blockDim.x;
        if (index >= vectors) return;
#pragma unroll
        for (int j = 0; j < VECTOR; ++j) mine[i][j] = gelu_of(mine[i][j]);
        store_vector(values + size_t(index) * VECTOR, mine[i]);
    }
}
