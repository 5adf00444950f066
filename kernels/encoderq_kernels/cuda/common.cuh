// Placed before every kernel. Conversions are inline PTX, so NVRTC needs no header files.

typedef unsigned short half_t;

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;
// Halves in one 16-byte access. Every width is a multiple of this.
constexpr int VECTOR = 8;

__device__ __forceinline__ float negative_infinity() { return __int_as_float(0xff800000); }

__device__ __forceinline__ float2 unpack_pair(unsigned pair) {
    float2 values;
    asm("{ .reg .f16 low, high; mov.b32 {low, high}, %2;"
        "  cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(values.x), "=f"(values.y)
        : "r"(pair));
    return values;
}

__device__ __forceinline__ unsigned pack_pair(float low, float high) {
    unsigned pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// One value, to or from an array of either precision.
__device__ __forceinline__ float load(const half_t* from) { return unpack_pair(*from).x; }
__device__ __forceinline__ float load(const float* from) { return *from; }
__device__ __forceinline__ void store(half_t* to, float value) { *to = pack_pair(value, 0); }
__device__ __forceinline__ void store(float* to, float value) { *to = value; }

template <bool IS_FP32> struct Precision { typedef half_t type; };
template <> struct Precision<true> { typedef float type; };

__device__ __forceinline__ void load_vector(const half_t* from, float (&values)[VECTOR]) {
    const uint4 raw = *reinterpret_cast<const uint4*>(from);
    const unsigned pairs[] = {raw.x, raw.y, raw.z, raw.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const float2 pair = unpack_pair(pairs[i]);
        values[2 * i] = pair.x;
        values[2 * i + 1] = pair.y;
    }
}

__device__ __forceinline__ void store_vector(half_t* to, const float (&values)[VECTOR]) {
    *reinterpret_cast<uint4*>(to) =
        make_uint4(pack_pair(values[0], values[1]), pack_pair(values[2], values[3]),
                   pack_pair(values[4], values[5]), pack_pair(values[6], values[7]));
}

__device__ __forceinline__ float fast_exp2(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
    for (int step = WARP / 2; step > 0; step /= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
    return value;
}
