// Rounds each row to FP8 with a scale of its own, such that out * scales[row] restores it; a block a row.
// With GATED, the row is first made as in gated_activation.cu, from a row of x that is twice as wide.

#include "common.cuh"
#include "activations.cuh"
#include "block.cuh"
#include "fp8.cuh"

constexpr int VECTORS_PER_THREAD = (WIDTH + THREADS * VECTOR - 1) / (THREADS * VECTOR);

extern "C" __global__ void __launch_bounds__(THREADS) quantise_rows(const half_t* x, float factor, fp8_t* out, float* scales) {
    // Last block first, for the reason given in activation.cu.
    const size_t row = gridDim.x - 1 - blockIdx.x;
    const half_t* from = x + row * WIDTH * (GATED ? 2 : 1);

    float values[VECTORS_PER_THREAD][VECTOR];
    // Not zero, so that a row of zeros has a finite scale.
    float largest = 1e-20f;
#pragma unroll
    for (int i = 0; i < VECTORS_PER_THREAD; ++i) {
        const int column = (i * THREADS + threadIdx.x) * VECTOR;
        if (column >= WIDTH) break;
        load_vector(from + column, values[i]);
        if (GATED) {
            float gated[VECTOR];
            load_vector(from + WIDTH + column, gated);
#pragma unroll
            for (int j = 0; j < VECTOR; ++j) values[i][j] = gated[j] * factor * activate(values[i][j], ACTIVATION);
        }
#pragma unroll
        for (int j = 0; j < VECTOR; ++j) largest = fmaxf(largest, fabsf(values[i][j]));
    }

    // A little under FP8's largest, so that rounding cannot pass it. A NaN stays one in `out`.
    const float scale = block_max(largest) / (0.999f * FP8_MAX);
    if (threadIdx.x == 0) scales[row] = scale;
#pragma unroll
    for (int i = 0; i < VECTORS_PER_THREAD; ++i) {
        const int column = (i * THREADS + threadIdx.x) * VECTOR;
        if (column < WIDTH) store_fp8(out + row * WIDTH + column, values[i], 1 / scale);
    }
}
