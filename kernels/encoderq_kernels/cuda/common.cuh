// Placed before every kernel. Conversions are inline PTX, so NVRTC needs no header files.

enum class fp16_t : unsigned short {};
enum class bf16_t : unsigned short {};

// The type of activations and matrices. Norms' weights and other small tables are always FP16,
// which is the more exact of the two.
#if BF16
typedef bf16_t half_t;
#define HALF_PTX "bf16"
#else
typedef fp16_t half_t;
#define HALF_PTX "f16"
#endif

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;
// Halves in one 16-byte access. Every width is a multiple of this.
constexpr int VECTOR = 8;

__device__ __forceinline__ float negative_infinity() { return __int_as_float(0xff800000); }

template <typename T> constexpr bool IS_BF16 = false;
template <> constexpr bool IS_BF16<bf16_t> = true;

template <typename T = half_t>
__device__ __forceinline__ float2 unpack_pair(unsigned pair) {
    float2 values = {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
    if constexpr (!IS_BF16<T>)
        asm("{ .reg .f16 low, high; mov.b32 {low, high}, %2;"
            "  cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
            : "=f"(values.x), "=f"(values.y)
            : "r"(pair));
    return values;
}

template <typename T = half_t>
__device__ __forceinline__ unsigned pack_pair(float low, float high) {
    unsigned pair;
    if constexpr (IS_BF16<T>) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// One value, to or from an array of any type.
template <typename T> __device__ __forceinline__ float load(const T* from) { return unpack_pair<T>(unsigned(*from)).x; }
template <typename T> __device__ __forceinline__ void store(T* to, float value) { *to = T(pack_pair<T>(value, 0) & 0xffff); }
__device__ __forceinline__ float load(const float* from) { return *from; }
__device__ __forceinline__ void store(float* to, float value) { *to = value; }

template <bool IS_FP32> struct Precision { typedef half_t type; };
template <> struct Precision<true> { typedef float type; };

template <typename T>
__device__ __forceinline__ void load_vector(const T* from, float (&values)[VECTOR]) {
    const uint4 raw = *reinterpret_cast<const uint4*>(from);
    const unsigned pairs[] = {raw.x, raw.y, raw.z, raw.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const float2 pair = unpack_pair<T>(pairs[i]);
        values[2 * i] = pair.x;
        values[2 * i + 1] = pair.y;
    }
}

template <typename T>
__device__ __forceinline__ void store_vector(T* to, const float (&values)[VECTOR]) {
    *reinterpret_cast<uint4*>(to) =
        make_uint4(pack_pair<T>(values[0], values[1]), pack_pair<T>(values[2], values[3]),
                   pack_pair<T>(values[4], values[5]), pack_pair<T>(values[6], values[7]));
}

__device__ __forceinline__ void load_vector(const float* from, float (&values)[VECTOR]) {
    const float4 a = reinterpret_cast<const float4*>(from)[0], b = reinterpret_cast<const float4*>(from)[1];
    const float all[] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
#pragma unroll
    for (int j = 0; j < VECTOR; ++j) values[j] = all[j];
}

__device__ __forceinline__ void store_vector(float* to, const float (&values)[VECTOR]) {
    reinterpret_cast<float4*>(to)[0] = make_float4(values[0], values[1], values[2], values[3]);
    reinterpret_cast<float4*>(to)[1] = make_float4(values[4], values[5], values[6], values[7]);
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
