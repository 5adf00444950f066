// Hopper's matrix instruction (wgmma), which four warps issue together: 64 rows, 16 to a warp.
//
// Left operands and sums lie in the lanes as they do for multiply_add. The right operand is read
// straight from shared memory, once for the four warps, and that is the gain.

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define HAS_WARP_GROUPS

// Describes swizzled rows of ROW_BYTES (64 or 128) in shared memory.
template <int ROW_BYTES>
__device__ __forceinline__ unsigned long long describe(const half_t* start) {
    constexpr unsigned long long eight_rows = 8 * ROW_BYTES / 16, swizzle = ROW_BYTES == 128 ? 1 : 2;
    return shared_address(start) / 16 % (1 << 14) | eight_rows << 16 | eight_rows << 32 | swizzle << 62;
}

// Lets the instruction see what this thread has copied to shared memory. A barrier must follow.
__device__ __forceinline__ void publish_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Keeps the compiler from moving its own use of these registers across this point.
template <int N>
__device__ __forceinline__ void hold(float (&sum)[N][4]) {
#pragma unroll
    for (int i = 0; i < 4 * N; ++i) asm volatile("" : "+f"(sum[i / 4][i % 4])::"memory");
}

template <int N>
__device__ __forceinline__ void hold(unsigned (&left)[N][4]) {
#pragma unroll
    for (int i = 0; i < 4 * N; ++i) asm volatile("" : "+r"(left[i / 4][i % 4])::"memory");
}

__device__ __forceinline__ void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ __forceinline__ void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all groups of products but the NEWEST.
template <int NEWEST = 0>
__device__ __forceinline__ void wait_for_products() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(NEWEST) : "memory"); }

#define FOUR(n) "+f"(sum[n][0]), "+f"(sum[n][1]), "+f"(sum[n][2]), "+f"(sum[n][3])
#define OPERANDS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(add)), "n"(int(ROWS_ARE_SUMMED))

// Starts sum (64x64) = a (64x16) * b, plus the old sum if `add`. In memory a row of b is one column
// of the sum, or with ROWS_ARE_SUMMED, one of the 16 terms.
template <bool ROWS_ARE_SUMMED>
__device__ __forceinline__ void group_multiply(float (&sum)[8][4], const unsigned (&a)[4], unsigned long long b, bool add) {
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %37, 0;"
                 "wgmma.mma_async.sync.aligned.m64n64k16.f32." HALF_PTX "." HALF_PTX " "
                 "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18,"
                 " %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31},"
                 "{%32, %33, %34, %35}, %36, add, 1, 1, %38; }"
                 : FOUR(0), FOUR(1), FOUR(2), FOUR(3), FOUR(4), FOUR(5), FOUR(6), FOUR(7)
                 : OPERANDS);
}

// The same for a sum of 64x32.
template <bool ROWS_ARE_SUMMED>
__device__ __forceinline__ void group_multiply(float (&sum)[4][4], const unsigned (&a)[4], unsigned long long b, bool add) {
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %21, 0;"
                 "wgmma.mma_async.sync.aligned.m64n32k16.f32." HALF_PTX "." HALF_PTX " "
                 "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15},"
                 "{%16, %17, %18, %19}, %20, add, 1, 1, %22; }"
                 : FOUR(0), FOUR(1), FOUR(2), FOUR(3)
                 : OPERANDS);
}

#undef FOUR
#undef OPERANDS

#else

__device__ __forceinline__ void publish_copies() {}

#endif
