// Expands four-bit weights to INT8 for a GEMM, at the speed of the memory. A thread takes GROUPS groups of 16.
#include "formats/four_bit.cuh"

constexpr int THREADS = 256;
constexpr int GROUPS = 8;

struct Int4ExpandParams {
    const uint2* nibbles;
    Codebook codebook;
    uint4* weights;
    int groups;
};

GYRE_KERNEL(THREADS, 4) gyre_int4_expand(const Int4ExpandParams p) {
    __shared__ LevelTable table;
    begin_kernel();
    const int first = blockIdx.x * THREADS * GROUPS + threadIdx.x;
    uint2 nibbles[GROUPS];
    u32 scales[GROUPS];
#pragma unroll
    for (int i = 0; i < GROUPS; ++i) {
        const int group = min(first + i * THREADS, p.groups - 1);
        nibbles[i] = p.nibbles[group], scales[i] = p.codebook.relative_scale(group);
    }
    table.fill<THREADS>(p.codebook);
#pragma unroll
    for (int i = 0; i < GROUPS; ++i) {
        if (first + i * THREADS < p.groups) p.weights[first + i * THREADS] = table.expand(nibbles[i], scales[i]);
    }
}
