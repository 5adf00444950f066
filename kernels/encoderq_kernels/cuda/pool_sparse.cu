// SPLADE: each word's weight in each text, from the logits x @ weight.T + bias. See reference.pool_sparse.
//
// The logits, one for each token and word, would take gigabytes, so they never leave the block.
// `out` is [texts, words], and must start as zero.

#include "common.cuh"
#include "tensor_core.cuh"
#include "product.cuh"
#include "texts.cuh"

// The rows of a tile are shared out among the threads of one word.
constexpr int SHARE = TILE / (THREADS / TILE);

union Shared {
    Stages stages;
    struct {
        // The extra columns spread the rows over the banks.
        half_t sums[TILE][TILE + VECTOR];
        int texts[TILE];
    } tile;
};

__device__ __forceinline__ float weight_of(float logit) {
    if (logit <= 0) return 0;
    return LOG_TWICE ? log1pf(log1pf(logit)) : log1pf(logit);
}

// For the maximum, `pooled` is still a logit: the logarithm keeps the order, so it is taken once.
__device__ __forceinline__ void contribute(float* out, float pooled) {
    if (pooled == 0) return;
    // As unsigned integers, positive floats keep their order, and NaN is above them all.
    if (SUM) atomicAdd(out, pooled);
    else atomicMax(reinterpret_cast<unsigned*>(out), __float_as_uint(weight_of(pooled)));
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
pool_sparse(const int* count, const int* offsets, const half_t* x, const half_t* weight, const half_t* bias,
            int words, int depth, float* out) {
    __shared__ __align__(16) Shared shared;
    auto& tile = shared.tile;
    const int tokens = offsets[*count], top = blockIdx.x * TILE;

    Product(shared.stages, x, tokens, weight, words, depth).each([&](int row, int column, float sum) {
        store(&tile.sums[row][column], sum);
    });
    if (threadIdx.x < TILE) tile.texts[threadIdx.x] = text_of(offsets, *count, top + threadIdx.x);
    __syncthreads();

    const int column = threadIdx.x % TILE, word = blockIdx.y * TILE + column;
    if (word >= words) return;
    const float own_bias = load(bias + word);
    const int first = threadIdx.x / TILE * SHARE, end = min(first + SHARE, tokens - top);
    float pooled = 0;
    for (int row = first; row < end; ++row) {
        const float logit = load(&tile.sums[row][column]) + own_bias;
        if (SUM) pooled += weight_of(logit);
        else if (logit > pooled || logit != logit) pooled = logit;
        if (row + 1 == end || tile.texts[row + 1] != tile.texts[row]) {
            contribute(out + size_t(tile.texts[row]) * words + word, pooled);
            pooled = 0;
        }
    }
}
