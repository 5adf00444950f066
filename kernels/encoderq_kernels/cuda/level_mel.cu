// Cuts a clip's log-mel values off at eight decades below their highest, and scales them. One block.

#include "common.cuh"
#include "block.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) level_mel(float* values, int count) {
    float highest = negative_infinity();
#pragma unroll 8
    for (int i = threadIdx.x; i < count; i += THREADS) highest = fmaxf(highest, values[i]);
    const float least = block_max(highest) - 8;
#pragma unroll 8
    for (int i = threadIdx.x; i < count; i += THREADS) values[i] = (fmaxf(values[i], least) + 4) / 4;
}
