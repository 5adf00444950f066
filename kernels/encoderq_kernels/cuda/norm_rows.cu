// out = norm(x), or with ADD, of x + residual; a warp a token. `out` may be either input.
//
// It is a layer norm, or with RMS a root-mean-square norm, which has no bias. With ACCUMULATE the
// result is added to `out`. With FP8 it also writes out * scale to `narrow`, for the product that follows,
// and then `out` may be null.

#include "common.cuh"
#include "fp8.cuh"
#include "row.cuh"

extern "C" __global__ void norm_rows(const IN_T* x, const IN_T* residual, const fp16_t* gain, const fp16_t* bias,
                                     float eps, int rows, OUT_T* out, fp8_t* narrow, float scale) {
    // Last block first, for the reason given in activation.cu.
    const int token = ((gridDim.x - 1 - blockIdx.x) * blockDim.x + threadIdx.x) / WARP;
    if (token >= rows) return;
    const size_t start = size_t(token) * WIDTH;

    Row row;
    row.add(x + start);
    if (ADD) row.add(residual + start);
    row.norm<RMS, USED_WIDTH>(gain, bias, eps);
    if (ACCUMULATE) row.add(out + start);
    if (!FP8 || out) row.store(out + start);
    if constexpr (FP8)
        row.each([&](float(&mine)[VECTOR], int column) { store_fp8(narrow + start + column, mine, scale); });
}
