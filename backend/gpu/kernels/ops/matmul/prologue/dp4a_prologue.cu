// Quantizes activations for the DP4A kernels, group by group. Eight lanes take a sub-block of 32.
#include "formats/floats.cuh"
#include "formats/int8.cuh"
#include "ops/matmul/prologue/sub_block_terms.cuh"

struct Dp4aPrologueParams {
    FlatRows rows;
    // The same rows if they are aligned F32 without gaps, and else null.
    const float* dense;
    u32* quants;
    SubBlockTerms* terms;
    // In words of four values.
    int count;
    int group;
    int width;
};

constexpr int THREADS = 256;
constexpr int SUB_BLOCK_LANES = 8;

GYRE_KERNEL(THREADS, 4) gyre_dp4a_prologue(const Dp4aPrologueParams p) {
    // Launching the matmul that follows first gives it time to prefetch its weights.
    pdl_launch_dependents();
    const int word = blockIdx.x * THREADS + threadIdx.x;
    const u32 source = min(word, p.count - 1);
    pdl_wait();
    const RowFormat& format = p.rows.values;
    float values[4];
    unpack_floats(values, p.dense ? load_once(p.dense + 4 * i64(source))
                                  : widen_vec4(format.format, format.vec4(p.rows.row(source / p.width), source % p.width, 4 * p.width)));
    const Quantizer quantizer(lane_max(largest_magnitude(values, 0.0f), p.group));
    const u32 quants = quantizer.quants(values);
    const int half_sum = lane_sum(dot4(quants, 0x01010101u, 0), SUB_BLOCK_LANES / 2), sum = half_sum + shuffle_xor(half_sum, SUB_BLOCK_LANES / 2);
    if (word >= p.count) return;
    p.quants[word] = quants;
    if (word % SUB_BLOCK_LANES == 0) p.terms[word / SUB_BLOCK_LANES] = {quantizer.scale, int(u32(sum) << 16 | u16(half_sum))};
}
