// A linear layer of few rows, which large tiles would leave to a handful of multiprocessors.
//
// A block takes DOWN x 16 rows and ACROSS x 8 columns, and its warps share out the depth. Operands
// go from global memory straight to the tensor cores. A sum's order is the same for any block
// shape, so a row's result does not depend on its batch.

#include "common.cuh"
#include "activations.cuh"
#include "tensor_core.cuh"
#include "epilogue.cuh"

constexpr int WARPS = THREADS / WARP;
// The four lanes that share a row read one vector each.
constexpr int STEP = 4 * VECTOR;

__device__ __forceinline__ uint4 fetch(const half_t* matrix, int row, int rows, int column, int depth) {
    if (row >= rows || column >= depth) return make_uint4(0, 0, 0, 0);
    return *reinterpret_cast<const uint4*>(matrix + size_t(row) * depth + column);
}

extern "C" __global__ void __launch_bounds__(THREADS)
linear_few(const half_t* x, const half_t* weight, int depth, const half_t* bias, const int* places, out_t* out,
            int rows, int columns, int stride, const half_t* added, int add, float scale) {
    __shared__ float4 shares[WARPS][DOWN * ACROSS][WARP];
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    const int top = blockIdx.x * DOWN * 16 + lane / 4, left = blockIdx.y * ACROSS * 8;

    float sums[DOWN][ACROSS][4] = {};
#pragma unroll 2
    for (int start = warp * STEP; start < depth; start += WARPS * STEP) {
        const int at = start + lane % 4 * VECTOR;
        uint4 w[ACROSS];
#pragma unroll
        for (int n = 0; n < ACROSS; ++n) w[n] = fetch(weight, left + 8 * n + lane / 4, columns, at, depth);
#pragma unroll
        for (int m = 0; m < DOWN; ++m) {
            const uint4 a = fetch(x, top + 16 * m, rows, at, depth), b = fetch(x, top + 16 * m + 8, rows, at, depth);
            // This is not the order of depth that the instruction names, but both operands share it.
            const unsigned first[4] = {a.x, b.x, a.y, b.y}, second[4] = {a.z, b.z, a.w, b.w};
#pragma unroll
            for (int n = 0; n < ACROSS; ++n) {
                multiply_add(sums[m][n], first, w[n].x, w[n].y);
                multiply_add(sums[m][n], second, w[n].z, w[n].w);
            }
        }
    }
#pragma unroll
    for (int tile = 0; tile < DOWN * ACROSS; ++tile) {
        const float(&mine)[4] = sums[tile / ACROSS][tile % ACROSS];
        shares[warp][tile][lane] = make_float4(mine[0], mine[1], mine[2], mine[3]);
    }
    __syncthreads();

    const Epilogue epilogue{bias, places, out, rows, columns, stride, added, add, scale};
    for (int tile = warp; tile < DOWN * ACROSS; tile += WARPS) {
        float4 total = make_float4(0, 0, 0, 0);
#pragma unroll
        for (int other = 0; other < WARPS; ++other) {
            const float4 share = shares[other][tile][lane];
            total = make_float4(total.x + share.x, total.y + share.y, total.z + share.z, total.w + share.w);
        }
        const int row = top + tile / ACROSS * 16, column = left + tile % ACROSS * 8 + lane % 4 * 2;
        float upper[] = {total.x, total.y}, lower[] = {total.z, total.w};
        epilogue.put(epilogue.row_of(row), column, upper);
        epilogue.put(epilogue.row_of(row + 8), column, lower);
    }
}
