// out = activation(factor * x @ weight.T + bias) + residual, on Hopper, from 16 bits or FP8.
//
// A block stays on its multiprocessor and takes tile after tile. One thread copies the operands
// into a ring of stages. Two warp groups take the tiles in turn, so one multiplies while the other
// applies the activation and writes its result, which then costs almost no time. The CLUSTER blocks
// that run together have tiles of the same columns, and each copies a part of the weight for all.
//
// Each sum runs through the depth in order, so neither the tile nor the rows change a row's result.

#include "common.cuh"
#include "activations.cuh"
#include "fp8.cuh"
#include "tensor_core.cuh"
#include "warp_group.cuh"
#include "tma.cuh"
#include "tile_multiply.cuh"

constexpr int GROUP = 4 * WARP, SLABS = ROWS / 64, ROW_BYTES = 128;
// The weight's tensor map reorders each 32 rows, so that a lane's sums are of 8 adjacent columns.
constexpr int SPAN = 4 * VECTOR;
// Tiles are taken down a band of this many first, so that blocks find both operands in L2.
constexpr int BAND = 8;

struct Stage { half_t x[ROWS][ROW_BYTES / 2], weight[COLUMNS][ROW_BYTES / 2]; };

struct Shared {
    Stage stages[STAGES];
    Barrier full[STAGES], empty[STAGES];
};

// A place in the ring, and whether it has been passed an odd number of times.
struct Cursor {
    int stage, parity;

    __device__ __forceinline__ Cursor(int step) : stage(step % STAGES), parity(step / STAGES % 2) {}

    __device__ __forceinline__ void advance() {
        if (++stage == STAGES) stage = 0, parity ^= 1;
    }
};

// This block's tiles.
struct Tiles {
    int down, across;

    __device__ __forceinline__ int number(int turn) const { return (blockIdx.x + turn * gridDim.x) / CLUSTER; }

    __device__ __forceinline__ bool has(int turn) const { return number(turn) < down * across; }

    // Its first row and column.
    __device__ __forceinline__ int2 corner(int turn) const {
        const int top = number(turn) / (BAND * across) * BAND, within = number(turn) - top * across;
        const int height = min(BAND, down - top);
        return {((top + within % height) * CLUSTER + int(blockIdx.x % CLUSTER)) * ROWS, within / height * COLUMNS};
    }
};

__device__ __forceinline__ void copy_tiles(Shared& shared, Tiles tiles, int steps, const TensorMap& x, const TensorMap& weight) {
    const int part = blockIdx.x % CLUSTER * (COLUMNS / CLUSTER);
    Cursor at(0);
    for (int turn = 0; tiles.has(turn); ++turn) {
        const int2 corner = tiles.corner(turn);
        for (int step = 0; step < steps; ++step, at.advance()) {
            Stage& stage = shared.stages[at.stage];
            Barrier& full = shared.full[at.stage];
            shared.empty[at.stage].wait(at.parity ^ 1);
            full.expect(sizeof(Stage));
            copy_box(stage.x, x, step * ROW_BYTES, corner.x, full);
            multicast_box<CLUSTER>(stage.weight[part], weight, step * ROW_BYTES, (corner.y + part) / SPAN, full);
        }
    }
    // The block must not end while another may still arrive at its barriers.
    for (int i = 0; CLUSTER > 1 && i < STAGES; ++i, at.advance()) shared.empty[at.stage].wait(at.parity ^ 1);
}

typedef float Sums[SLABS][COLUMNS / 8][4];

// Barrier 1 or 2 opens for a warp group when the other has started its tile's last product.
__device__ __forceinline__ void wait_for_turn(int turn) { asm volatile("bar.sync %0, 256;" ::"r"(1 + turn % 2) : "memory"); }
__device__ __forceinline__ void give_turn(int turn) { asm volatile("bar.arrive %0, 256;" ::"r"(1 + turn % 2) : "memory"); }

__device__ __forceinline__ void multiply(Shared& shared, Tiles tiles, int turn, int steps, Sums& sums) {
    const int lane = threadIdx.x % WARP;
    Cursor at(turn * steps);
    int previous = 0;
    if (turn > 0) wait_for_turn(turn);
    for (int step = 0; step < steps; ++step, at.advance()) {
        const Stage& stage = shared.stages[at.stage];
        const unsigned long long x = describe<ROW_BYTES>(stage.x[0]), weight = describe<ROW_BYTES>(stage.weight[0]);
        shared.full[at.stage].wait(at.parity);
        begin_products();
        // A descriptor counts in units of 16 bytes.
#pragma unroll
        for (int k = 0; k < ROW_BYTES / 16; k += 2)
#pragma unroll
            for (int slab = 0; slab < SLABS; ++slab)
                tile_multiply(sums[slab], x + slab * 64 * ROW_BYTES / 16 + k, weight + k, step > 0 || k > 0);
        end_products();
        wait_for_products<1>();
        if (step > 0 && lane < CLUSTER) shared.empty[previous].arrive_in(lane);
        previous = at.stage;
    }
    if (tiles.has(turn + 1)) give_turn(turn + 1);
    wait_for_products();
    if (lane < CLUSTER) shared.empty[previous].arrive_in(lane);
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) hold(sums[slab]);
}

struct Epilogue {
    const BIAS_T* bias;
    const OUT_T* residual;
    // With BY_ROW, `scales` has one for each column. If the result is FP8, it has the result's.
    const float *token_scales, *scales;
    OUT_T* out;
    float factor;
    int rows, columns;

    // The residual is then in L2 by the time that the sums are ready.
    __device__ __forceinline__ void prefetch(int2 corner) const {
        const int row = corner.x + threadIdx.x % GROUP, bytes = min(COLUMNS, columns - corner.y) * sizeof(OUT_T);
        if (row < min(rows, corner.x + ROWS))
            asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(residual + size_t(row) * columns + corner.y), "r"(bytes));
    }

    template <typename T>
    __device__ __forceinline__ void write(const Sums& sums, int2 corner, const T* residual, T* out) const {
        constexpr int OWN = 2 * SLABS;
        const int lane = threadIdx.x % WARP, top = corner.x + threadIdx.x % GROUP / WARP * 16 + lane / 4;
        const auto row_of = [&](int own) { return top + own / 2 * 64 + own % 2 * 8; };
        float factors[OWN];
#pragma unroll
        for (int own = 0; own < OWN; ++own) factors[own] = BY_ROW ? factor * token_scales[min(row_of(own), rows - 1)] : factor;
        const float out_scale = sizeof(T) == 1 ? *scales : 1;
#pragma unroll
        for (int span = 0; span < COLUMNS / SPAN; ++span) {
            if (corner.y + span * SPAN >= columns) break;
            const int column = corner.y + span * SPAN + lane % 4 * VECTOR;
            float shifts[VECTOR] = {}, column_scales[VECTOR];
            if constexpr (HAS_BIAS) load_vector(bias + column, shifts);
            if constexpr (BY_ROW) load_vector(scales + column, column_scales);
            // All are read before any is written, since `out` may be the residual.
            alignas(16) T added[OWN][VECTOR];
            if constexpr (HAS_RESIDUAL) {
#pragma unroll
                for (int i = 0; i < OWN * sizeof(T) / 2; ++i) {
                    const int own = i / (sizeof(T) / 2), part = i % (sizeof(T) / 2);
                    const T* from = residual + size_t(min(row_of(own), rows - 1)) * columns + column;
                    reinterpret_cast<uint4*>(added[own])[part] = reinterpret_cast<const uint4*>(from)[part];
                }
            }
#pragma unroll
            for (int own = 0; own < OWN; ++own) {
                float values[VECTOR], more[VECTOR];
                if constexpr (HAS_RESIDUAL) load_vector(added[own], more);
#pragma unroll
                for (int i = 0; i < VECTOR; ++i) {
                    const float sum = sums[own / 2][4 * span + i / 2][own % 2 * 2 + i % 2];
                    values[i] = activate(fmaf(BY_ROW ? sum * column_scales[i] : sum, factors[own], shifts[i]), ACTIVATION);
                    if constexpr (HAS_RESIDUAL) values[i] = __fadd_rn(values[i], more[i]);
                }
                T* to = out + size_t(row_of(own)) * columns + column;
                if (row_of(own) < rows) {
                    if constexpr (sizeof(T) == 1) store_fp8(to, values, out_scale);
                    else store_vector(to, values);
                }
            }
        }
    }
};

extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(3 * GROUP, 1)
gemm(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weight, int steps, const BIAS_T* bias,
     const OUT_T* residual, const float* token_scales, const float* scales, OUT_T* out, float factor, int rows, int columns) {
    extern __shared__ __align__(1024) unsigned char memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const Tiles tiles{(rows - 1) / (ROWS * CLUSTER) + 1, (columns - 1) / COLUMNS + 1};
    if (threadIdx.x < STAGES) {
        shared.full[threadIdx.x].init(1);
        shared.empty[threadIdx.x].init(CLUSTER * GROUP / WARP);
    }
    publish_barriers();

    // The shuffle tells the compiler that a warp's lanes agree.
    const int group = __shfl_sync(ALL_LANES, threadIdx.x / GROUP, 0);
    if (group == 2) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
        if (threadIdx.x % GROUP == 0) copy_tiles(shared, tiles, steps, x, weight);
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
        const Epilogue epilogue{bias, residual, token_scales, scales, out, factor, rows, columns};
        for (int turn = group; tiles.has(turn); turn += 2) {
            Sums sums;
            if (HAS_RESIDUAL) epilogue.prefetch(tiles.corner(turn));
            multiply(shared, tiles, turn, steps, sums);
            epilogue.write(sums, tiles.corner(turn), residual, out);
        }
    }
}
