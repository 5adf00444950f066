// Rotary positions, in place: turns each query and key by its place in its text; a warp a token.
// With NORM, each of their heads first goes through a root-mean-square norm.
//
// A row of qkv has HEADS queries, KV_HEADS keys and as many values, each of HEAD numbers.
// cos_sin_cache is [places, 2, HEAD / 2]: cosines, then sines. `gains` is [2, HEAD]: queries', keys'.
// `prefixes` may be null; see `launch.Texts`.

#include "common.cuh"
#include "texts.cuh"

constexpr int HALF = HEAD / 2;
constexpr int LANES_PER_HEAD = HALF / VECTOR;

// The lanes that share a head each have a vector of its first half, and one of its second.
__device__ __forceinline__ void rms_norm(float (&a)[VECTOR], float (&b)[VECTOR], const fp16_t* gain, float eps) {
    float squares = 0, gains_a[VECTOR], gains_b[VECTOR];
    load_vector(gain, gains_a);
    load_vector(gain + HALF, gains_b);
#pragma unroll
    for (int j = 0; j < VECTOR; ++j) squares += a[j] * a[j] + b[j] * b[j];
#pragma unroll
    for (int step = LANES_PER_HEAD / 2; step > 0; step /= 2) squares += __shfl_xor_sync(ALL_LANES, squares, step);
    const float scale = rsqrtf(squares / HEAD + eps);
#pragma unroll
    for (int j = 0; j < VECTOR; ++j) {
        a[j] *= scale * gains_a[j];
        b[j] *= scale * gains_b[j];
    }
}

extern "C" __global__ void rotate(const int* count, const int* offsets, const int* prefixes, const fp16_t* cos_sin_cache,
                                  const fp16_t* gains, float eps, half_t* qkv) {
    // Last block first, for the reason given in activation.cu.
    const int token = ((gridDim.x - 1 - blockIdx.x) * blockDim.x + threadIdx.x) / WARP;
    if (token >= offsets[*count]) return;
    const int text = text_of(offsets, *count, token);
    const int place = token - offsets[text] + (prefixes ? prefixes[2 * text + 1] : 0);
    const int lane = threadIdx.x % WARP, column = lane % LANES_PER_HEAD * VECTOR;

    float cosines[VECTOR], sines[VECTOR];
    load_vector(cos_sin_cache + place * HEAD + column, cosines);
    load_vector(cos_sin_cache + place * HEAD + HALF + column, sines);

    for (int first = 0; first < HEADS + KV_HEADS; first += WARP / LANES_PER_HEAD) {
        const int head = first + lane / LANES_PER_HEAD;
        // A lane with no head still takes part in the norm's shuffles.
        const bool has_head = head < HEADS + KV_HEADS;
        half_t* at = qkv + (size_t(token) * (HEADS + 2 * KV_HEADS) + head) * HEAD + column;
        float a[VECTOR] = {}, b[VECTOR] = {};
        if (has_head) {
            load_vector(at, a);
            load_vector(at + HALF, b);
        }
        if (NORM) rms_norm(a, b, gains + (head >= HEADS) * HEAD + column, eps);
#pragma unroll
        for (int j = 0; j < VECTOR; ++j) {
            const float turned = a[j] * cosines[j] - b[j] * sines[j];
            b[j] = b[j] * cosines[j] + a[j] * sines[j];
            a[j] = turned;
        }
        if (has_head) {
            store_vector(at, a);
            store_vector(at + HALF, b);
        }
    }
}
