// The Sinkhorn iteration that makes a token's mixing matrix. It is bound by latency, so each value has a lane: a pass is
// then two shuffles and one division.
#include "arch/primitives.cuh"

constexpr int THREADS = 128;
constexpr int STREAMS = 4;
constexpr int VALUES = STREAMS * STREAMS;

struct HcCombParams {
    // These three start at the part that belongs to the matrix.
    const u8* logits;
    const float* scale;
    const float* biases;
    float* results;
    i64 token_stride;
    // The first thread of this launch, and the total number of values.
    i64 first, count;
    float epsilon;
    int iterations;
};

GYRE_INLINE float column_sum(float value) {
    value += shuffle_xor(value, STREAMS);
    return value + shuffle_xor(value, 2 * STREAMS);
}

GYRE_KERNEL(THREADS, 4) gyre_hc_comb(const HcCombParams p) {
    begin_kernel();
    // Threads past the end stay for the shuffles.
    const i64 index = p.first + i64(blockIdx.x) * THREADS + threadIdx.x, token = min(index, p.count - 1) / VALUES;
    const int at = threadIdx.x % VALUES;
    const float logit = fmaf(reinterpret_cast<const float*>(p.logits + token * p.token_stride)[at], *p.scale, p.biases[at]);
    float value = expf(logit - lane_max(logit, STREAMS));
    value = value / lane_sum(value, STREAMS) + p.epsilon;
    for (int iteration = 0; iteration < p.iterations; ++iteration) {
        if (iteration > 0) value /= lane_sum(value, STREAMS) + p.epsilon;
        value /= column_sum(value) + p.epsilon;
    }
    if (index < p.count) p.results[index] = value;
}
