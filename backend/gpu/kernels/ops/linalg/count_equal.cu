// Counts equal values with one CTA, since the inputs hold only a label for each sample.
#include "arch/primitives.cuh"

constexpr int THREADS = 1024;

struct CountEqualParams {
    const int* a;
    const int* b;
    i64* result;
    u32 count;
};

GYRE_KERNEL(THREADS, 1) gyre_count_equal(const CountEqualParams p) {
    __shared__ u32 of_warp[THREADS / WARP];
    begin_kernel();
    u32 equal = 0;
#pragma unroll 8
    for (u32 at = threadIdx.x; at < p.count; at += THREADS) equal += p.a[at] == p.b[at];
    equal = lane_sum(equal);
    if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = equal;
    __syncthreads();
    equal = lane_sum(of_warp[threadIdx.x % WARP]);
    if (threadIdx.x == 0) *p.result = equal;
}
