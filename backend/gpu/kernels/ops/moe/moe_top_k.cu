// `gyre_ops::MoeTopK`. A warp takes one token, holds its scores in registers, and selects one expert per iteration.
//
// LANE_EXPERTS: experts per lane.
#include "tile/activations.cuh"

constexpr int THREADS = 128;

struct MoeTopKParams {
    const float* logits;
    // May be null.
    const float* bias;
    u8* ids;
    float* weights;
    i64 id_stride;
    // Each selected expert is kept by one lane, so `used` is at most the warp size.
    int tokens, experts, used;
    int is_sigmoid, normalizes;
    float low, high;
};

// An unsigned key in the order of `gyre_ops::sort_key`. A weight is never -0.
GYRE_INLINE u32 sort_key(float weight) {
    const u32 bits = __float_as_uint(weight);
    return bits >> 31 ? ~bits : bits | 0x80000000u;
}

GYRE_KERNEL(THREADS, 4) gyre_moe_top_k(const MoeTopKParams p) {
    if (p.bias && threadIdx.x == 0) prefetch(p.bias, p.experts * sizeof(float));
    pdl_launch_dependents();
    pdl_wait();
    const int lane = threadIdx.x % WARP, warp = blockIdx.x * (THREADS / WARP) + threadIdx.x / WARP;
    // Warps past the last token still take part in the shuffles.
    const int token = min(warp, p.tokens - 1);
    const float* logits = p.logits + i64(token) * p.experts;
#define FOR_EACH_EXPERT _Pragma("unroll") for (int i = 0; i < LANE_EXPERTS; ++i)

    // A finite initial maximum keeps a fully masked row from producing NaN.
    float scores[LANE_EXPERTS], biases[LANE_EXPERTS], largest = -3.4028234e38f, total = 0.0f;
    FOR_EACH_EXPERT scores[i] = lane + i * WARP < p.experts ? logits[lane + i * WARP] : __uint_as_float(0xff800000u);
    FOR_EACH_EXPERT biases[i] = p.bias && lane + i * WARP < p.experts ? p.bias[lane + i * WARP] : 0.0f;
    if (p.is_sigmoid) {
        FOR_EACH_EXPERT scores[i] = activate(SIGMOID, scores[i]);
    } else {
        FOR_EACH_EXPERT largest = fmaxf(largest, scores[i]);
        largest = lane_max(largest);
        FOR_EACH_EXPERT total += scores[i] = expf(scores[i] - largest);
        total = lane_sum(total);
        const float factor = total == 0.0f ? 0.0f : 1.0f / total;
        FOR_EACH_EXPERT scores[i] *= factor;
    }

    // Key 0 marks an expert that is already selected or absent. The one NaN whose key is 0 gets key 1.
    u32 keys[LANE_EXPERTS], picked = 0;
    FOR_EACH_EXPERT keys[i] = lane + i * WARP < p.experts ? max(sort_key(scores[i] + biases[i]), 1u) : 0;
    for (int pick = 0; pick < p.used; ++pick) {
        u32 own = 0, own_expert = 0;
        FOR_EACH_EXPERT if (keys[i] > own) own = keys[i], own_expert = lane + i * WARP;
        const u32 best = warp_max(own), expert = ~warp_max(own == best ? ~own_expert : 0);
        FOR_EACH_EXPERT if (u32(lane + i * WARP) == expert) keys[i] = 0;
        if (lane == pick) picked = expert;
    }

    float weight = 0.0f;
    FOR_EACH_EXPERT {
        const float score = shuffle_xor(scores[i], lane ^ picked % WARP);
        if (lane < p.used && picked / WARP == i) weight = score;
    }
    if (p.normalizes) weight /= fmaxf(fminf(lane_sum(weight), p.high), p.low);
    if (lane >= p.used || warp >= p.tokens) return;
    reinterpret_cast<u32*>(p.ids + token * p.id_stride)[lane] = picked;
    p.weights[i64(token) * p.used + lane] = weight;
}
