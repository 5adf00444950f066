// out[token] = layer_norm(words[id] + positions[place of the token in its text]); a warp a token.
// Rows past the last text are zeroed, so that a bucket's padding starts out finite.

#include "common.cuh"
#include "row.cuh"

__device__ int start_of_text(const int* offsets, int count, int token) {
    int low = 0, high = count;
    while (high - low > 1) {
        const int middle = (low + high) / 2;
        if (offsets[middle] <= token) low = middle;
        else high = middle;
    }
    return offsets[low];
}

extern "C" __global__ void embed(const int* count, const int* offsets, const int* ids,
                                 const half_t* words, const half_t* positions, const half_t* gain,
                                 const half_t* bias, float eps, int rows, half_t* out) {
    const int token = (blockIdx.x * blockDim.x + threadIdx.x) / WARP;
    if (token >= rows) return;

    Row row;
    if (token < offsets[*count]) {
        row.add(words + size_t(ids[token]) * WIDTH);
        row.add(positions + size_t(token - start_of_text(offsets, *count, token)) * WIDTH);
        row.layer_norm(gain, bias, eps);
    }
    row.store(out + size_t(token) * WIDTH);
}
