// Quantizes activations group by group, for W4A8. Eight lanes take a run. The values are 16-byte aligned.
#include "common/quantize.cuh"
#include "common/w4a8.cuh"

struct Params {
    const float* values;
    u32* codes;
    RunTerms* terms;
    // Both in words of four values.
    int count;
    int group;
};

constexpr int THREADS = 256;
constexpr int RUN_LANES = RUN / 4;

GYRE_KERNEL(THREADS, 4) gyre_quantize_groups(const Params p) {
    // Releasing first gives the product that follows time to prefetch its weights.
    release_next_kernel();
    await_inputs();
    const int word = blockIdx.x * THREADS + threadIdx.x;
    float values[4];
    unpack_floats(values, load_once(p.values + 4 * i64(min(word, p.count - 1))));
    const Quantizer quantizer(lane_max(largest_magnitude(values, 0.0f), p.group));
    const u32 codes = quantizer.codes(values);
    const int code_sum = lane_sum(dot4(codes, 0x01010101u, 0), RUN_LANES);
    if (word >= p.count) return;
    p.codes[word] = codes;
    if (word % RUN_LANES == 0) p.terms[word / RUN_LANES] = {quantizer.scale, code_sum};
}
