// Lists the work of the attention kernel, once for all layers. A text's keys are its first `attended`
// tokens, or all if that is null or 0. `prefixes` may be null; see `launch.Texts`.
//
// One block. The order of the tiles varies from run to run, and no result depends on it.

#include "tiles.cuh"

extern "C" __global__ void plan_tiles(const int* count, const int* offsets, const int* prefixes, const int* attended,
                                      Tile* tiles) {
    __shared__ int planned;
    if (threadIdx.x == 0) planned = 0;
    __syncthreads();

    for (int text = threadIdx.x; text < *count; text += blockDim.x) {
        const int shared = prefixes ? prefixes[2 * text + 1] : 0;
        const int start = offsets[text] - shared, length = offsets[text + 1] - start;
        const int jump = shared ? prefixes[2 * text] - start : 0;
        const int keys = attended && attended[text] ? attended[text] : length;
        int tile = 1 + atomicAdd(&planned, (length - shared + ROWS - 1) / ROWS);
        for (int query = shared; query < length; query += ROWS) tiles[tile++] = {start, length, query, keys, shared, jump};
    }
    __syncthreads();
    if (threadIdx.x == 0) tiles[0].start = planned;
}
