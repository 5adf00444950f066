// A linear layer of many rows, or into many columns. product.cuh describes the grid.

#include "common.cuh"
#include "activations.cuh"
#include "tensor_core.cuh"
#include "product.cuh"
#include "epilogue.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 2)
linear(const half_t* x, const half_t* weight, int depth, const half_t* bias, const int* places, out_t* out, int rows,
        int columns, int stride, const half_t* added, int add, float scale) {
    __shared__ __align__(16) Stages stages;
    const Product product(stages, x, rows, weight, columns, depth);
    const Epilogue epilogue{bias, places, out, rows, columns, stride, added, add, scale};

    const int top = blockIdx.x * TILE + product.first_row + product.lane / 4;
    const int left = blockIdx.y * TILE + product.first_column + product.lane % 4 * 2;
#pragma unroll
    for (int i = 0; i < 32; ++i) {
        const int m = i / 8, half = i / 4 % 2, n = i % 4;
        float pair[] = {product.sums[m][n][2 * half], product.sums[m][n][2 * half + 1]};
        epilogue.put(epilogue.row_of(top + 16 * m + 8 * half), left + 8 * n, pair);
    }
}
