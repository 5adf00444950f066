// Moves the keys and values of the guess that the last step accepted to the end of its sequence's
// cache. The grid is [rows, layers], and `width` counts vectors.

#include "fed_row.cuh"

extern "C" __global__ void keep_accepted(const FedRow* rows, uint4* cache, int slots, int places, int width) {
    const FedRow& row = rows[blockIdx.x];
    if (row.is_padding() || row.number) return;
    uint4* mine = cache + (size_t(blockIdx.y) * slots + row.slot) * places * width;
    // The two ranges may overlap. Tokens only move towards the start, so this order is safe.
    for (int column = threadIdx.x; column < width; column += blockDim.x)
        for (int n = 0; n < row.moved; ++n)
            mine[(row.past - row.moved + n) * width + column] = mine[(row.moved_from + n) * width + column];
}
