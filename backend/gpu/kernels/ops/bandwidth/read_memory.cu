// Reads memory and does nothing else: the bandwidth that the matrix-vector kernels are measured against.
#include "arch/primitives.cuh"

struct ReadMemoryParams {
    const uint4* chunks;
    i64 count;
    // Gets a word now and then, so that the reads cannot be dropped.
    u32* sink;
};

constexpr int THREADS = 256;
constexpr int CHUNKS = 8;

GYRE_KERNEL(THREADS, 4) gyre_read_memory(const ReadMemoryParams p) {
    begin_kernel();
    const i64 first = i64(blockIdx.x) * THREADS * CHUNKS + threadIdx.x;
    u32 mixed = 0;
#pragma unroll
    for (int i = 0; i < CHUNKS; ++i) {
        const uint4 chunk = load_once(p.chunks + min(first + i * THREADS, p.count - 1));
        mixed ^= chunk.x ^ chunk.y ^ chunk.z ^ chunk.w;
    }
    if (mixed == 0x9e3779b9u) *p.sink = mixed;
}
