// `gyre_ops::ExpertIds`: a warp takes a token, with its shares in registers, and picks one expert after another.
//
// HELD: experts for each lane.
#include "tile/activations.cuh"

constexpr int THREADS = 128;

struct MoeTopKParams {
    const float* logits;
    u8* ids;
    float* results;
    i64 id_stride;
    // A lane keeps each pick, so no more are used than a warp has lanes.
    int tokens, experts, used;
    int is_sigmoid, normalizes;
    float low, high;
};

// Sorts upward as `gyre_ops::sort_key` does. A share is never -0.
GYRE_INLINE u32 key_of(float share) {
    const u32 bits = __float_as_uint(share);
    return bits >> 31 ? ~bits : bits | 0x80000000u;
}

GYRE_KERNEL(THREADS, 4) gyre_moe_top_k(const MoeTopKParams p) {
    pdl_launch_dependents();
    pdl_wait();
    const int lane = threadIdx.x % WARP, number = blockIdx.x * (THREADS / WARP) + threadIdx.x / WARP;
    // Warps past the end stay for the shuffles.
    const int token = min(number, p.tokens - 1);
    const float* logits = p.logits + i64(token) * p.experts;
#define FOR_EACH_HELD _Pragma("unroll") for (int i = 0; i < HELD; ++i)

    // A finite floor keeps a wholly masked row from making NaN.
    float shares[HELD], largest = -3.4028234e38f, total = 0.0f;
    FOR_EACH_HELD shares[i] = lane + i * WARP < p.experts ? logits[lane + i * WARP] : __uint_as_float(0xff800000u);
    if (p.is_sigmoid) {
        FOR_EACH_HELD shares[i] = activate(SIGMOID, shares[i]);
    } else {
        FOR_EACH_HELD largest = fmaxf(largest, shares[i]);
        largest = lane_max(largest);
        FOR_EACH_HELD total += shares[i] = expf(shares[i] - largest);
        total = lane_sum(total);
        const float factor = total == 0.0f ? 0.0f : 1.0f / total;
        FOR_EACH_HELD shares[i] *= factor;
    }

    // 0 marks an expert that is taken or absent. One NaN has that key, and takes its neighbour's.
    u32 keys[HELD], picked_key = 0, picked = 0;
    FOR_EACH_HELD keys[i] = lane + i * WARP < p.experts ? max(key_of(shares[i]), 1u) : 0;
    for (int pick = 0; pick < p.used; ++pick) {
        u32 own = 0, own_expert = 0;
        FOR_EACH_HELD if (keys[i] > own) own = keys[i], own_expert = lane + i * WARP;
        const u32 best = warp_max(own), expert = ~warp_max(own == best ? ~own_expert : 0);
        FOR_EACH_HELD if (u32(lane + i * WARP) == expert) keys[i] = 0;
        if (lane == pick) picked_key = best, picked = expert;
    }

    float share = lane < p.used ? __uint_as_float(picked_key >> 31 ? picked_key & 0x7fffffffu : ~picked_key) : 0.0f;
    if (p.normalizes) share /= fmaxf(fminf(lane_sum(share), p.high), p.low);
    if (lane >= p.used || number >= p.tokens) return;
    reinterpret_cast<u32*>(p.ids + token * p.id_stride)[lane] = picked;
    p.results[i64(token) * p.used + lane] = share;
}
