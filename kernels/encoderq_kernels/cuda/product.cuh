// A block's TILE x TILE corner of x @ weight.T, on tensor cores.
//
// The grid is [tiles of rows, tiles of columns]. `depth`, the width of x and of weight, is a
// multiple of VECTOR; the other sizes are free. A sum's order is the same in any batch.

constexpr int STEP = 32, STAGES = 3;
static_assert(TILE == 128 && THREADS == 256, "eight warps, each with 64 rows and 32 columns");

// A stage is STEP columns of x's rows, then of weight's.
typedef half_t Stages[STAGES][2][TILE * STEP];

struct Product {
    float sums[4][4][4] = {};
    const int lane = threadIdx.x % WARP;
    const int first_row = threadIdx.x / WARP / 4 * 64, first_column = threadIdx.x / WARP % 4 * 32;

    // Afterwards `stages` is free for another use.
    __device__ __forceinline__ Product(Stages& stages, const half_t* x, int rows, const half_t* weight, int columns,
                                       int depth) {
        const auto fetch_step = [&](int step) {
            fetch(stages[step % STAGES][0], x, blockIdx.x * TILE, rows, step * STEP, depth);
            fetch(stages[step % STAGES][1], weight, blockIdx.y * TILE, columns, step * STEP, depth);
            end_copy_group();
        };
        for (int step = 0; step < STAGES - 1; ++step) fetch_step(step);
        for (int step = 0; step * STEP < depth; ++step) {
            wait_for_groups_but<STAGES - 2>();
            __syncthreads();
            fetch_step(step + STAGES - 1);
            multiply(stages[step % STAGES][0], stages[step % STAGES][1]);
        }
        wait_for_copies();
        __syncthreads();
    }

    // Calls visit(row, column, sum) for each sum that this thread holds. Both count within the tile.
    template <typename Visit>
    __device__ __forceinline__ void each(Visit visit) const {
#pragma unroll
        for (int i = 0; i < 64; ++i) {
            const int m = i / 16, n = i / 4 % 4, part = i % 4;
            visit(first_row + 16 * m + part / 2 * 8 + lane / 4, first_column + 8 * n + lane % 4 * 2 + part % 2,
                  sums[m][n][part]);
        }
    }

   private:
    // The shuffle keeps the eight rows of a matrix load in different banks.
    static __device__ __forceinline__ int place(int row, int vector) { return row * STEP + (vector ^ row / 2 % 4) * VECTOR; }

    // What lies outside the matrix becomes zero.
    static __device__ __forceinline__ void fetch(half_t* to, const half_t* matrix, int top, int rows, int left, int depth) {
        const int vector = threadIdx.x % 4, column = left + vector * VECTOR;
#pragma unroll
        for (int base = 0; base < TILE; base += THREADS / 4) {
            const int row = base + threadIdx.x / 4;
            const bool present = top + row < rows && column < depth;
            copy_async(to + place(row, vector), matrix + (present ? size_t(top + row) * depth + column : 0), present);
        }
    }

    __device__ __forceinline__ void multiply(const half_t* x, const half_t* weight) {
#pragma unroll
        for (int d = 0; d < STEP / 16; ++d) {
            unsigned a[4], b[2][4];
#pragma unroll
            for (int n = 0; n < 2; ++n)
                load_matrices(b[n], weight + place(first_column + 16 * n + lane / 16 * 8 + lane % 8, 2 * d + lane / 8 % 2));
#pragma unroll
            for (int m = 0; m < 4; ++m) {
                load_matrices(a, x + place(first_row + 16 * m + lane % 16, 2 * d + lane / 16));
#pragma unroll
                for (int n = 0; n < 4; ++n) multiply_add(sums[m][n], a, b[n / 2][n % 2 * 2], b[n / 2][n % 2 * 2 + 1]);
            }
        }
    }
};
