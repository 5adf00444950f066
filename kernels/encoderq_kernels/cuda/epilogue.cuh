// What becomes of the sums of x @ weight.T, as `launch.linear` describes it.
//
// `out` and `added` have rows of `stride` values, which for FP16 is a multiple of VECTOR. Those past
// `columns` are left alone or set to zero. Only FP32 is added to.

typedef Precision<FP32>::type out_t;

__device__ __forceinline__ float2 as_vector(const float (&v)[2]) { return make_float2(v[0], v[1]); }
__device__ __forceinline__ float4 as_vector(const float (&v)[4]) { return make_float4(v[0], v[1], v[2], v[3]); }

struct Epilogue {
    const half_t* bias;
    const int* places;
    out_t* out;
    int rows, columns, stride;
    const half_t* added;
    int add;
    float scale;

    // Null if the row goes nowhere.
    __device__ __forceinline__ out_t* row_of(int row) const {
        if (row >= rows || (places && (row = places[row]) < 0)) return nullptr;
        return out + size_t(row) * stride;
    }

    // The sums of N columns, from a multiple of N on. They take up to 16 bytes.
    template <int N>
    __device__ __forceinline__ void put(out_t* row, int column, float (&sums)[N]) const {
        if (!row || column >= columns) return;
        if (bias)
#pragma unroll
            for (int j = 0; j < N; ++j) sums[j] += load(bias + min(column + j, columns - 1));
        // The same bits wherever it is inlined: this product is never fused with an addition.
#pragma unroll
        for (int j = 0; j < N; ++j) sums[j] = __fmul_rn(scale, activate(sums[j], ACTIVATION));
        if (added || columns - column < N)
#pragma unroll
            for (int j = 0; j < N; ++j)
                sums[j] = column + j >= columns ? 0 : sums[j] + (added ? load(added + (row - out) + column + j) : 0);
        write(row + column, columns - column, sums);
    }

   private:
    template <int N>
    __device__ __forceinline__ void write(half_t* to, int, const float (&values)[N]) const {
        if constexpr (N == VECTOR) store_vector(to, values);
        else *reinterpret_cast<unsigned*>(to) = pack_pair(values[0], values[1]);
    }

    // No other thread adds to these. The addition is atomic so that nothing waits for the old value.
    template <int N>
    __device__ __forceinline__ void write(float* to, int count, const float (&values)[N]) const {
        if (stride % N == 0) {
            const auto all = as_vector(values);
            auto* place = reinterpret_cast<decltype(as_vector(values))*>(to);
            if (!add) return void(*place = all);
#if __CUDA_ARCH__ >= 900
            return void(atomicAdd(place, all));
#endif
        }
#pragma unroll
        for (int j = 0; j < N; ++j) {
            if (j >= count) break;
            if (add) atomicAdd(to + j, values[j]);
            else to[j] = values[j];
        }
    }
};
