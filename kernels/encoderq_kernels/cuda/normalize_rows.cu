// Each text's row, of unit length where the text's flag says so; a warp a text. With no count and no
// flags, all the rows get unit length.

#include "common.cuh"

typedef Precision<FP32>::type in_t;
typedef Precision<FP32_OUT>::type out_t;

extern "C" __global__ void normalize_rows(const int* count, const int* normalize, const in_t* x, int stride,
                                          out_t* out, int rows, int width) {
    const int text = (blockIdx.x * blockDim.x + threadIdx.x) / WARP, lane = threadIdx.x % WARP;
    if (text >= (count ? *count : rows)) return;
    const in_t* row = x + size_t(text) * stride;

    float squares = 0;
    for (int i = lane; i < width; i += WARP) squares += load(row + i) * load(row + i);
    const bool is_scaled = !normalize || normalize[text];
    const float scale = is_scaled ? 1.0f / fmaxf(sqrtf(warp_sum(squares)), 1e-12f) : 1.0f;
    for (int i = lane; i < width; i += WARP) store(out + size_t(text) * width + i, load(row + i) * scale);
}
