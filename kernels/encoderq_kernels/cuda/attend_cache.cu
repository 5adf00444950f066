// The decoder's attention, with a block for each head of each row. The grid is [heads, rows].
//
// With SELF, `fed` has each row's query, key and value. The row sees its slot's past and the rows
// that its packed mask names, and stores its own key and value. Otherwise `fed` has queries alone,
// and the row sees the encoder's states.
//
// Keys are numbered by their positions, wherever they lie. So every sum has the same order with
// lookahead and without, and in any batch.

#include "common.cuh"
#include "fed_row.cuh"

// A team of lanes takes one key at a time, and keeps a running softmax of its own.
constexpr int TEAM = HEAD / VECTOR, TEAMS = THREADS / TEAM, UNROLL = 4;
constexpr int MAX_FED = WARP * MASK_WORDS;
constexpr float LOG2_E = 1.4426950409f;
static_assert(THREADS >= MAX_FED, "a thread reads one bit of the mask");

// `bias` is null, or [heads, reach + 1].
extern "C" __global__ void __launch_bounds__(THREADS)
attend_cache(const FedRow* rows, const half_t* fed, half_t* cache, int places, const half_t* bias, int reach,
             half_t* out) {
    __shared__ int seen[MAX_FED];
    __shared__ float highs[TEAMS], totals[TEAMS], sums[TEAMS][HEAD];

    const FedRow& row = rows[blockIdx.y];
    if (row.is_padding()) return;
    const int team = threadIdx.x / TEAM, own = threadIdx.x % TEAM * VECTOR;
    const int width = gridDim.x * HEAD, stride = (SELF ? 3 : 1) * width, column = blockIdx.x * HEAD + own;
    const half_t* mine = fed + size_t(blockIdx.y) * stride + column;
    half_t* slot = cache + size_t(row.slot) * places * 2 * width + column;

    const int cached = SELF ? row.past : row.encoded;
    int count = cached;
    if (SELF) {
        for (int word = 0; word < MASK_WORDS; ++word) {
            const unsigned bits = row.mask[word], bit = 1u << threadIdx.x % WARP;
            if (word == threadIdx.x / WARP && (bits & bit))
                seen[count - cached + __popc(bits & (bit - 1))] = int(threadIdx.x) - row.number;
            count += __popc(bits);
        }
        // No block of this launch reads the cache from `past` on.
        if (team < 2)
            *reinterpret_cast<uint4*>(slot + ((cached + row.number) * 2 + team) * width) =
                *reinterpret_cast<const uint4*>(mine + (1 + team) * width);
        __syncthreads();
    }

    float query[VECTOR], weighted[VECTOR] = {}, highest = -1e30f, total = 0;
    load_vector(mine, query);
    for (int base = 0; base < count; base += TEAMS * UNROLL) {
        float keys[UNROLL][VECTOR], values[UNROLL][VECTOR], scores[UNROLL], top = highest;
#pragma unroll
        for (int u = 0; u < UNROLL; ++u) {
            const int key = min(base + u * TEAMS + team, count - 1);
            const half_t* from = key < cached ? slot + key * 2 * width : mine + seen[key - cached] * stride + width;
            load_vector(from, keys[u]);
            load_vector(from + width, values[u]);
        }
#pragma unroll
        for (int u = 0; u < UNROLL; ++u) {
            float score = 0;
#pragma unroll
            for (int j = 0; j < VECTOR; ++j) score += query[j] * keys[u][j];
#pragma unroll
            for (int step = TEAM / 2; step > 0; step /= 2) score += __shfl_xor_sync(ALL_LANES, score, step);
            const int distance = count - 1 - (base + u * TEAMS + team);
            score *= rsqrtf(HEAD);
            if (bias) score += load(bias + blockIdx.x * (reach + 1) + min(max(distance, 0), reach));
            scores[u] = distance < 0 ? negative_infinity() : score * LOG2_E;
            top = fmaxf(top, scores[u]);
        }
        const float fade = fast_exp2(highest - top);
        highest = top;
        total *= fade;
#pragma unroll
        for (int j = 0; j < VECTOR; ++j) weighted[j] *= fade;
#pragma unroll
        for (int u = 0; u < UNROLL; ++u) {
            const float weight = fast_exp2(scores[u] - top);
            total += weight;
#pragma unroll
            for (int j = 0; j < VECTOR; ++j) weighted[j] += weight * values[u][j];
        }
    }

    if (own == 0) highs[team] = highest, totals[team] = total;
#pragma unroll
    for (int j = 0; j < VECTOR; ++j) sums[team][own + j] = weighted[j];
    __syncthreads();
    if (threadIdx.x >= HEAD) return;
    float sum = total = 0;
#pragma unroll
    for (int other = 0; other < TEAMS; ++other) highest = fmaxf(highest, highs[other]);
#pragma unroll
    for (int other = 0; other < TEAMS; ++other) {
        const float share = fast_exp2(highs[other] - highest);
        total += share * totals[other];
        sum += share * sums[other][threadIdx.x];
    }
    store(out + size_t(blockIdx.y) * width + blockIdx.x * HEAD + threadIdx.x, sum / total);
}
