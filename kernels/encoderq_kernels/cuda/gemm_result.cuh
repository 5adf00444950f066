// What gemm.cu does with a tile's sums: the bias, the residual, the activation and the stores.
//
// A lane has VECTOR adjacent columns in each span of SPAN columns, of OWN rows. Four lanes share a row.

constexpr int OWN = 2 * SLABS, SPANS = COLUMNS / SPAN;

typedef float Sums[SLABS][COLUMNS / 8][4];

__device__ __forceinline__ float& sum_at(Sums& sums, int span, int own, int i) {
    return sums[own / 2][4 * span + i / 2][own % 2 * 2 + i % 2];
}

__device__ __forceinline__ int row_in_tile(int own) {
    return threadIdx.x % GROUP / WARP * 16 + threadIdx.x % WARP / 4 + own / 2 * 64 + own % 2 * 8;
}

// A value for each of a tile's columns, which a warp's lanes hold between them. They are zero without IS_THERE.
template <typename T, bool IS_THERE>
struct ColumnValues {
    uint4 raw = {};

    __device__ __forceinline__ ColumnValues(const T* all, int left, int columns) {
        if (IS_THERE) raw = *reinterpret_cast<const uint4*>(all + min(left + int(threadIdx.x % WARP) * VECTOR, columns - VECTOR));
    }

    __device__ __forceinline__ void get(int span, float (&values)[VECTOR]) const {
        const auto mine = [&](unsigned word) { return IS_THERE ? __shfl_sync(ALL_LANES, word, 4 * span + threadIdx.x % 4) : 0; };
        const uint4 words = {mine(raw.x), mine(raw.y), mine(raw.z), mine(raw.w)};
        load_vector(reinterpret_cast<const T*>(&words), values);
    }
};

typedef half_t ResidualTile[SPANS][ROWS][SPAN];

// sums = factor * sums + bias + residual
__device__ __forceinline__ void add_terms(Sums& sums, float factor, ColumnValues<half_t, HAS_BIAS> bias, const ResidualTile& residual) {
#pragma unroll
    for (int span = 0; span < SPANS; ++span) {
        float shifts[VECTOR];
        bias.get(span, shifts);
#pragma unroll
        for (int own = 0; own < OWN; ++own) {
            float added[VECTOR];
            if (HAS_RESIDUAL) load_vector(&residual[span][row_in_tile(own)][threadIdx.x % 4 * VECTOR], added);
#pragma unroll
            for (int i = 0; i < VECTOR; ++i) {
                float& sum = sum_at(sums, span, own, i);
                sum = fmaf(sum, factor, HAS_RESIDUAL ? shifts[i] + added[i] : shifts[i]);
            }
        }
    }
}

// scale * activation(x). The hardware's tanh has 11 good bits, which is ample for a result in FP8.
__device__ __forceinline__ float scaled_activation(float x, float scale) {
    if (sizeof(OUT_T) > 1) return activate(x, ACTIVATION);
    if (ACTIVATION != GELU_TANH) return scale * activate(x, ACTIVATION);
    float tanh;
    asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(x * fmaf(x * x, 0.0356774081f, 0.797884561f)));
    const float half = x * (0.5f * scale);
    return fmaf(half, tanh, half);
}

// A branch around a store would keep the compiler from interleaving the work on several rows.
template <typename T>
__device__ __forceinline__ void store_if(bool is_inside, T* to, const float (&values)[VECTOR]) {
    asm volatile("{ .reg .pred inside; setp.ne.b32 inside, %0, 0; @inside st.global.v4.b32 [%1], {%2, %3, %4, %5}; }"
                 :
                 : "r"(int(is_inside)), "l"(to), "r"(pack_pair<T>(values[0], values[1])), "r"(pack_pair<T>(values[2], values[3])),
                   "r"(pack_pair<T>(values[4], values[5])), "r"(pack_pair<T>(values[6], values[7]))
                 : "memory");
}

// A result is FP8 only if it has a proven bound, so nothing here looks for values that are too large.
__device__ __forceinline__ void store_if(bool is_inside, fp8_t* to, const float (&values)[VECTOR]) {
    asm volatile("{ .reg .pred inside; .reg .b16 a, b, c, d; setp.ne.b32 inside, %0, 0;"
                 "  cvt.rn.satfinite.e4m3x2.f32 a, %3, %2; cvt.rn.satfinite.e4m3x2.f32 b, %5, %4;"
                 "  cvt.rn.satfinite.e4m3x2.f32 c, %7, %6; cvt.rn.satfinite.e4m3x2.f32 d, %9, %8;"
                 "  @inside st.global.v4.b16 [%1], {a, b, c, d}; }"
                 :
                 : "r"(int(is_inside)), "l"(to), "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]),
                   "f"(values[4]), "f"(values[5]), "f"(values[6]), "f"(values[7])
                 : "memory");
}

struct Result {
    OUT_T* out;
    // With FP8_COPY, it gets the result too.
    fp8_t* copy;
    // For whichever of the two is FP8.
    float scale;
    int rows, columns;

    __device__ __forceinline__ void write(Sums& sums, int2 corner) const {
#pragma unroll
        for (int span = 0; span < SPANS; ++span) {
            if (corner.y + span * SPAN >= columns) break;
#pragma unroll
            for (int own = 0; own < OWN; ++own) {
                const int row = corner.x + row_in_tile(own);
                const size_t place = size_t(row) * columns + corner.y + threadIdx.x % 4 * VECTOR + span * SPAN;
                float values[VECTOR], scaled[VECTOR];
#pragma unroll
                for (int i = 0; i < VECTOR; ++i) {
                    values[i] = scaled_activation(sum_at(sums, span, own, i), scale);
                    scaled[i] = values[i] * scale;
                }
                store_if(row < rows, out + place, values);
                if (FP8_COPY) store_if(row < rows, copy + place, scaled);
            }
        }
    }
};
