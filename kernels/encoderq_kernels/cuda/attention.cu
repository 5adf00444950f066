// Flash attention over packed texts of any lengths, on tensor cores.
//
// A block takes one head of one tile (see plan_tiles.cu) and walks through that text's keys, KEYS
// at a time, with a running softmax. It reads no other text's rows, so a text's result is the same
// in any batch, and a NaN stays in the text that made it. With PREFIXES, the keys and values of a
// shared prefix are the exception: they come from the text that computes it.
//
// A row of qkv has the queries' heads, then `kv_heads` of keys and of values, which groups of
// queries share. out is [tokens, heads, HEAD]. A query sees the keys up to WINDOW places away, or all
// if that is negative; with CAUSAL, none after itself. With a REACH, `bias` is [heads, 2 * REACH + 1].

#include "common.cuh"
#include "fp8.cuh"
#include "tensor_core.cuh"
#include "tiles.cuh"
#include "warp_group.cuh"

// A warp owns 16 queries.
constexpr int THREADS = ROWS / 16 * WARP;
constexpr int KEYS = 64;
// A block has registers for only so many columns of the values, so a larger head takes several blocks.
constexpr int PARTS = HEAD / COLUMNS;
// Shared memory holds rows in panels of up to 128 bytes, which is what Hopper's instruction can read.
constexpr int PANEL = HEAD < 64 ? HEAD : 64, VECTORS_PER_ROW = PANEL / VECTOR;
// A stage is KEYS keys and then as many values.
constexpr int STAGE = KEYS * (HEAD + COLUMNS);
static_assert(ROWS == 64 && KEYS == 64, "a block is the four warps that multiply together");

#if FP8
typedef fp8_t out_t;
#else
typedef half_t out_t;
#endif

// Where a row's vector lies in shared memory. The shuffle keeps the eight rows of a matrix load in
// different banks, and is the one that Hopper's instruction expects.
__device__ __forceinline__ int place(unsigned row, unsigned vector) {
    const int shuffled = vector % VECTORS_PER_ROW ^ row * VECTORS_PER_ROW / 8 % VECTORS_PER_ROW;
    return (vector / VECTORS_PER_ROW * KEYS + row) * PANEL + shuffled * VECTOR;
}

// Starts copying KEYS rows of WIDTH values into shared memory. Those from `present` on become zero.
// The first `shared` lie `jump` rows away.
template <int WIDTH>
__device__ __forceinline__ void fetch(half_t* to, const half_t* from, int stride, int present, int shared = 0, int jump = 0) {
    const int first = threadIdx.x / VECTORS_PER_ROW, vector = threadIdx.x % VECTORS_PER_ROW;
    to += place(first, vector);
    from += vector * VECTOR;
#pragma unroll
    for (int base = 0; base < KEYS; base += THREADS / VECTORS_PER_ROW) {
        const int row = base + first;
        const half_t* source = from + min(row, present - 1) * stride;
        if (PREFIXES && row < shared) source += (long long)jump * stride;
#pragma unroll
        for (int column = 0; column < WIDTH; column += PANEL)
            copy_async(to + column * KEYS + base * PANEL, source + column, row < present);
    }
}

// What a key's distance from its query does to its score. In plain attention, nothing.
struct Distances {
    const float* bias;
    // From this warp's first query to the stage's first key.
    int first;

    __device__ __forceinline__ void apply(float (&scores)[KEYS / 8][4]) const {
        if (CAUSAL && WINDOW < 0 && first + KEYS <= 1) return;
        const int lane = threadIdx.x % WARP, mine = first + lane % 4 * 2 - lane / 4;
#pragma unroll
        for (int i = 0; i < KEYS / 2; ++i) {
            const int distance = mine + i / 4 * 8 + i % 2 - i % 4 / 2 * 8;
            float& score = scores[i / 4][i % 4];
            if (REACH > 0) score += bias[min(max(distance + REACH, 0), 2 * REACH)];
            if ((WINDOW >= 0 && abs(distance) > WINDOW) || (CAUSAL && distance > 0)) score = negative_infinity();
        }
    }
};

// A warp's queries and their running softmax. A lane has a share of two rows.
struct Queries {
    unsigned q[HEAD / 16][4];
    float weighted[COLUMNS / 8][4] = {};
    float highest[2] = {negative_infinity(), negative_infinity()};
    float total[2] = {};

    __device__ __forceinline__ explicit Queries(const half_t* rows) {
        const unsigned lane = threadIdx.x % WARP;
#pragma unroll
        for (int d = 0; d < HEAD / 16; ++d) load_matrices(q[d], rows + place(lane % 16, 2 * d + lane / 16));
    }

    // Takes in a stage's scores: what was summed so far fades if a row has a much higher one.
    __device__ __forceinline__ void raise(const float (&scores)[KEYS / 8][4], float scale) {
        float top[2];
#pragma unroll
        for (int r = 0; r < 2; ++r) {
            top[r] = highest[r];
#pragma unroll
            for (int n = 0; n < KEYS / 8; ++n) top[r] = fmaxf(top[r], fmaxf(scores[n][2 * r], scores[n][2 * r + 1]));
        }
        // The highest score only keeps the weights in range, and FP16 has room for 2^8 more.
        if (!__any_sync(ALL_LANES, fmaxf(top[0] - highest[0], top[1] - highest[1]) * scale > 8)) return;
#pragma unroll
        for (int r = 0; r < 2; ++r) {
            top[r] = row_max(top[r]);
            const float fade = fast_exp2((highest[r] - top[r]) * scale);
            highest[r] = top[r];
            total[r] *= fade;
#pragma unroll
            for (int d = 0; d < COLUMNS / 8; ++d) {
                weighted[d][2 * r] *= fade;
                weighted[d][2 * r + 1] *= fade;
            }
        }
    }

    // The weights of the k-th 16 keys. Two 16x8 sums lie in the lanes just as one left operand does.
    __device__ __forceinline__ void weigh(unsigned (&weights)[4], const float (&scores)[KEYS / 8][4], int k, float scale) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const int n = 2 * k + i / 2, r = i % 2;
            const float shift = -highest[r] * scale;
            const float left = fast_exp2(fmaf(scores[n][2 * r], scale, shift));
            const float right = fast_exp2(fmaf(scores[n][2 * r + 1], scale, shift));
            total[r] += left + right;
            weights[i] = pack_pair(left, right);
        }
    }

    // Takes in one stage of keys and values. A PARTIAL stage has only `present` of them, and skips
    // each 16 that are wholly absent: this is what makes short texts cheap.
    template <bool PARTIAL>
    __device__ __forceinline__ void attend(const half_t* keys, const half_t* values, int present, float scale,
                                           Distances distances) {
        const unsigned lane = threadIdx.x % WARP;

        float scores[KEYS / 8][4] = {};
#pragma unroll
        for (int k = 0; k < KEYS / 16; ++k) {
            if (PARTIAL && k * 16 >= present) break;
#pragma unroll
            for (int d = 0; d < HEAD / 16; ++d) {
                unsigned b[4];
                load_matrices(b, keys + k * 16 * PANEL + place(lane / 16 * 8 + lane % 8, 2 * d + lane / 8 % 2));
                multiply_add(scores[2 * k], q[d], b[0], b[1]);
                multiply_add(scores[2 * k + 1], q[d], b[2], b[3]);
            }
        }
        distances.apply(scores);
#pragma unroll
        for (int i = 0; i < KEYS / 2; ++i)
            if (PARTIAL && int(i / 4 * 8 + lane % 4 * 2 + i % 2) >= present) scores[i / 4][i % 4] = negative_infinity();
        raise(scores, scale);

#pragma unroll
        for (int k = 0; k < KEYS / 16; ++k) {
            if (PARTIAL && k * 16 >= present) break;
            unsigned weights[4];
            weigh(weights, scores, k, scale);
#pragma unroll
            for (int d = 0; d < COLUMNS / 16; ++d) {
                unsigned b[4];
                load_matrices_transposed(b, values + k * 16 * PANEL + place(lane % 16, 2 * d + lane / 16));
                multiply_add(weighted[2 * d], weights, b[0], b[1]);
                multiply_add(weighted[2 * d + 1], weights, b[2], b[3]);
            }
        }
    }

#ifdef HAS_WARP_GROUPS
    // The same for a whole stage, by four warps at once.
    __device__ __forceinline__ void attend_together(const half_t* keys, const half_t* values, float scale,
                                                    Distances distances) {
        float scores[KEYS / 8][4];
        begin_products();
#pragma unroll
        for (int d = 0; d < HEAD / 16; ++d) {
            const int offset = d * 16 / PANEL * KEYS * PANEL + d * 16 % PANEL;
            group_multiply<false>(scores, q[d], describe<2 * PANEL>(keys) + offset / VECTOR, d > 0);
        }
        end_products();
        wait_for_products();
        hold(scores);
        distances.apply(scores);
        raise(scores, scale);

        unsigned weights[KEYS / 16][4];
#pragma unroll
        for (int k = 0; k < KEYS / 16; ++k) weigh(weights[k], scores, k, scale);
        hold(weights);
        hold(weighted);
        begin_products();
#pragma unroll
        for (int k = 0; k < KEYS / 16; ++k)
#pragma unroll
            for (int column = 0; column < COLUMNS; column += PANEL) {
                auto& sums = reinterpret_cast<float(&)[PANEL / 8][4]>(weighted[column / 8]);
                const int offset = column * KEYS + k * 16 * PANEL;
                group_multiply<true>(sums, weights[k], describe<2 * PANEL>(values) + offset / VECTOR, true);
            }
        end_products();
        wait_for_products();
        hold(weighted);
    }
#endif

    // Writes the first `present` rows, by way of shared memory so that each store is a whole vector.
    __device__ __forceinline__ void write(half_t* scratch, out_t* out, int stride, int present, float out_scale) {
        const unsigned lane = threadIdx.x % WARP;
#pragma unroll
        for (int r = 0; r < 2; ++r) {
            const float share = __fdividef(1.0f, row_sum(total[r]));
#pragma unroll
            for (int d = 0; d < COLUMNS / 8; ++d)
                *reinterpret_cast<unsigned*>(scratch + place(r * 8 + lane / 4, d) + lane % 4 * 2) =
                    pack_pair(weighted[d][2 * r] * share, weighted[d][2 * r + 1] * share);
        }
        __syncwarp();
        constexpr int VECTORS = COLUMNS / VECTOR;
        const int vector = lane % VECTORS;
#pragma unroll
        for (int base = 0; base < 16; base += WARP / VECTORS) {
            const int row = base + lane / VECTORS;
            if (row >= present) break;
            const half_t* from = scratch + place(row, vector);
            out_t* to = out + row * stride + vector * VECTOR;
#if FP8
            float values[VECTOR];
            load_vector(from, values);
            store_fp8(to, values, out_scale);
#else
            *reinterpret_cast<uint4*>(to) = *reinterpret_cast<const uint4*>(from);
#endif
        }
    }
};

// `scale` is the softmax's scale times log2(e). `out_scale` is for FP8 alone. The grid is
// [heads * PARTS, any number].
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
attention(const Tile* tiles, const half_t* qkv, int kv_heads, float scale, out_t* out, float out_scale,
          const fp16_t* bias) {
    // Two stages: one is fetched while the other is used.
    extern __shared__ __align__(1024) half_t stages[][STAGE];

    const int heads = gridDim.x / PARTS, head = blockIdx.x / PARTS, first_column = blockIdx.x % PARTS * COLUMNS;
    const int width = heads * HEAD, stride = width + 2 * kv_heads * HEAD;
    const int key_column = width + head / (heads / kv_heads) * HEAD;
    const int value_column = key_column + kv_heads * HEAD + first_column;
    const int warp_row = threadIdx.x / WARP * 16;
    const int tile_count = tiles[0].start;

    // Scores are scaled later and the bias must not be, so it is made that much larger.
    __shared__ float head_bias[2 * REACH + 1];
    if (REACH > 0)
        for (int i = threadIdx.x; i <= 2 * REACH; i += THREADS)
            head_bias[i] = load(bias + head * (2 * REACH + 1) + i) * (1.44269504f / scale);

    for (int index = blockIdx.y; index < tile_count; index += gridDim.y) {
        const Tile tile = tiles[1 + index];
        const int start = tile.start, length = tile.length, first = tile.first_query;
        const half_t* text = qkv + size_t(start) * stride;
        const int my_rows = length - first - warp_row;
        // Every query sees a key of the first stage, so its highest score is finite from then on.
        const int first_key = WINDOW < 0 ? 0 : max(first - WINDOW, 0);
        const int end = CAUSAL || WINDOW >= 0 ? min(first + ROWS + (CAUSAL ? 0 : WINDOW), tile.keys) : tile.keys;
        const auto distances_from = [&](int key) { return Distances{head_bias, key - first - warp_row}; };

        const auto fetch_stage = [&](int stage, int key) {
            const half_t* row = text + size_t(key) * stride;
            fetch<HEAD>(stages[stage], row + key_column, stride, end - key, tile.shared - key, tile.jump);
            fetch<COLUMNS>(stages[stage] + KEYS * HEAD, row + value_column, stride, end - key, tile.shared - key, tile.jump);
        };
        const auto wait_for_stage = [] {
            wait_for_copies();
            publish_copies();
            __syncthreads();
        };

        // The queries borrow the second stage on their way to the registers.
        fetch<HEAD>(stages[1], text + size_t(first) * stride + head * HEAD, stride, length - first);
        fetch_stage(0, first_key);
        wait_for_stage();
        Queries queries(stages[1] + warp_row * PANEL);
        __syncthreads();

        int key = first_key, stage = 0;
        for (; key + KEYS <= end; key += KEYS, stage ^= 1) {
            if (key + KEYS < end) fetch_stage(stage ^ 1, key + KEYS);
            const half_t *keys = stages[stage], *values = keys + KEYS * HEAD;
#ifdef HAS_WARP_GROUPS
            queries.attend_together(keys, values, scale, distances_from(key));
#else
            if (my_rows > 0) queries.attend<false>(keys, values, KEYS, scale, distances_from(key));
#endif
            wait_for_stage();
        }

        if (my_rows > 0) {
            const half_t *keys = stages[stage], *values = keys + KEYS * HEAD;
            if (key < end) queries.attend<true>(keys, values, end - key, scale, distances_from(key));
            out_t* to = out + size_t(start + first + warp_row) * width + head * HEAD + first_column;
            queries.write(stages[stage ^ 1] + warp_row * PANEL, to, width, my_rows, out_scale);
        }
        __syncthreads();
    }
}
