// Packs the queries for lightning_mma. A warp writes one `PackedHeads`, with zeros past the last head.
//
// A power of two brings each head into F16's range. ReLU commutes with it, so the head's weight undoes it.
#include "ops/sparse/lightning.cuh"

struct LightningPackParams {
    LightningProblem problem;
    PackedHeads* packed;
};

GYRE_KERNEL(THREADS, 4) gyre_lightning_pack(const LightningPackParams params) {
    begin_kernel();
    const LightningProblem& p = params.problem;
    const u32 index = blockIdx.x * (THREADS / WARP) + threadIdx.x / WARP, atoms = divide_up(p.heads, PACKED_HEADS), lane = threadIdx.x % WARP;
    const int head = index % atoms * PACKED_HEADS + lane / QUAD, token = index / atoms % p.tokens, sequence = index / atoms / p.tokens;
    if (sequence >= p.sequences) return;
    float part[PART] = {}, weight = 0.0f, largest = 0.0f;
    if (head < p.heads) {
        p.load_query(part, head, token, sequence);
        weight = reinterpret_cast<const float*>(p.weights.row(token, sequence))[head];
    }
#pragma unroll
    for (int i = 0; i < PART; ++i) largest = fmaxf(largest, fabsf(part[i]));
    // Both the power and its inverse are normal numbers.
    const u32 power = min(max(__float_as_uint(lane_max(largest, QUAD)) & 0x7f800000u, 0x00800000u), 0x7e800000u);
    const float inverse = __uint_as_float(0x7f000000u - power);
    const auto pair = [&](int word) { return pack_pair<false>(inverse * part[2 * word], inverse * part[2 * word + 1]); };
#pragma unroll
    for (int i = 0; i < PART / 8; ++i) params.packed[index].fragments[i][lane] = make_uint4(pair(4 * i), pair(4 * i + 1), pair(4 * i + 2), pair(4 * i + 3));
    if (lane % QUAD == 0) params.packed[index].weights[lane / QUAD] = weight * __uint_as_float(power);
}
