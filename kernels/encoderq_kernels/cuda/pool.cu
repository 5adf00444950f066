// One FP32 vector for each text, of unit length where the text's flag says so; a block a text.
//
// `skips` and `normalize` may be null. For a head to go on with, `out` is FP16 instead, and may be
// some of the columns of a wider array.

#include "common.cuh"

// In the order of reference.POOLING_MODES.
enum Mode { MEAN, CLS, MAX, MEAN_SQRT_LEN, WEIGHTED_MEAN, LAST_TOKEN };

typedef Precision<FP32>::type out_t;

constexpr int COLUMNS = WIDTH / VECTOR;
// The block's threads form this many groups, and each group takes every GROUPS-th token.
constexpr int GROUPS = THREADS / COLUMNS;

__device__ __forceinline__ float combine(float a, float b) {
    // Not fmaxf, which would hide a NaN.
    if (MODE == MAX) return a > b || a != a ? a : b;
    return a + b;
}

__device__ __forceinline__ float divisor(int skip, int length) {
    if (MODE == MEAN) return length - skip;
    if (MODE == MEAN_SQRT_LEN) return sqrtf(length - skip);
    if (MODE == WEIGHTED_MEAN) return 0.5f * (length - skip) * (length + skip + 1);
    return 1;
}

extern "C" __global__ void __launch_bounds__(THREADS)
pool(const int* count, const int* offsets, const int* skips, const int* normalize, const half_t* hidden,
     out_t* out, int stride) {
    __shared__ float partial[GROUPS][WIDTH];
    __shared__ float warp_squares[THREADS / WARP];

    const int text = blockIdx.x;
    if (text >= *count) return;
    const int start = offsets[text], length = offsets[text + 1] - start;
    const int skip = skips ? skips[text] : 0;
    const int first = MODE == LAST_TOKEN ? length - 1 : skip;
    const int end = MODE == CLS ? skip + 1 : length;

    const int group = threadIdx.x / COLUMNS, column = threadIdx.x % COLUMNS * VECTOR;
    if (group < GROUPS) {
        float pooled[VECTOR];
#pragma unroll
        for (int j = 0; j < VECTOR; ++j) pooled[j] = MODE == MAX ? negative_infinity() : 0;
#pragma unroll 4
        for (int token = first + group; token < end; token += GROUPS) {
            float values[VECTOR];
            load_vector(hidden + size_t(start + token) * WIDTH + column, values);
            const float weight = MODE == WEIGHTED_MEAN ? token + 1 : 1;
#pragma unroll
            for (int j = 0; j < VECTOR; ++j) pooled[j] = combine(pooled[j], weight * values[j]);
        }
#pragma unroll
        for (int j = 0; j < VECTOR; ++j) partial[group][column + j] = pooled[j];
    }
    __syncthreads();

    float squares = 0;
    for (int i = threadIdx.x; i < WIDTH; i += THREADS) {
        float value = partial[0][i];
        for (int other = 1; other < GROUPS; ++other) value = combine(value, partial[other][i]);
        value /= divisor(skip, length);
        partial[0][i] = value;
        squares += value * value;
    }
    squares = warp_sum(squares);
    if (threadIdx.x % WARP == 0) warp_squares[threadIdx.x / WARP] = squares;
    __syncthreads();

    float total = 0;
    for (int warp = 0; warp < THREADS / WARP; ++warp) total += warp_squares[warp];
    const float scale = normalize && normalize[text] ? 1.0f / fmaxf(sqrtf(total), 1e-12f) : 1.0f;
    for (int i = threadIdx.x; i < WIDTH; i += THREADS) store(out + size_t(text) * stride + i, partial[0][i] * scale);
}
