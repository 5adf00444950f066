// out[token] = layer_norm(scale * words[id] + positions[place of the token in its text]); a warp a token.
// Rows past the last text are zeroed, so that a bucket's padding starts out finite.
//
// `positions`, `second_segment` and `gain` may be null, and `padding_id` negative: see reference.embed.

#include "common.cuh"
#include "row.cuh"
#include "texts.cuh"

// The padding token has position 0, and the others are counted from 1.
__device__ __forceinline__ int counted_place(const int* ids, int start, int token, int padding_id) {
    if (ids[token] == padding_id) return 0;
    int others = 0;
    for (int i = start + threadIdx.x % WARP; i <= token; i += WARP) others += ids[i] != padding_id;
    return warp_sum(others);
}

extern "C" __global__ void embed(const int* count, const int* offsets, const int* splits, const int* ids,
                                 const half_t* words, const half_t* positions, const half_t* second_segment,
                                 int padding_id, float scale, const fp16_t* gain, const fp16_t* bias, float eps,
                                 int rows, OUT_T* out) {
    const int token = (blockIdx.x * blockDim.x + threadIdx.x) / WARP;
    if (token >= rows) return;

    Row row;
    if (token < offsets[*count]) {
        row.add(words + size_t(ids[token]) * WIDTH, scale);
        const int text = text_of(offsets, *count, token), start = offsets[text];
        const int place = padding_id < 0 ? token - start : counted_place(ids, start, token, padding_id);
        if (positions) row.add(positions + size_t(place) * WIDTH);
        if (second_segment && splits[text] > 0 && token - start >= splits[text]) row.add(second_segment);
        if (gain) row.norm<false>(gain, bias, eps);
    }
    row.store(out + size_t(token) * WIDTH);
}
