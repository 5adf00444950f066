// Rotary positions, in place: turns each query and key by its place in its text; a warp a token.
//
// qkv is [tokens, 3, heads, HEAD], and cos_sin_cache is [places, 2, HEAD / 2]: cosines, then sines.

#include "common.cuh"
#include "texts.cuh"

constexpr int HALF = HEAD / 2;
constexpr int LANES_PER_HEAD = HALF / VECTOR;

extern "C" __global__ void rotate(const int* count, const int* offsets, const half_t* cos_sin_cache, int heads, half_t* qkv) {
    // Last block first, for the reason given in gelu.cu.
    const int token = ((gridDim.x - 1 - blockIdx.x) * blockDim.x + threadIdx.x) / WARP;
    if (token >= offsets[*count]) return;
    const int place = token - offsets[text_of(offsets, *count, token)];
    const int lane = threadIdx.x % WARP, column = lane % LANES_PER_HEAD * VECTOR;

    float cosines[VECTOR], sines[VECTOR];
    load_vector(cos_sin_cache + place * HEAD + column, cosines);
    load_vector(cos_sin_cache + place * HEAD + HALF + column, sines);

    // The keys' heads follow the queries'.
    for (int head = lane / LANES_PER_HEAD; head < 2 * heads; head += WARP / LANES_PER_HEAD) {
        half_t* at = qkv + (size_t(token) * 3 * heads + head) * HEAD + column;
        float a[VECTOR], b[VECTOR];
        load_vector(at, a);
        load_vector(at + HALF, b);
#pragma unroll
        for (int j = 0; j < VECTOR; ++j) {
            const float turned = a[j] * cosines[j] - b[j] * sines[j];
            b[j] = b[j] * cosines[j] + a[j] * sines[j];
            a[j] = turned;
        }
        store_vector(at, a);
        store_vector(at + HALF, b);
    }
}
