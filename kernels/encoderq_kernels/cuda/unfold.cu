// Puts every `stride`-th frame between its neighbours, with a block for each row of `out`.
// Beyond the ends of a clip, which has `frames` rows, there are zeros.

#include "common.cuh"

extern "C" __global__ void unfold(const Precision<FP32>::type* x, int frames, int stride, int width, half_t* out) {
    const int middle = blockIdx.x * stride;
    for (int column = threadIdx.x; column < 3 * width; column += blockDim.x) {
        const int frame = middle % frames + column / width - 1;
        const bool is_within = 0 <= frame && frame < frames;
        const float value = is_within ? load(x + (size_t(middle) * width + column - width)) : 0;
        store(out + size_t(blockIdx.x) * 3 * width + column, value);
    }
}
