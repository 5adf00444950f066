// Lists the entries of each row of `weights` that are not zero, in order; a block a row.
//
// The lists lie end to end in `terms`, in any order of rows. spans[1 + row] says where. spans[0]
// must start as zero, and its `end` counts all the terms.

#include "common.cuh"

struct Term {
    int index;
    float value;
};

struct Span {
    unsigned long long start, end;
};

constexpr int WARPS = THREADS / WARP;

extern "C" __global__ void __launch_bounds__(THREADS)
list_terms(const float* weights, int words, Span* spans, Term* terms) {
    __shared__ int counts[WARPS];
    __shared__ unsigned long long start;

    const float* row = weights + size_t(blockIdx.x) * words;
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    const int share = (words + THREADS - 1) / THREADS * WARP;
    const int first = warp * share, end = min(first + share, words);

    int count = 0;
    for (int word = first + lane; word < end; word += WARP) count += row[word] != 0;
    count = warp_sum(count);
    if (lane == 0) counts[warp] = count;
    __syncthreads();

    if (threadIdx.x == 0) {
        unsigned long long total = 0;
        for (int other = 0; other < WARPS; ++other) total += counts[other];
        start = atomicAdd(&spans[0].end, total);
        spans[1 + blockIdx.x] = {start, start + total};
    }
    __syncthreads();

    Term* next = terms + start;
    for (int other = 0; other < warp; ++other) next += counts[other];
    for (int base = first; base < end; base += WARP) {
        const int word = base + lane;
        const float value = word < end ? row[word] : 0;
        const unsigned listed = __ballot_sync(ALL_LANES, value != 0);
        if (value != 0) next[__popc(listed & ((1u << lane) - 1))] = {word, value};
        next += __popc(listed);
    }
}
