// FP8 in the E4M3 form, which needs compute capability 8.9.

typedef unsigned char fp8_t;

constexpr float FP8_MAX = 448;

// The instruction would turn a value that is too large into FP8_MAX, and so hide it. NaN shows.
__device__ __forceinline__ unsigned pack_fp8_pair(float low, float high) {
    const float nan = __int_as_float(0x7fffffff);
    unsigned short pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
        : "=h"(pair)
        : "f"(fabsf(high) <= FP8_MAX ? high : nan), "f"(fabsf(low) <= FP8_MAX ? low : nan));
    return pair;
}

__device__ __forceinline__ void store_fp8(fp8_t* to, const float (&values)[VECTOR], float scale) {
    unsigned pairs[VECTOR / 2];
#pragma unroll
    for (int i = 0; i < VECTOR / 2; ++i) pairs[i] = pack_fp8_pair(values[2 * i] * scale, values[2 * i + 1] * scale);
    *reinterpret_cast<uint2*>(to) = make_uint2(pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16);
}
