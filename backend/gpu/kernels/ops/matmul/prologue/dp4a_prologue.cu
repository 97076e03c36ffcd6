// Quantizes activations group by group. Eight lanes take a run of 32.
#include "formats/floats.cuh"
#include "formats/int8.cuh"
#include "ops/matmul/prologue/sub_block_terms.cuh"

struct Params {
    FlatRows rows;
    // The same rows if they are aligned F32 without gaps, and else null.
    const float* dense;
    u32* codes;
    RunTerms* terms;
    // In words of four values.
    int count;
    int group;
    int width;
    int unused;
};

constexpr int THREADS = 256;
constexpr int RUN_LANES = 8;

GYRE_KERNEL(THREADS, 4) gyre_dp4a_prologue(const Params p) {
    // Releasing first gives the product that follows time to prefetch its weights.
    release_next_kernel();
    const int word = blockIdx.x * THREADS + threadIdx.x;
    const u32 source = min(word, p.count - 1);
    await_inputs();
    const RowFormat& format = p.rows.values;
    float values[4];
    unpack_floats(values, p.dense ? load_once(p.dense + 4 * i64(source))
                                  : widen_quad(format.format, format.quad(p.rows.row(source / p.width), source % p.width, 4 * p.width)));
    const Quantizer quantizer(lane_max(largest_magnitude(values, 0.0f), p.group));
    const u32 codes = quantizer.codes(values);
    const int half_sum = lane_sum(dot4(codes, 0x01010101u, 0), RUN_LANES / 2), sum = half_sum + shuffle_xor(half_sum, RUN_LANES / 2);
    if (word >= p.count) return;
    p.codes[word] = codes;
    if (word % RUN_LANES == 0) p.terms[word / RUN_LANES] = {quantizer.scale, int(u32(sum) << 16 | u16(half_sum))};
}
