// A linear layer by Hopper's matrix instruction, which has about twice the rate of the older one.
//
// A block takes ROWS x COLUMNS of the result, and each four of its warps take 64 of those rows. The
// grid is [tiles of rows, tiles of columns]. A sum's order is the same for any shape of tile.

#include "common.cuh"
#include "activations.cuh"
#include "tensor_core.cuh"
#include "warp_group.cuh"
#include "tile_multiply.cuh"
#include "epilogue.cuh"

// A stage is STEP columns of x's rows, then of weight's.
constexpr int STEP = 64, STAGE = (ROWS + COLUMNS) * STEP;
// So many results fill one 16-byte store, and they come from this many of the instruction's 8 columns.
constexpr int RUN = 16 / sizeof(out_t), PAIRS = RUN / 2;
static_assert(THREADS == ROWS / 16 * WARP && COLUMNS >= 4 * RUN, "a warp has 16 rows, and a lane a whole run");

// The instruction gives a lane two columns of each eight. The weight's rows are put in such an
// order that those of a run are neighbours in the result.
__device__ __forceinline__ int column_at(int place) {
    return place / (4 * RUN) * 4 * RUN + place / 2 % 4 * RUN + place / 8 % PAIRS * 2 + place % 2;
}

// What lies outside the matrix becomes zero.
template <int COUNT, bool IS_WEIGHT>
__device__ __forceinline__ void fetch(half_t* to, const half_t* matrix, int top, int rows, int left, int depth) {
    const int vector = threadIdx.x % 8, column = left + vector * VECTOR;
#pragma unroll
    for (int base = 0; base < COUNT; base += THREADS / 8) {
        const int place = base + threadIdx.x / 8, row = top + (IS_WEIGHT ? column_at(place) : place);
        const bool present = row < rows && column < depth;
        const half_t* from = matrix + (present ? size_t(row) * depth + column : 0);
        copy_async(to + place * STEP + (vector ^ place % 8) * VECTOR, from, present);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
linear_hopper(const half_t* x, const half_t* weight, int depth, const half_t* bias, const int* places, out_t* out,
                 int rows, int columns, int stride, const half_t* added, int add, float scale) {
    extern __shared__ __align__(1024) half_t stages[];
    const auto fetch_step = [&](int step) {
        half_t* stage = stages + step % STAGES * STAGE;
        if (step * STEP < depth) {
            fetch<ROWS, false>(stage, x, blockIdx.x * ROWS, rows, step * STEP, depth);
            fetch<COLUMNS, true>(stage + ROWS * STEP, weight, blockIdx.y * COLUMNS, columns, step * STEP, depth);
        }
        end_copy_group();
    };

    float sums[COLUMNS / 8][4] = {};
    for (int step = 0; step < STAGES - 1; ++step) fetch_step(step);
    for (int step = 0; step * STEP < depth; ++step) {
        wait_for_groups_but<STAGES - 2>();
        publish_copies();
        __syncthreads();
        const half_t* stage = stages + step % STAGES * STAGE;
        const auto a = describe<2 * STEP>(stage + threadIdx.x / (4 * WARP) * 64 * STEP);
        const auto b = describe<2 * STEP>(stage + ROWS * STEP);
        hold(sums);
        begin_products();
#pragma unroll
        for (int d = 0; d < STEP / 16; ++d) tile_multiply(sums, a + 2 * d, b + 2 * d, true);
        end_products();
        fetch_step(step + STAGES - 1);
        wait_for_products();
        hold(sums);
    }

    const Epilogue epilogue{bias, places, out, rows, columns, stride, added, add, scale};
    const int lane = threadIdx.x % WARP, top = blockIdx.x * ROWS + threadIdx.x / WARP * 16 + lane / 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        out_t* to = epilogue.row_of(top + 8 * half);
#pragma unroll
        for (int n = 0; n < COLUMNS / 8; n += PAIRS) {
            float run[RUN];
#pragma unroll
            for (int j = 0; j < RUN; ++j) run[j] = sums[n + j / 2][2 * half + j % 2];
            epilogue.put(to, blockIdx.y * COLUMNS + 8 * n + lane % 4 * RUN, run);
        }
    }
}
