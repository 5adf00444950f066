// out = activation(factor * x @ weight.T + bias) + residual, on Hopper, in 16 bits or FP8.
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

// A branch around an access would keep the compiler from interleaving the work on several rows.
__device__ __forceinline__ uint4 load_if(bool is_inside, const half_t* from) {
    uint4 raw = {};
    asm volatile("{ .reg .pred inside; setp.ne.b32 inside, %4, 0; @inside ld.global.v4.b32 {%0, %1, %2, %3}, [%5]; }"
                 : "+r"(raw.x), "+r"(raw.y), "+r"(raw.z), "+r"(raw.w)
                 : "r"(int(is_inside)), "l"(from)
                 : "memory");
    return raw;
}

__device__ __forceinline__ void store_if(bool is_inside, half_t* to, const float (&values)[VECTOR]) {
    asm volatile("{ .reg .pred inside; setp.ne.b32 inside, %0, 0; @inside st.global.v4.b32 [%1], {%2, %3, %4, %5}; }"
                 :
                 : "r"(int(is_inside)), "l"(to), "r"(pack_pair(values[0], values[1])), "r"(pack_pair(values[2], values[3])),
                   "r"(pack_pair(values[4], values[5])), "r"(pack_pair(values[6], values[7]))
                 : "memory");
}

// A result is FP8 only if it has a proven bound, so nothing here looks for values that are too large.
__device__ __forceinline__ void store_if(bool is_inside, fp8_t* to, const float (&values)[VECTOR]) {
    asm volatile("{ .reg .pred inside; .reg .b16 a, b, c, d; setp.ne.b32 inside, %0, 0;"
                 "  cvt.rn.satfinite.e4m3x2.f32 a, %3, %2; cvt.rn.satfinite.e4m3x2.f32 b, %5, %4;"
                 "  cvt.rn.satfinite.e4m3x2.f32 c, %7, %6; cvt.rn.satfinite.e4m3x2.f32 d, %9, %8;"
                 "  @inside st.global.v4.b16 [%1], {a, b, c, d}; }"
                 :
                 : "r"(int(is_inside)), "l"(to), "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]),
                   "f"(values[4]), "f"(values[5]), "f"(values[6]), "f"(values[7])
                 : "memory");
}

// scale * activation(x). The hardware's tanh has 11 good bits, which is ample for a result in FP8.
__device__ __forceinline__ float scaled_activation(float x, float scale) {
    if (sizeof(OUT_T) > 1) return activate(x, ACTIVATION);
    if (ACTIVATION != GELU_TANH) return scale * activate(x, ACTIVATION);
    float tanh;
    asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(x * fmaf(x * x, 0.0356774081f, 0.797884561f)));
    const float half = x * (0.5f * scale);
    return fmaf(half, tanh, half);
}

struct Result {
    const half_t *bias, *residual;
    OUT_T* out;
    float factor, scale;
    int rows, columns;
};

// A lane's share of one tile: VECTOR columns in each span, of OWN rows. It asks for the bias and
// the residual before the multiplication, so that they are near by its end.
struct Epilogue {
    static constexpr int OWN = 2 * SLABS, SPANS = COLUMNS / SPAN;
    const Result& result;
    const int lane = threadIdx.x % WARP, top, left;
    // The lanes hold the tile's bias between them.
    uint4 bias = {}, residual[SPANS][OWN];

    __device__ __forceinline__ Epilogue(const Result& result, int2 corner)
        : result(result), top(corner.x + threadIdx.x % GROUP / WARP * 16 + lane / 4), left(corner.y) {
        if (HAS_BIAS) bias = *reinterpret_cast<const uint4*>(result.bias + min(corner.y + lane * VECTOR, result.columns - VECTOR));
        if (!HAS_RESIDUAL) return;
        const int row = corner.x + threadIdx.x % GROUP, bytes = min(COLUMNS, result.columns - corner.y) * sizeof(half_t);
        if (row < min(result.rows, corner.x + ROWS))
            asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(result.residual + size_t(row) * result.columns + corner.y), "r"(bytes));
    }

    __device__ __forceinline__ int row(int own) const { return top + own / 2 * 64 + own % 2 * 8; }

    __device__ __forceinline__ bool has(int span) const { return left + span * SPAN < result.columns; }

    __device__ __forceinline__ size_t place(int span, int own) const { return size_t(row(own)) * result.columns + left + lane % 4 * VECTOR + span * SPAN; }

    __device__ __forceinline__ void load_residual(int span) {
#pragma unroll
        for (int own = 0; own < OWN; ++own)
            residual[span][own] = load_if(has(span) && row(own) < result.rows, result.residual + place(span, own));
    }

    __device__ __forceinline__ void write(const Sums& sums) {
#pragma unroll
        for (int span = 0; span < SPANS; ++span) {
            if (!has(span)) break;
            if (HAS_RESIDUAL && span == 0) load_residual(0);
            const auto its = [&](unsigned word) { return HAS_BIAS ? __shfl_sync(ALL_LANES, word, 4 * span + lane % 4) : 0; };
            const uint4 its_bias = {its(bias.x), its(bias.y), its(bias.z), its(bias.w)};
            float shifts[VECTOR];
            load_vector(reinterpret_cast<const half_t*>(&its_bias), shifts);
#pragma unroll
            for (int own = 0; own < OWN; ++own) {
                float values[VECTOR], added[VECTOR];
                if (HAS_RESIDUAL) load_vector(reinterpret_cast<const half_t*>(&residual[span][own]), added);
#pragma unroll
                for (int i = 0; i < VECTOR; ++i) {
                    const float sum = sums[own / 2][4 * span + i / 2][own % 2 * 2 + i % 2];
                    values[i] = scaled_activation(fmaf(sum, result.factor, shifts[i]), result.scale);
                    if (HAS_RESIDUAL) values[i] = __fadd_rn(values[i], added[i]);
                }
                store_if(row(own) < result.rows, result.out + place(span, own), values);
            }
            if (HAS_RESIDUAL && span + 1 < SPANS) load_residual(span + 1);
        }
    }
};

extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(3 * GROUP, 1)
gemm(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weight, int steps, const half_t* bias,
     const half_t* residual, const float* fp8_scale, OUT_T* out, float factor, int rows, int columns) {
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
        const Result result{bias, residual, out, factor, fp8_scale ? *fp8_scale : 1, rows, columns};
        for (int turn = group; tiles.has(turn); turn += 2) {
            Sums sums;
            Epilogue epilogue(result, tiles.corner(turn));
            multiply(shared, tiles, turn, steps, sums);
            epilogue.write(sums);
        }
    }
}
