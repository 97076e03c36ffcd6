// Joins the splits of attention, in their order. A block takes a row of the result.
//
// THREADS: the block's size, and the most splits.
#include "common/primitives.cuh"

struct Params {
    const float* sums;
    // Each split's largest score, and its total weight.
    const float2* statistics;
    float* results;
    int splits;
    int width;
};

GYRE_KERNEL(THREADS, 4) gyre_attention_merge(const Params p) {
    __shared__ float2 statistics[THREADS];
    __shared__ float weights[THREADS];
    const i64 first = i64(blockIdx.x) * p.splits;
    const bool has_split = int(threadIdx.x) < p.splits;
    begin_kernel();
    if (has_split) statistics[threadIdx.x] = p.statistics[first + threadIdx.x];
    __syncthreads();
    if (has_split) {
        float largest = statistics[0].x;
        for (int split = 1; split < p.splits; ++split) largest = fmaxf(largest, statistics[split].x);
        weights[threadIdx.x] = expf(statistics[threadIdx.x].x - largest);
    }
    __syncthreads();
    for (int column = threadIdx.x; column < p.width; column += THREADS) {
        float sum = 0.0f, total = 0.0f;
#pragma unroll 8
        for (int split = 0; split < p.splits; ++split) {
            sum = fmaf(weights[split], p.sums[(first + split) * p.width + column], sum);
            total = fmaf(weights[split], statistics[split].y, total);
        }
        p.results[i64(blockIdx.x) * p.width + column] = total == 0.0f ? 0.0f : sum / total;
    }
}
