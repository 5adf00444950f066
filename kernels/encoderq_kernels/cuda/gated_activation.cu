// out = scale * activation(the first half of a row of x) * its second half.
// `width` is that of `out`, and both sizes count vectors.

#include "common.cuh"
#include "activations.cuh"

extern "C" __global__ void gated_activation(const half_t* x, int width, int vectors, float scale, half_t* out) {
    // Last block first, for the reason given in activation.cu.
    const int index = (gridDim.x - 1 - blockIdx.x) * blockDim.x + threadIdx.x;
    if (index >= vectors) return;
    const half_t* from = x + (size_t(index / width) * width + index) * VECTOR;

    float gates[VECTOR], values[VECTOR];
    load_vector(from, gates);
    load_vector(from + width * VECTOR, values);
#pragma unroll
    for (int j = 0; j < VECTOR; ++j) values[j] *= scale * activate(gates[j], ACTIVATION);
    store_vector(out + size_t(index) * VECTOR, values);
}
