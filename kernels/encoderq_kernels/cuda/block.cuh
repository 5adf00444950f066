// Combines one value from each of a block's THREADS threads, and gives all of them the result.
template <typename Combine>
__device__ __forceinline__ float over_block(float value, Combine combine) {
    __shared__ float of_warps[THREADS / WARP];
#pragma unroll
    for (int step = WARP / 2; step > 0; step /= 2) value = combine(value, __shfl_xor_sync(ALL_LANES, value, step));
    // An earlier call may still be reading.
    __syncthreads();
    if (threadIdx.x % WARP == 0) of_warps[threadIdx.x / WARP] = value;
    __syncthreads();
    value = of_warps[0];
#pragma unroll
    for (int warp = 1; warp < THREADS / WARP; ++warp) value = combine(value, of_warps[warp]);
    return value;
}

__device__ __forceinline__ float block_max(float value) {
    return over_block(value, [](float a, float b) { return fmaxf(a, b); });
}

__device__ __forceinline__ float block_sum(float value) {
    return over_block(value, [](float a, float b) { return a + b; });
}
