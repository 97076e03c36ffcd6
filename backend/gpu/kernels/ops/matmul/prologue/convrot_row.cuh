// ConvRot's rotate-and-quantize of one row by the threads of a CTA, through an RMS norm if there is one.
//
// Each thread keeps its part of a few spans in registers. What a longer row has beyond those is read and rotated twice,
// so the cost of a value rises gently with the width.
#pragma once
#include "formats/convrot.cuh"
#include "ops/matmul/prologue/row_stats.cuh"

struct ConvrotRow {
    const float* values;
    // Null without a norm.
    const float* norm_weights;
    int k;
    // 1 for no rotation.
    int group;
    float normalizer;
    float epsilon;
};

// Values from `width` on count as zero.
template <bool Aligned>
GYRE_INLINE void load_span(Span& v, const float* row, int start, int width, bool is_last_read) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
        const int at = start + 64 * j + 4 * (threadIdx.x % SPAN_LANES);
        if (Aligned) {
            uint4 bits = make_uint4(0, 0, 0, 0);
            if (at < width) bits = is_last_read ? load_once(row + at) : *reinterpret_cast<const uint4*>(row + at);
            unpack_floats(v[j], bits);
        } else {
#pragma unroll
            for (int i = 0; i < 4; ++i) v[j][i] = at + i < width ? row[at + i] : 0.0f;
        }
    }
}

// Returns the row's scale, after calling `store(span, quantizer, start)` for each of this thread's spans. It calls
// `loaded()` once the first has come.
//
// The first `Threads::count()` threads call it, and `Threads::reduce` is over them. A row with a norm must be `Aligned`
// to 16 bytes, and fit the kept spans. `IsSoleReader`: no other CTA reads the row. `width` is K, or 0 for a row of zeros.
template <int KeptSpans, bool Aligned, bool IsSoleReader, class Threads, class Store, class Loaded>
GYRE_INLINE float rotate_and_quantize(const ConvrotRow& row, int width, Store store, Loaded loaded) {
    const int first = threadIdx.x / SPAN_LANES * SPAN;
    const int step = Threads::count() / SPAN_LANES * SPAN;
    const int overflow = first + KeptSpans * step;
    // Shuffles need the whole wave, so a wave goes on while its first span is in the row.
    const int end = row.k + threadIdx.x % GYRE_WAVE / SPAN_LANES * SPAN;

    Span kept[KeptSpans];
    float largest = 0.0f;
#pragma unroll 1
    for (int start = overflow; start < end; start += step) {
        load_span<Aligned>(kept[0], row.values, start, width, false);
        rotate(kept[0], row.group, row.normalizer);
        largest = largest_in(kept[0], largest);
    }
#pragma unroll
    for (int n = 0; n < KeptSpans; ++n) load_span<Aligned>(kept[n], row.values, first + n * step, width, IsSoleReader);
    if (Aligned && row.norm_weights) {
        Span weights;
        load_span<Aligned>(weights, row.norm_weights, first, width, false);
        float squares = 0.0f;
#pragma unroll
        for (int i = 0; i < 4 * KeptSpans; ++i) squares = add_squares(kept[i / 4][i % 4], squares);
        const float factor = 1.0f / sqrtf(Threads::template reduce<Sum>(squares) / float(row.k) + row.epsilon);
#pragma unroll
        for (int n = 0; n < KeptSpans; ++n) {
            if (n > 0 && n * step >= row.k) break;
            if (n > 0) load_span<Aligned>(weights, row.norm_weights, first + n * step, width, false);
#pragma unroll
            for (int i = 0; i < 16; ++i) {
                float& value = kept[n][i / 4][i % 4];
                value = value * factor * weights[i / 4][i % 4];
                pin_register(value);
            }
        }
    }
#pragma unroll
    for (int n = 0; n < KeptSpans; ++n) {
        if (n > 0 && n * step >= row.k) break;
        rotate(kept[n], row.group, row.normalizer);
        largest = largest_in(kept[n], largest);
        if (n == 0) loaded();
    }

    const Quantizer quantizer(Threads::template reduce<MaxMagnitude>(largest));
#pragma unroll
    for (int n = 0; n < KeptSpans; ++n) {
        if (n > 0 && n * step >= row.k) break;
        store(kept[n], quantizer, first + n * step);
    }
#pragma unroll 1
    for (int start = overflow; start < end; start += step) {
        load_span<Aligned>(kept[0], row.values, start, width, IsSoleReader);
        rotate(kept[0], row.group, row.normalizer);
        store(kept[0], quantizer, start);
    }
    return quantizer.scale;
}
