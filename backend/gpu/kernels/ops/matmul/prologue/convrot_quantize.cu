// ConvRot's rotate-and-quantize: one block a row, with the row in registers.
//
// KEPT_SPANS, MAX_THREADS; ALIGNED: rows of values are 16-byte aligned, and rows of quants 4-byte aligned.
#include "ops/matmul/prologue/convrot_row.cuh"

struct ConvrotQuantizeParams {
    // The first.
    ConvrotRow row;
    i8* quants;
    float* scales;
    // From `moe_sort`, or null without experts. A row goes to the position of each row of results that takes it.
    const int* positions;
    // Blocks past `rows` write the zeroed rows of the packed form.
    int rows;
    // As in `ExpertIds`, and 1 without experts.
    int slots;
    int inputs;
    // About the CTAs that run at once. Once its own row has come, each prefetches that of the CTA that will replace it.
    u32 prefetch_distance;
};

struct WholeCta {
    static GYRE_INLINE int count() { return blockDim.x; }
    template <class Op>
    static GYRE_INLINE float reduce(float value) { return cta_reduce<Op>(value); }
};

GYRE_KERNEL(MAX_THREADS, 1) gyre_convrot_quantize(const ConvrotQuantizeParams p) {
    // Launching the matmul that follows first gives it time to prefetch its weights.
    pdl_launch_dependents();
    if (p.row.norm_weights && blockIdx.x + threadIdx.x == 0) prefetch(p.row.norm_weights, 4 * p.row.k);
    const int first_slot = blockIdx.x % p.inputs, token_start = blockIdx.x / p.inputs * p.slots;
    pdl_wait();
    const bool is_real = blockIdx.x < p.rows;
    ConvrotRow row = p.row;
    row.values += i64(blockIdx.x) * row.k;
    const auto position_of = [&](int slot) { return p.positions ? p.positions[token_start + slot] : token_start; };

    const auto store = [&](const Span& span, const Quantizer& quantizer, int start) {
#pragma unroll 1
        for (int slot = first_slot; slot < p.slots; slot += p.inputs) {
            store_quants<ALIGNED>(span, row.group, quantizer, p.quants + i64(position_of(slot)) * row.k, start, row.k);
        }
    };
    const auto prefetch_later_row = [&] {
        if (threadIdx.x == 0 && blockIdx.x + p.prefetch_distance < p.rows) prefetch(row.values + i64(p.prefetch_distance) * row.k, 4 * row.k);
    };
    const float scale = rotate_and_quantize<KEPT_SPANS, ALIGNED, true, WholeCta>(row, is_real ? row.k : 0, store, prefetch_later_row);
#pragma unroll 1
    for (int slot = first_slot + threadIdx.x * p.inputs; slot < p.slots && is_real; slot += blockDim.x * p.inputs) p.scales[position_of(slot)] = scale;
}
