// One token's WIDTH values, spread over the registers of a warp.

constexpr int VECTORS_PER_LANE = (WIDTH + WARP * VECTOR - 1) / (WARP * VECTOR);

struct Row {
    float values[VECTORS_PER_LANE][VECTOR] = {};

    // Calls visit(this lane's values, their first column) for each vector that the lane holds.
    template <typename Visit>
    __device__ __forceinline__ void each(Visit visit) {
#pragma unroll
        for (int i = 0; i < VECTORS_PER_LANE; ++i) {
            const int column = (i * WARP + threadIdx.x % WARP) * VECTOR;
            if (column < WIDTH) visit(values[i], column);
        }
    }

    template <typename T>
    __device__ __forceinline__ void add(const T* row, float scale = 1) {
        each([&](float(&mine)[VECTOR], int column) {
            float theirs[VECTOR];
            load_vector(row + column, theirs);
#pragma unroll
            for (int j = 0; j < VECTOR; ++j) mine[j] += scale * theirs[j];
        });
    }

    // A layer norm, or a root-mean-square norm, of the first USED values. The others must be zero, here
    // and in `gain` and `bias`.
    template <bool IS_RMS, int USED = WIDTH>
    __device__ __forceinline__ void norm(const fp16_t* gain, const fp16_t* bias, float eps) {
        float sum = 0;
        each([&](float(&mine)[VECTOR], int) {
#pragma unroll
            for (int j = 0; j < VECTOR; ++j) sum += mine[j];
        });
        const float mean = IS_RMS ? 0 : warp_sum(sum) / USED;

        float squares = 0;
        each([&](float(&mine)[VECTOR], int column) {
#pragma unroll
            for (int j = 0; j < VECTOR; ++j)
                if (USED == WIDTH || column + j < USED) squares += (mine[j] - mean) * (mine[j] - mean);
        });
        const float scale = rsqrtf(warp_sum(squares) / USED + eps);

        each([&](float(&mine)[VECTOR], int column) {
            float gains[VECTOR], biases[VECTOR] = {};
            load_vector(gain + column, gains);
            if (!IS_RMS) load_vector(bias + column, biases);
#pragma unroll
            for (int j = 0; j < VECTOR; ++j) mine[j] = (mine[j] - mean) * scale * gains[j] + biases[j];
        });
    }

    template <typename T>
    __device__ __forceinline__ void store(T* row) {
        each([&](float(&mine)[VECTOR], int column) { store_vector(row + column, mine); });
    }
};
