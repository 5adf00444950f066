// out = layer_norm(x), or with ADD, of x + residual; a warp a token. `out` may be either input.
// With FP8 it also writes out * scale to `narrow`, for the product that follows.

#include "common.cuh"
#include "fp8.cuh"
#include "row.cuh"

extern "C" __global__ void norm_rows(const half_t* x, const half_t* residual, const half_t* gain,
                                     const half_t* bias, float eps, int rows, half_t* out,
                                     fp8_t* narrow, float scale) {
    // Last block first, for the reason given in gelu.cu.
    const int token = ((gridDim.x - 1 - blockIdx.x) * blockDim.x + threadIdx.x) / WARP;
    if (token >= rows) return;
    const size_t start = size_t(token) * WIDTH;

    Row row;
    row.add(x + start);
    if (ADD) row.add(residual + start);
    row.layer_norm<USED_WIDTH>(gain, bias, eps);
    row.store(out + start);
    if constexpr (FP8)
        row.each([&](float(&mine)[VECTOR], int column) { store_fp8(narrow + start + column, mine, scale); });
}
