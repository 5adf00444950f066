// out = activation(x @ weight.T + bias), plus `added` unless that is null: one layer of a head.
//
// `out` and `added` have rows of `stride` values. Those past `columns` are set to zero, so that a
// layer of any width can feed the next.

#include "common.cuh"
#include "activations.cuh"
#include "tensor_core.cuh"
#include "product.cuh"

typedef Precision<FP32>::type out_t;

extern "C" __global__ void __launch_bounds__(THREADS, 2)
dense(const half_t* x, int rows, const half_t* weight, const half_t* bias, int columns, int depth,
      const half_t* added, out_t* out, int stride) {
    __shared__ __align__(16) Stages stages;

    Product(stages, x, rows, weight, columns, depth).each([&](int row, int column, float sum) {
        row += blockIdx.x * TILE;
        column += blockIdx.y * TILE;
        if (row >= rows || column >= stride) return;
        const size_t at = size_t(row) * stride + column;
        float value = 0;
        if (column < columns) value = activate(sum + load(bias + column), ACTIVATION) + (added ? load(added + at) : 0);
        store(out + at, value);
    });
}
