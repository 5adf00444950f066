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

// Starts a copy of one box of a matrix. What lies outside the matrix arrives as zeros.
__device__ __forceinline__ void copy_box(void* to, const TensorMap& map, int byte, int row, Barrier& landed) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
                 :
                 : "r"(shared_address(to)), "l"(&map), "r"(byte), "r"(row), "r"(shared_address(&landed))
                 : "memory");
}

// The same for a map of five dimensions, of which the middle three are copied whole. The box goes
// to the same place in each of the cluster's BLOCKS.
template <int BLOCKS>
__device__ __forceinline__ void multicast_box(void* to, const TensorMap& map, int byte, int outer, Barrier& landed) {
#define COPY "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
#define PLACES " [%0], [%1, {%2, 0, 0, 0, %3}], [%4]"
#define OPERANDS "r"(shared_address(to)), "l"(&map), "r"(byte), "r"(outer), "r"(shared_address(&landed))
    constexpr unsigned short all = (1 << BLOCKS) - 1;
    if constexpr (BLOCKS == 1) asm volatile(COPY PLACES ";" ::OPERANDS : "memory");
    else asm volatile(COPY ".multicast::cluster" PLACES ", %5;" ::OPERANDS, "h"(all) : "memory");
#undef COPY
#undef PLACES
#undef OPERANDS
}
