// out = gelu(the first half of a row of x) * its second half. `width` is out's, in vectors.

#include "common.cuh"
#include "activations.cuh"

extern "C" __global__ void gated_gelu(const half_t* x, int width, int vectors, half_t* out) {
    // Last block first, for the reason given in gelu.cu.
    const int index = (gridDim.x - 1 - blockIdx.x) * blockDim.x + threadIdx.x;
    if (index >= vectors) return;
    const half_t* from = x + (size_t(index / width) * width + index) * VECTOR;

    float values[VECTOR], gates[VECTOR];
    load_vector(from, values);
    load_vector(from + width * VECTOR, gates);
#pragma unroll
    for (int j = 0; j < VECTOR; ++j) values[j] = gelu_of(values[j]) * gates[j];
    store_vector(out + size_t(index) * VECTOR, values);
}
