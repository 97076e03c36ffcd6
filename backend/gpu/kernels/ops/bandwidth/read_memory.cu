// Only reads memory, to measure the bandwidth roofline that the GEMV kernels are compared with.
#include "arch/primitives.cuh"

struct ReadMemoryParams {
    const uint4* vectors;
    i64 count;
    // Written on a rare condition, so that the compiler cannot drop the loads.
    u32* checksum;
};

constexpr int THREADS = 256;
constexpr int THREAD_VECTORS = 8;

GYRE_KERNEL(THREADS, 4) gyre_read_memory(const ReadMemoryParams p) {
    begin_kernel();
    const i64 first = i64(blockIdx.x) * THREADS * THREAD_VECTORS + threadIdx.x;
    u32 mixed = 0;
#pragma unroll
    for (int i = 0; i < THREAD_VECTORS; ++i) {
        const uint4 vector = load_once(p.vectors + min(first + i * THREADS, p.count - 1));
        mixed ^= vector.x ^ vector.y ^ vector.z ^ vector.w;
    }
    if (mixed == 0x9e3779b9u) *p.checksum = mixed;
}
