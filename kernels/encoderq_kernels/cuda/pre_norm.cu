// From FP32 to FP16: a layer norm, or if `bias` is null a root-mean-square norm; a warp a token.

#include "common.cuh"
#include "row.cuh"

extern "C" __global__ void pre_norm(const float* x, const half_t* gain, const half_t* bias, float eps, int rows,
                                    half_t* out) {
    const int token = (blockIdx.x * blockDim.x + threadIdx.x) / WARP;
    if (token >= rows) return;
    const size_t start = size_t(token) * WIDTH;

    Row row;
    float squares = 0;
    row.each([&](float(&mine)[VECTOR], int column) {
        const float4* from = reinterpret_cast<const float4*>(x + start + column);
        const float4 a = from[0], b = from[1];
        const float values[] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
#pragma unroll
        for (int j = 0; j < VECTOR; ++j) {
            mine[j] = values[j];
            squares += values[j] * values[j];
        }
    });
    if (bias) {
        row.layer_norm(gain, bias, eps);
    } else {
        const float scale = rsqrtf(warp_sum(squares) / WIDTH + eps);
        row.each([&](float(&mine)[VECTOR], int column) {
            float gains[VECTOR];
            load_vector(gain + column, gains);
#pragma unroll
            for (int j = 0; j < VECTOR; ++j) mine[j] *= scale * gains[j];
        });
    }
    row.store(out + start);
}
