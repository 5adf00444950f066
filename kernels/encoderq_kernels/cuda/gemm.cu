// out = activation(factor * x @ weight.T + bias + residual), on Hopper, in 16 bits or FP8. With NORM,
// a layer norm takes the activation's place.
//
// A block stays on its multiprocessor and takes tile after tile. One thread copies the operands
// into a ring of stages, and another copies the residual. Two warp groups take the tiles in turn, so
// one multiplies while the other finishes and writes its result, which then costs almost no time.
//
// The CLUSTER blocks that run together have tiles of the same columns, or with NORM of the same rows.
// Each copies a part of the operand that they share, for all.
//
// Each sum runs through the depth in order, so neither the tile nor the rows change a row's result.
// With NORM, the tile's width does.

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
// How a cluster's tiles lie.
constexpr int DOWN = NORM ? 1 : CLUSTER, ACROSS = CLUSTER / DOWN;
// Tiles are taken down a band of this many first, so that blocks find both operands in L2.
constexpr int BAND = 8;

#include "gemm_result.cuh"
#include "gemm_norm.cuh"

struct Stage { half_t x[ROWS][ROW_BYTES / 2], weight[COLUMNS][ROW_BYTES / 2]; };

// The launch gives no memory to the parts at the end that are not used.
struct Shared {
    Barrier full[STAGES], empty[STAGES];
    // The warp groups share the residual's memory, but each waits at its own barrier.
    Barrier residual_full[2], residual_empty;
    alignas(1024) Stage stages[STAGES];
    ResidualTile residual;
    Moments moments;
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
        return {((top + within % height) * DOWN + int(blockIdx.x % DOWN)) * ROWS,
                (within / height * ACROSS + int(blockIdx.x % ACROSS)) * COLUMNS};
    }
};

__device__ __forceinline__ void copy_tiles(Shared& shared, Tiles tiles, int steps, const TensorMap& x, const TensorMap& weight) {
    const int row = blockIdx.x % ACROSS * (ROWS / ACROSS), column = blockIdx.x % DOWN * (COLUMNS / DOWN);
    Cursor at(0);
    for (int turn = 0; tiles.has(turn); ++turn) {
        const int2 corner = tiles.corner(turn);
        for (int step = 0; step < steps; ++step, at.advance()) {
            Stage& stage = shared.stages[at.stage];
            Barrier& full = shared.full[at.stage];
            shared.empty[at.stage].wait(at.parity ^ 1);
            full.expect(sizeof(Stage));
            copy_box<ACROSS>(stage.x[row], x, step * ROW_BYTES, corner.x + row, full);
            copy_box<DOWN, 5>(stage.weight[column], weight, step * ROW_BYTES, (corner.y + column) / SPAN, full);
        }
    }
    // The block must not end while another may still arrive at its barriers.
    for (int i = 0; CLUSTER > 1 && i < STAGES; ++i, at.advance()) shared.empty[at.stage].wait(at.parity ^ 1);
}

__device__ __forceinline__ void copy_residuals(Shared& shared, Tiles tiles, const TensorMap& residual) {
    for (int turn = 0; tiles.has(turn); ++turn) {
        const int2 corner = tiles.corner(turn);
        Barrier& full = shared.residual_full[turn % 2];
        shared.residual_empty.wait(turn % 2 ^ 1);
        full.expect(sizeof(ResidualTile));
        for (int span = 0; span < SPANS; ++span)
            copy_box(shared.residual[span], residual, (corner.y + span * SPAN) * sizeof(half_t), corner.x, full);
    }
}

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

__device__ __forceinline__ void init_barriers(Shared& shared) {
    constexpr int WARPS = GROUP / WARP;
    const int i = threadIdx.x;
    if (i < STAGES) shared.full[i].init(1), shared.empty[i].init(CLUSTER * WARPS);
    if (i < 2) shared.residual_full[i].init(1);
    if (i < 1) shared.residual_empty.init(WARPS);
    if (NORM && i < 4) shared.moments.arrived[i].init(1);
    publish_barriers();
}

// `fp8_scale` is for an FP8 result, and `copy_scale` for an FP8 copy of a norm's.
extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(3 * GROUP, 1)
gemm(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weight, const __grid_constant__ TensorMap residual,
     int steps, int rows, int columns, float factor, const half_t* bias, const float* fp8_scale, OUT_T* out,
     const fp16_t* norm_gain, const fp16_t* norm_bias, float eps, fp8_t* copy, float copy_scale) {
    extern __shared__ __align__(1024) unsigned char memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const Tiles tiles{(rows - 1) / (ROWS * DOWN) + 1, NORM ? 1 : (columns - 1) / COLUMNS + 1};
    init_barriers(shared);

    // The shuffle tells the compiler that a warp's lanes agree.
    const int group = __shfl_sync(ALL_LANES, threadIdx.x / GROUP, 0);
    if (group == 2) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
        if (threadIdx.x % GROUP == 0) copy_tiles(shared, tiles, steps, x, weight);
        if (HAS_RESIDUAL && threadIdx.x % GROUP == WARP) copy_residuals(shared, tiles, residual);
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
        const Result result{out, copy, sizeof(OUT_T) == 1 ? *fp8_scale : copy_scale, rows, columns};
        for (int turn = group; tiles.has(turn); turn += 2) {
            const int2 corner = tiles.corner(turn);
            // Asked for before the multiplication, so that it is here by its end.
            const ColumnValues<half_t, HAS_BIAS> its_bias(bias, corner.y, columns);
            Sums sums;
            multiply(shared, tiles, turn, steps, sums);
            if (HAS_RESIDUAL) shared.residual_full[group].wait(turn / 2 % 2);
            add_terms(sums, factor, its_bias, shared.residual);
            if (HAS_RESIDUAL) shared.residual_empty.arrive_after_reads();
            if (NORM) LayerNorm{norm_gain, norm_bias, eps}.apply(sums, shared.moments, turn);
            result.write(sums, corner);
        }
    }
}
