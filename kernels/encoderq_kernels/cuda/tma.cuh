// Hopper's copy engine (TMA), and the barriers in shared memory on which its copies complete.

struct alignas(64) TensorMap { unsigned long long opaque[16]; };

struct Barrier {
    unsigned long long state;

    __device__ __forceinline__ void init(int arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals));
    }

    // Arrives, and keeps the phase open until copies of so many bytes have landed.
    __device__ __forceinline__ void expect(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                     : "memory");
    }

    // Arrives at this barrier's counterpart in a block of the cluster.
    __device__ __forceinline__ void arrive_in(int block) {
        asm volatile("{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1;"
                     "  mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(shared_address(this)), "r"(block)
                     : "memory");
    }

    // A whole warp calls it, and arrives once. A copy may then overwrite what its lanes have read.
    __device__ __forceinline__ void arrive_after_reads() {
        publish_copies();
        __syncwarp();
        if (threadIdx.x % WARP == 0) asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }

    // Waits for the end of an even or odd phase. On a new barrier, the odd one counts as ended.
    __device__ __forceinline__ void wait(int parity) {
        for (int has_ended = 0; !has_ended;)
            asm volatile("{ .reg .pred ended; mbarrier.try_wait.parity.shared::cta.b64 ended, [%1], %2;"
                         "  selp.b32 %0, 1, 0, ended; }"
                         : "=r"(has_ended)
                         : "r"(shared_address(this)), "r"(parity)
                         : "memory");
    }
};

// Every thread of the cluster calls it, after the barriers' `init` and before their first use.
__device__ __forceinline__ void publish_barriers() {
    asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// Starts a copy of two values to the counterpart of `to` in a block of the cluster. It completes on
// that block's counterpart of `landed`.
__device__ __forceinline__ void send(int block, float2* to, float2 values, Barrier& landed) {
    asm volatile("{ .reg .b32 to, landed; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 landed, %1, %2;"
                 "  st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [to], {%3, %4}, [landed]; }"
                 :
                 : "r"(shared_address(to)), "r"(shared_address(&landed)), "r"(block), "f"(values.x), "f"(values.y)
                 : "memory");
}

// Starts a copy of one box of a matrix, to the same place in each of the cluster's BLOCKS. What lies
// outside the matrix arrives as zeros. Of a map of five DIMENSIONS, the middle three are copied whole.
template <int BLOCKS = 1, int DIMENSIONS = 2>
__device__ __forceinline__ void copy_box(void* to, const TensorMap& map, int byte, int outer, Barrier& landed) {
#define COPY(rank, middle, multicast, mask) \
    asm volatile("cp.async.bulk.tensor." rank ".shared::cluster.global.mbarrier::complete_tx::bytes" multicast \
                 " [%0], [%1, {%2, " middle "%3}], [%4]" mask ";" \
                 : \
                 : "r"(shared_address(to)), "l"(&map), "r"(byte), "r"(outer), "r"(shared_address(&landed)), "h"(all) \
                 : "memory")
    constexpr unsigned short all = (1 << BLOCKS) - 1;
    if constexpr (DIMENSIONS == 2 && BLOCKS == 1) COPY("2d", "", "", "");
    else if constexpr (DIMENSIONS == 2) COPY("2d", "", ".multicast::cluster", ", %5");
    else if constexpr (BLOCKS == 1) COPY("5d", "0, 0, 0, ", "", "");
    else COPY("5d", "0, 0, 0, ", ".multicast::cluster", ", %5");
#undef COPY
}
