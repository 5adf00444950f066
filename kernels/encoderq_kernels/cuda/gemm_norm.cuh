// The layer norm of gemm.cu's sums, while they are still in registers.
//
// The blocks of a cluster hold whole rows between them. Each finds the mean of its part of a row, and
// the sum of squares about that mean, and sends both to all. This is as exact as two passes over a row.

static_assert(!NORM || CLUSTER <= 4, "each of a row's four lanes sends to one block");

// Where those moments arrive. In each warp group, a block can be a tile ahead of another, so four
// tiles have places of their own.
struct Moments {
    float2 parts[4][ROWS][CLUSTER];
    Barrier arrived[4];
};

// The mean of a row's sums in this tile, and the sum of their squares about it.
__device__ __forceinline__ float2 moments_of(Sums& sums, int own) {
    float total = 0, squares = 0;
#pragma unroll
    for (int i = 0; i < SPANS * VECTOR; ++i) total += sum_at(sums, i / VECTOR, own, i % VECTOR);
    const float mean = __fmul_rn(row_sum(total), 1.0f / COLUMNS);
#pragma unroll
    for (int i = 0; i < SPANS * VECTOR; ++i) {
        const float offset = sum_at(sums, i / VECTOR, own, i % VECTOR) - mean;
        squares = fmaf(offset, offset, squares);
    }
    return {mean, row_sum(squares)};
}

// The factor and the term that normalise a row.
__device__ __forceinline__ float2 combine(const float2 (&parts)[CLUSTER], float eps) {
    float total = 0, squares = 0;
#pragma unroll
    for (int block = 0; block < CLUSTER; ++block) total += parts[block].x;
    const float mean = total / CLUSTER;
#pragma unroll
    for (int block = 0; block < CLUSTER; ++block) {
        const float offset = parts[block].x - mean;
        squares += fmaf(offset * COLUMNS, offset, parts[block].y);
    }
    const float scale = rsqrtf(fmaf(squares, 1.0f / (CLUSTER * COLUMNS), eps));
    return {scale, -mean * scale};
}

struct LayerNorm {
    const fp16_t *gain, *bias;
    float eps;

    __device__ __forceinline__ void apply(Sums& sums, Moments& moments, int turn) const {
        const int block = blockIdx.x % CLUSTER;
        const ColumnValues<fp16_t, true> gains(gain, block * COLUMNS, CLUSTER * COLUMNS), biases(bias, block * COLUMNS, CLUSTER * COLUMNS);
        auto& parts = moments.parts[turn % 4];
        Barrier& arrived = moments.arrived[turn % 4];
        if (threadIdx.x % GROUP == 0) arrived.expect(sizeof(parts));
        float2 rows[OWN];
#pragma unroll
        for (int own = 0; own < OWN; ++own) rows[own] = moments_of(sums, own);
#pragma unroll
        for (int own = 0; own < OWN; ++own)
            if (threadIdx.x % 4 < CLUSTER) send(threadIdx.x % 4, &parts[row_in_tile(own)][block], rows[own], arrived);
        arrived.wait(turn / 4 % 2);
#pragma unroll
        for (int own = 0; own < OWN; ++own) rows[own] = combine(parts[row_in_tile(own)], eps);

#pragma unroll
        for (int span = 0; span < SPANS; ++span) {
            float factors[VECTOR], shifts[VECTOR];
            gains.get(span, factors);
            biases.get(span, shifts);
#pragma unroll
            for (int own = 0; own < OWN; ++own)
#pragma unroll
                for (int i = 0; i < VECTOR; ++i) {
                    float& sum = sum_at(sums, span, own, i);
                    sum = fmaf(fmaf(sum, rows[own].x, rows[own].y), factors[i], shifts[i]);
                }
        }
    }
};
