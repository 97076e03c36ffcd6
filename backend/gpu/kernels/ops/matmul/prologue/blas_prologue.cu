// Packs activations for a BLAS GEMM: contiguous, in the type of the weights, and through an RMS norm if there is one. A
// CTA takes a row. A row that would overflow F16 is divided by a power of two, which a later kernel restores to its
// results.
#include "formats/floats.cuh"
#include "ops/matmul/prologue/row_stats.cuh"

struct BlasPrologueParams {
    FlatRows rows;
    u8* converted;
    float* factors;
    // Null without a norm.
    const float* norm_weights;
    int format;
    // K, in vectors of four values.
    int vectors;
    float epsilon;
};

constexpr int THREADS = 256;
// Vectors that a thread loads at once.
constexpr int HELD = 4;
constexpr int ROUND = HELD * THREADS;

GYRE_KERNEL(THREADS, 4) gyre_blas_prologue(const BlasPrologueParams p) {
    begin_kernel();
    const u8* const row = p.rows.row(blockIdx.x);
    // The last round's values stay in registers, and most layers have no other round.
    float held[HELD][4];
    RowStats stats;
    const auto vector_of = [&](int start, int i) { return start + i * THREADS + int(threadIdx.x); };
    const auto load = [&](int start) {
        uint4 stored[HELD];
        float weights[HELD][4];
#pragma unroll
        for (int i = 0; i < HELD; ++i) {
            const int vector = min(vector_of(start, i), p.vectors - 1);
            stored[i] = p.rows.values.has_vec4 ? load_vec4(p.rows.values.format, row, vector) : p.rows.values.vec4(row, vector, 4 * p.vectors);
#pragma unroll
            for (int j = 0; j < 4; ++j) weights[i][j] = p.norm_weights ? p.norm_weights[4 * vector + j] : 1.0f;
        }
#pragma unroll
        for (int i = 0; i < HELD; ++i) {
            unpack_floats(held[i], widen_vec4(p.rows.values.format, vector_of(start, i) < p.vectors ? stored[i] : make_uint4(0, 0, 0, 0)));
            stats.apply_norm_weights(held[i], weights[i]);
        }
    };

    const int last_start = (p.vectors - 1) / ROUND * ROUND;
    const bool measures = p.format == FORMAT_F16 || p.norm_weights;
    int shift = 0;
    float normalizer = 1.0f;
    if (measures) {
        for (int start = 0; start <= last_start; start += ROUND) {
            load(start);
#pragma unroll
            for (int i = 0; i < HELD; ++i) stats.measure(held[i]);
        }
        stats.reduce();
        if (p.norm_weights) normalizer = 1.0f / stats.rms(4 * p.vectors, p.epsilon);
        if (p.format == FORMAT_F16) shift = max(f16_shift(stats.largest * normalizer), 0);
    }
    if (threadIdx.x == 0) p.factors[blockIdx.x] = exp2_of(shift);

    const float scale = normalizer * exp2_of(-shift);
    for (int start = last_start; start >= 0; start -= ROUND) {
        if (!measures || start != last_start) load(start);
#pragma unroll
        for (int i = 0; i < HELD; ++i) {
            if (vector_of(start, i) >= p.vectors) break;
            const auto scaled = [&](int j) { return held[i][j] * scale; };
            const auto downcast = [&](int j) { return u32(p.format == FORMAT_F16 ? float_to_half(scaled(j)) : float_to_bfloat(scaled(j))); };
            const i64 at = i64(blockIdx.x) * p.vectors + vector_of(start, i);
            if (p.format == FORMAT_F32) {
                reinterpret_cast<float4*>(p.converted)[at] = make_float4(scaled(0), scaled(1), scaled(2), scaled(3));
            } else {
                reinterpret_cast<uint2*>(p.converted)[at] = make_uint2(downcast(0) | downcast(1) << 16, downcast(2) | downcast(3) << 16);
            }
        }
    }
}
