// Lists the work of the attention kernel, once for all layers: a tile is up to ROWS queries of one
// text. tiles[0].x is their number, and each later entry is {text's start, its length, first query, its
// keys}. A text's keys are its first `attended` tokens, or all if that is null or 0.
//
// One block. The order of the tiles varies from run to run, and no result depends on it.

extern "C" __global__ void plan_tiles(const int* count, const int* offsets, const int* attended, int4* tiles) {
    __shared__ int planned;
    if (threadIdx.x == 0) planned = 0;
    __syncthreads();

    for (int text = threadIdx.x; text < *count; text += blockDim.x) {
        const int start = offsets[text], length = offsets[text + 1] - start;
        const int keys = attended && attended[text] ? attended[text] : length;
        int tile = 1 + atomicAdd(&planned, (length + ROWS - 1) / ROWS);
        for (int query = 0; query < length; query += ROWS) tiles[tile++] = make_int4(start, length, query, keys);
    }
    __syncthreads();
    if (threadIdx.x == 0) tiles[0] = make_int4(planned, 0, 0, 0);
}
