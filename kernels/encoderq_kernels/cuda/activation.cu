// An activation function, in place.

#include "common.cuh"
#include "activations.cuh"

extern "C" __global__ void activation(half_t* values, int vectors) {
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
        for (int j = 0; j < VECTOR; ++j) mine[i][j] = activate(mine[i][j], ACTIVATION);
        store_vector(values + size_t(index) * VECTOR, mine[i]);
    }
}
