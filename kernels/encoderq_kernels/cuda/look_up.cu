// out = words[id], plus positions[position] unless that is null, in FP32; a block a token.
// A token has `stride` numbers in `ids`: its id, then its position.

#include "common.cuh"

extern "C" __global__ void look_up(const int* ids, int stride, const half_t* words, const half_t* positions, int width,
                                   float* out) {
    const int* token = ids + blockIdx.x * stride;
    for (int column = threadIdx.x; column < width; column += blockDim.x) {
        float value = load(words + size_t(token[0]) * width + column);
        if (positions) value += load(positions + token[1] * width + column);
        out[size_t(blockIdx.x) * width + column] = value;
    }
}
