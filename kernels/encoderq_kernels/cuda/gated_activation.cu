// out = scale * gelu(a row's first half) * its second half, with GELU in the tanh form.
// `width` is that of `out`, and both sizes count vectors.

#include "common.cuh"

extern "C" __global__ void gated_activation(const half_t* x, int width, int vectors, float scale, half_t* out) {
    const int index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index >= vectors) return;
    const half_t* from = x + (size_t(index / width) * 2 * width + index % width) * VECTOR;

    float values[VECTOR], gates[VECTOR];
    load_vector(from, values);
    load_vector(from + width * VECTOR, gates);
#pragma unroll
    for (int j = 0; j < VECTOR; ++j) {
        const float a = values[j];
        values[j] = 0.5f * scale * a * (1 + tanhf(0.7978845608f * (a + 0.044715f * a * a * a))) * gates[j];
    }
    store_vector(out + size_t(index) * VECTOR, values);
}
