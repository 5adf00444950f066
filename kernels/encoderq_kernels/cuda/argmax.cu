// Greedy search, with a block for each row: see decoder_reference.argmax. `watched` may be negative.

#include "common.cuh"
#include "block.cuh"
#include "fed_row.cuh"

struct Choice {
    int id;
    float watched;
};

extern "C" __global__ void __launch_bounds__(THREADS)
argmax(const FedRow* rows, const float* logits, int words, const bool* allowed, int watched, Choice* out) {
    if (rows[blockIdx.x].is_padding()) return;
    logits += size_t(blockIdx.x) * words;
    allowed += size_t(rows[blockIdx.x].rule) * words;

    // `flaw` stays zero as long as every logit is finite.
    float best = negative_infinity(), highest = best, flaw = 0;
    int chosen = 0;
#pragma unroll 8
    for (int word = threadIdx.x; word < words; word += THREADS) {
        const float logit = logits[word];
        flaw += 0 * logit;
        highest = fmaxf(highest, logit);
        if (allowed[word] & (logit > best)) best = logit, chosen = word;
    }
    // FP32 holds any token's id exactly.
    const bool is_best = best == block_max(best);
    chosen = -block_max(is_best ? -float(chosen) : negative_infinity());
    if (block_sum(flaw) != 0) chosen = -1;

    float chance = 0;
    if (watched >= 0) {
        highest = block_max(highest);
        float total = 0;
#pragma unroll 8
        for (int word = threadIdx.x; word < words; word += THREADS) total += __expf(logits[word] - highest);
        chance = __expf(logits[watched] - highest) / block_sum(total);
    }
    if (threadIdx.x == 0) out[blockIdx.x] = Choice{chosen, chance};
}
