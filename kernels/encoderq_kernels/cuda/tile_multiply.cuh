// The wgmma of a GEMM's tile: 64 rows by COLUMNS, over 32 bytes of each operand's rows in shared memory.

// The instruction names each of its registers. These are the names for 64 columns at a time.
#define FIRST_16 "%3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18"
#define NAMES_0 FIRST_16 ", %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34"
#define NAMES_1 ", %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, " \
    "%51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66"
#define NAMES_2 ", %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, " \
    "%83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98"
#define FOUR(n) "+f"(sum[n][0]), "+f"(sum[n][1]), "+f"(sum[n][2]), "+f"(sum[n][3])
#define SUMS(n) FOUR(n), FOUR(n + 1), FOUR(n + 2), FOUR(n + 3), FOUR(n + 4), FOUR(n + 5), FOUR(n + 6), FOUR(n + 7)

#if FP8
#define TYPES "k32.f32.e4m3.e4m3"
#define NO_TRANSPOSE ""
#else
#define TYPES "k16.f32." HALF_PTX "." HALF_PTX
#define NO_TRANSPOSE ", 0, 0"
#endif

// `a`, `b` and `add` are only read. They are listed as outputs so that their numbers come first.
#define WGMMA(columns, names, ...) \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %2, 0; wgmma.mma_async.sync.aligned.m64n" columns TYPES \
                 " {" names "}, %0, %1, add, 1, 1" NO_TRANSPOSE "; }" \
                 : "+l"(a), "+l"(b), "+r"(add), __VA_ARGS__)

// Starts sum = a * b.T, plus the old sum if `add`.
__device__ __forceinline__ void tile_multiply(float (&sum)[COLUMNS / 8][4], unsigned long long a, unsigned long long b, int add) {
#if COLUMNS == 32
    WGMMA("32", FIRST_16, FOUR(0), FOUR(1), FOUR(2), FOUR(3));
#elif COLUMNS == 64
    WGMMA("64", NAMES_0, SUMS(0));
#elif COLUMNS == 128
    WGMMA("128", NAMES_0 NAMES_1, SUMS(0), SUMS(8));
#else
    static_assert(COLUMNS == 192, "no wgmma is written out for this width");
    WGMMA("192", NAMES_0 NAMES_1 NAMES_2, SUMS(0), SUMS(8), SUMS(16));
#endif
}
