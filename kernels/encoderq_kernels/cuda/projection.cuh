// What becomes of the sums of x @ weight.T, as decoder_twins.project defines it.
// Only FP32 is added to, and only FP32 may have an odd number of columns.

typedef Precision<FP32>::type out_t;

struct Projection {
    const half_t* bias;
    const int* places;
    out_t* out;
    int rows, columns, add;
    float scale;

    // The sums of an even column and the next.
    __device__ __forceinline__ void put(int row, int column, float left, float right) const {
        if (row >= rows || column >= columns) return;
        if (places && (row = places[row]) < 0) return;
        out_t* to = out + size_t(row) * columns + column;
        const bool has_right = column + 1 < columns;
        left = finish(left, column);
        if (has_right) right = finish(right, column + 1);
#if FP32
        if (columns % 2) {
            to[0] = left + (add ? to[0] : 0);
            if (has_right) to[1] = right + (add ? to[1] : 0);
        } else {
            float2* pair = reinterpret_cast<float2*>(to);
            const float2 before = add ? *pair : make_float2(0, 0);
            *pair = make_float2(left + before.x, right + before.y);
        }
#else
        *reinterpret_cast<unsigned*>(to) = pack_pair(left, right);
#endif
    }

    // The same bits wherever it is inlined: the last product is never fused with the addition.
    __device__ __forceinline__ float finish(float sum, int column) const {
        return __fmul_rn(scale, activate(sum + (bias ? load(bias + column) : 0), ACTIVATION));
    }
};
