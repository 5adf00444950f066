// Greedy search, with a block for each row: see decoder_reference.argmax. `watched` may be negative.

#include "common.cuh"
#include "block.cuh"
#include "fed_row.cuh"

struct Choice {
    int id;
    float log_probability, watched;
};

// The highest logit that a thread has seen, and after `merge`, that any has.
struct Best {
    float logit = negative_infinity();
    int word = 0;

    __device__ __forceinline__ void offer(bool is_allowed, float other, int its_word) {
        if (is_allowed & (other > logit)) logit = other, word = its_word;
    }

    __device__ __forceinline__ void merge() {
        const float highest = block_max(logit);
        // FP32 holds any token's id exactly.
        word = -block_max(logit == highest ? -float(word) : negative_infinity());
        logit = highest;
    }
};

extern "C" __global__ void __launch_bounds__(THREADS)
argmax(const FedRow* rows, const float* logits, int words, const bool* allowed, int watched, int first_time,
       Choice* out) {
    if (rows[blockIdx.x].is_padding()) return;
    logits += size_t(blockIdx.x) * words;
    allowed += size_t(rows[blockIdx.x].rule) * words;
    const int earliest = rows[blockIdx.x].earliest, least_time = max(first_time, earliest);

    // `flaw` stays zero as long as every logit is finite.
    Best text, time;
    float highest = negative_infinity(), flaw = 0;
#pragma unroll 8
    for (int word = threadIdx.x; word < words; word += THREADS) {
        const float logit = logits[word];
        flaw += 0 * logit;
        highest = fmaxf(highest, logit);
        text.offer(allowed[word] & (word < first_time), logit, word);
        time.offer(allowed[word] & (word >= least_time), logit, word);
    }
    text.merge();
    time.merge();
    highest = block_max(highest);

    // Sums of probabilities: of the allowed tokens as shares of the best one's, and of all.
    const float top = fmaxf(text.logit, time.logit);
    float texts = 0, times = 0, total = 0;
#pragma unroll 8
    for (int word = threadIdx.x; word < words; word += THREADS) {
        const float share = allowed[word] ? __expf(logits[word] - top) : 0;
        texts += word < first_time ? share : 0;
        times += word >= least_time ? share : 0;
        total += __expf(logits[word] - highest);
    }
    texts = block_sum(texts);
    times = block_sum(times);
    total = block_sum(total);
    flaw = block_sum(flaw);
    if (threadIdx.x != 0) return;

    const bool is_due = earliest > 0 && times > __expf(text.logit - top);
    const Best best = is_due || time.logit > text.logit ? time : text;
    out[blockIdx.x] = Choice{
        flaw == 0 ? best.word : -1,
        best.logit - top - __logf(is_due ? times : texts + times),
        watched < 0 ? 0 : __expf(logits[watched] - highest) / total,
    };
}
