// ConvRot's rotate-and-quantize: one block a row, with the row in registers.
//
// Each thread keeps its part of KEPT_SPANS spans. What a longer row has beyond those is read and rotated twice, so
// the cost of a value rises gently with the width.
//
// KEPT_SPANS, MAX_THREADS; ALIGNED: rows of values are 16-byte aligned, and rows of quants 4-byte aligned.
#include "formats/convrot.cuh"
#include "tile/reduce.cuh"

struct ConvrotQuantizeParams {
    const float* values;
    i8* quants;
    float* scales;
    // Blocks past `rows` write the zeroed rows of the packed form.
    int rows;
    int k;
    // 1 for no rotation.
    int group;
    float normalizer;
};

// Values from `width` on count as zero.
GYRE_INLINE void load(Span& v, const float* row, int start, int width, bool last_read) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
        const int at = start + 64 * j + 4 * (threadIdx.x % SPAN_LANES);
        if (ALIGNED) {
            uint4 bits = make_uint4(0, 0, 0, 0);
            if (at < width) bits = last_read ? load_once(row + at) : *reinterpret_cast<const uint4*>(row + at);
            unpack_floats(v[j], bits);
        } else {
#pragma unroll
            for (int i = 0; i < 4; ++i) v[j][i] = at + i < width ? row[at + i] : 0.0f;
        }
    }
}

GYRE_KERNEL(MAX_THREADS, 1) gyre_convrot_quantize(const ConvrotQuantizeParams p) {
    // Launching the matmul that follows first gives it time to prefetch its weights.
    pdl_launch_dependents();
    pdl_wait();
    const bool is_real = blockIdx.x < p.rows;
    const int width = is_real ? p.k : 0;
    const float* values = p.values + i64(blockIdx.x) * p.k;
    i8* quants = p.quants + i64(blockIdx.x) * p.k;

    const int first = threadIdx.x / SPAN_LANES * SPAN;
    const int step = blockDim.x / SPAN_LANES * SPAN;
    const int overflow = first + KEPT_SPANS * step;
    // Shuffles need the whole wave, so a wave goes on while its first span is in the row.
    const int end = p.k + threadIdx.x % GYRE_WAVE / SPAN_LANES * SPAN;

    Span kept[KEPT_SPANS];
    float largest = 0.0f;
#pragma unroll 1
    for (int start = overflow; start < end; start += step) {
        load(kept[0], values, start, width, false);
        rotate(kept[0], p.group, p.normalizer);
        largest = largest_in(kept[0], largest);
    }
#pragma unroll
    for (int n = 0; n < KEPT_SPANS; ++n) load(kept[n], values, first + n * step, width, true);
#pragma unroll
    for (int n = 0; n < KEPT_SPANS; ++n) {
        rotate(kept[n], p.group, p.normalizer);
        largest = largest_in(kept[n], largest);
    }

    const Quantizer quantizer(cta_reduce<MaxMagnitude>(largest));
    if (threadIdx.x == 0 && is_real) p.scales[blockIdx.x] = quantizer.scale;
#pragma unroll
    for (int n = 0; n < KEPT_SPANS; ++n) store_quants<ALIGNED>(kept[n], quantizer, quants, first + n * step, p.k);
#pragma unroll 1
    for (int start = overflow; start < end; start += step) {
        load(kept[0], values, start, width, true);
        rotate(kept[0], p.group, p.normalizer);
        store_quants<ALIGNED>(kept[0], quantizer, quants, start, p.k);
    }
}
