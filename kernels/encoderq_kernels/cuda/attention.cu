// Flash attention over packed texts of any lengths, on tensor cores.
//
// A block takes one head of one tile (see plan_tiles.cu) and walks through that text's keys, KEYS
// at a time, with a running softmax. It reads no other text's rows, so a text's result is the same
// in any batch, and a NaN stays in the text that made it.
//
// qkv is [tokens, 3, heads, HEAD] and out is [tokens, heads, HEAD].

#include "common.cuh"
#include "tensor_core.cuh"

constexpr int THREADS = WARPS * WARP;
// A warp owns STRIPS strips of 16 queries.
constexpr int STRIPS = ROWS / WARPS / 16;
constexpr int KEYS = 64;
// One spare vector a row keeps the eight rows of a matrix load in different banks.
constexpr int PITCH = HEAD + VECTOR;
constexpr int VECTORS_PER_ROW = HEAD / VECTOR;
static_assert(ROWS <= 2 * KEYS, "the queries borrow one stage of keys and values");

// Starts copying COUNT rows into shared memory. Those from `present` on become zero.
template <int COUNT>
__device__ __forceinline__ void fetch(half_t* to, const half_t* from, int stride, int present) {
    const int column = threadIdx.x % VECTORS_PER_ROW * VECTOR;
#pragma unroll
    for (int base = 0; base < COUNT; base += THREADS / VECTORS_PER_ROW) {
        const int row = base + threadIdx.x / VECTORS_PER_ROW;
        copy_async(to + row * PITCH + column, from + min(row, present - 1) * stride + column, row < present);
    }
}

// The four lanes that hold one row combine their values.
__device__ __forceinline__ float row_max(float value) {
    value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, 1));
    return fmaxf(value, __shfl_xor_sync(ALL_LANES, value, 2));
}

__device__ __forceinline__ float row_sum(float value) {
    value += __shfl_xor_sync(ALL_LANES, value, 1);
    return value + __shfl_xor_sync(ALL_LANES, value, 2);
}

// A warp's queries and their running softmax. A lane has a share of two rows of each strip.
struct Queries {
    unsigned q[STRIPS][HEAD / 16][4];
    float weighted[STRIPS][HEAD / 8][4] = {};
    float highest[STRIPS][2];
    float total[STRIPS][2] = {};

    __device__ __forceinline__ explicit Queries(const half_t* rows) {
        const int lane = threadIdx.x % WARP;
#pragma unroll
        for (int s = 0; s < STRIPS; ++s) {
            highest[s][0] = highest[s][1] = negative_infinity();
#pragma unroll
            for (int d = 0; d < HEAD / 16; ++d)
                load_matrices(q[s][d], rows + (s * 16 + lane % 16) * PITCH + d * 16 + lane / 16 * 8);
        }
    }

    // Takes in one stage of keys and values. A PARTIAL stage has only `present` of them, and skips
    // each 16 that are wholly absent: this is what makes short texts cheap.
    template <bool PARTIAL>
    __device__ __forceinline__ void attend(const half_t* keys, const half_t* values, int present, float scale) {
        const int lane = threadIdx.x % WARP;

        float scores[STRIPS][KEYS / 8][4] = {};
#pragma unroll
        for (int k = 0; k < KEYS / 16; ++k) {
            if (PARTIAL && k * 16 >= present) break;
#pragma unroll
            for (int d = 0; d < HEAD / 16; ++d) {
                unsigned b[4];
                load_matrices(b, keys + (k * 16 + lane / 16 * 8 + lane % 8) * PITCH + d * 16 + lane / 8 % 2 * 8);
#pragma unroll
                for (int s = 0; s < STRIPS; ++s) {
                    multiply_add(scores[s][2 * k], q[s][d], b[0], b[1]);
                    multiply_add(scores[s][2 * k + 1], q[s][d], b[2], b[3]);
                }
            }
        }

        float shift[STRIPS][2];
#pragma unroll
        for (int s = 0; s < STRIPS; ++s) {
#pragma unroll
            for (int r = 0; r < 2; ++r) {
                float top = highest[s][r];
#pragma unroll
                for (int n = 0; n < KEYS / 8; ++n) {
#pragma unroll
                    for (int c = 0; c < 2; ++c) {
                        float& score = scores[s][n][2 * r + c];
                        if (PARTIAL && n * 8 + lane % 4 * 2 + c >= present) score = negative_infinity();
                        top = fmaxf(top, score);
                    }
                }
                top = row_max(top);
                const float fade = fast_exp2((highest[s][r] - top) * scale);
                highest[s][r] = top;
                shift[s][r] = -top * scale;
                total[s][r] *= fade;
#pragma unroll
                for (int d = 0; d < HEAD / 8; ++d) {
                    weighted[s][d][2 * r] *= fade;
                    weighted[s][d][2 * r + 1] *= fade;
                }
            }
        }

#pragma unroll
        for (int k = 0; k < KEYS / 16; ++k) {
            if (PARTIAL && k * 16 >= present) break;
            // Two 16x8 sums lie in the lanes just as one 16x16 left operand does.
            unsigned weights[STRIPS][4];
#pragma unroll
            for (int s = 0; s < STRIPS; ++s) {
#pragma unroll
                for (int i = 0; i < 4; ++i) {
                    const int n = 2 * k + i / 2, r = i % 2;
                    const float left = fast_exp2(fmaf(scores[s][n][2 * r], scale, shift[s][r]));
                    const float right = fast_exp2(fmaf(scores[s][n][2 * r + 1], scale, shift[s][r]));
                    total[s][r] += left + right;
                    weights[s][i] = pack_pair(left, right);
                }
            }
#pragma unroll
            for (int d = 0; d < HEAD / 16; ++d) {
                unsigned b[4];
                load_matrices_transposed(b, values + (k * 16 + lane % 16) * PITCH + d * 16 + lane / 16 * 8);
#pragma unroll
                for (int s = 0; s < STRIPS; ++s) {
                    multiply_add(weighted[s][2 * d], weights[s], b[0], b[1]);
                    multiply_add(weighted[s][2 * d + 1], weights[s], b[2], b[3]);
                }
            }
        }
    }

    // Writes the first `present` rows, by way of shared memory so that each store is 16 bytes.
    __device__ __forceinline__ void write(half_t* scratch, half_t* out, int stride, int present) {
        const int lane = threadIdx.x % WARP;
#pragma unroll
        for (int s = 0; s < STRIPS; ++s) {
#pragma unroll
            for (int r = 0; r < 2; ++r) {
                const float share = __fdividef(1.0f, row_sum(total[s][r]));
                half_t* row = scratch + (s * 16 + r * 8 + lane / 4) * PITCH + lane % 4 * 2;
#pragma unroll
                for (int d = 0; d < HEAD / 8; ++d)
                    *reinterpret_cast<unsigned*>(row + d * 8) =
                        pack_pair(weighted[s][d][2 * r] * share, weighted[s][d][2 * r + 1] * share);
            }
        }
        __syncwarp();
        const int column = lane % VECTORS_PER_ROW * VECTOR;
#pragma unroll
        for (int base = 0; base < STRIPS * 16; base += WARP / VECTORS_PER_ROW) {
            const int row = base + lane / VECTORS_PER_ROW;
            if (row < present)
                *reinterpret_cast<uint4*>(out + row * stride + column) =
                    *reinterpret_cast<const uint4*>(scratch + row * PITCH + column);
        }
    }
};

// `scale` is the softmax's scale times log2(e). The grid is [heads, any number].
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
attention(const int4* tiles, const half_t* qkv, float scale, half_t* out) {
    // Two stages, each of KEYS keys and then KEYS values: one is fetched while the other is used.
    __shared__ __align__(16) half_t stages[2][2 * KEYS * PITCH];

    const int width = gridDim.x * HEAD, stride = 3 * width;
    const int warp_row = threadIdx.x / WARP * STRIPS * 16;
    const int tile_count = tiles[0].x;

    for (int index = blockIdx.y; index < tile_count; index += gridDim.y) {
        const int4 tile = tiles[1 + index];
        const int start = tile.x, length = tile.y, first = tile.z;
        const half_t* text = qkv + size_t(start) * stride + blockIdx.x * HEAD;
        const int my_rows = length - first - warp_row;

        const auto fetch_stage = [&](int stage, int key) {
            const half_t* row = text + size_t(key) * stride;
            fetch<KEYS>(stages[stage], row + width, stride, length - key);
            fetch<KEYS>(stages[stage] + KEYS * PITCH, row + 2 * width, stride, length - key);
        };

        fetch<ROWS>(stages[1], text + size_t(first) * stride, stride, length - first);
        fetch_stage(0, 0);
        wait_for_copies();
        __syncthreads();
        Queries queries(stages[1] + warp_row * PITCH);
        __syncthreads();

        for (int key = 0, stage = 0; key < length; key += KEYS, stage ^= 1) {
            if (key + KEYS < length) fetch_stage(stage ^ 1, key + KEYS);
            if (my_rows > 0) {
                const half_t *keys = stages[stage], *values = keys + KEYS * PITCH;
                if (key + KEYS <= length) queries.attend<false>(keys, values, KEYS, scale);
                else queries.attend<true>(keys, values, length - key, scale);
            }
            wait_for_copies();
            __syncthreads();
        }

        if (my_rows > 0) {
            half_t* to = out + size_t(start + first + warp_row) * width + blockIdx.x * HEAD;
            queries.write(stages[0] + warp_row * PITCH, to, width, my_rows);
        }
        __syncthreads();
    }
}
