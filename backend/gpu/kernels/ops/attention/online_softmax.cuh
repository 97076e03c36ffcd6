// Attention's queries and running softmax, as NVIDIA's matrix cores hold them.
//
// A warp has 16 rows, of which lane l has rows l / 4 and 8 below it. Its scores or sums 4c to 4c + 3 are a pair of
// each row, from column 8c + 2 (l % 4). Scores are kept as powers of two, so that a weight is one instruction.
#pragma once
#include "ops/attention/problem.cuh"

// `scale` times a row of queries, as 16-bit values and a power of two. That factor puts the largest value near 2^7,
// so that no size of query overflows or vanishes in F16.
struct QueryScale {
    float factor;
    float gain;

    // `largest` is the magnitude in this lane's quarter of the row.
    GYRE_INLINE QueryScale(float largest, float scale) {
        const u32 exponent = max(__float_as_uint(lane_max(largest, 4) * fabsf(scale)) >> 23, 67u) - 7;
        factor = __uint_as_float(exponent << 23);
        gain = scale * __uint_as_float((254 - exponent) << 23);
    }

    template <bool Bfloat>
    GYRE_INLINE u32 narrow(float low, float high) const { return ptx::pack_pair<Bfloat>(low * gain, high * gain); }
};

// Two rows of F32 queries. Their width is a multiple of 8.
template <int Head>
struct WideQueries {
    float2 pairs[2][Head / 8];

    // A null row is zeros.
    GYRE_INLINE void load(int r, const u8* row, int width) {
        const float2* const mine = reinterpret_cast<const float2*>(row) + threadIdx.x % 4;
        const int columns = row ? width : 0;
#pragma unroll
        for (int c = 0; c < Head / 8; ++c) pairs[r][c] = 8 * c < columns ? mine[4 * c] : make_float2(0.0f, 0.0f);
    }

    // Makes the left operands and the factors of `scale` times the queries.
    template <bool Bfloat>
    GYRE_INLINE void narrow(float scale, u32 (&operands)[Head / 16][4], float (&factors)[2]) const {
#pragma unroll
        for (int r = 0; r < 2; ++r) {
            float tops[2] = {};
#pragma unroll
            for (int c = 0; c < Head / 8; ++c) tops[c % 2] = fmaxf(tops[c % 2], fmaxf(fabsf(pairs[r][c].x), fabsf(pairs[r][c].y)));
            const QueryScale scaled(fmaxf(tops[0], tops[1]), scale);
            factors[r] = scaled.factor;
#pragma unroll
            for (int c = 0; c < Head / 8; ++c) operands[c / 2][c % 2 * 2 + r] = scaled.narrow<Bfloat>(pairs[r][c].x, pairs[r][c].y);
        }
    }
};

struct RunningSoftmax {
    // A row's base may lag this far behind its largest score, which spares most tiles the rescaling of the sums.
    static constexpr float SLACK = 8.0f;

    // Weights are relative to these. They are never minus infinity, so that gaps are not NaN.
    float bases[2] = {LOWEST, LOWEST};
    // The lane's own part of each row's weights.
    float totals[2] = {};
    float shrinks[2] = {};
    bool has_moved = false;

    // Turns scores, which lack their rows' positive `factors`, into weights. `rescale` must follow before they are used.
    template <int Count>
    GYRE_INLINE void weigh(float (&scores)[Count], const float (&factors)[2]) {
        float tops[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
        for (int i = 4; i < Count; ++i) tops[i % 4] = fmaxf(tops[i % 4], scores[i]);
        const float largest[2] = {fmaxf(tops[0], tops[1]) * factors[0], fmaxf(tops[2], tops[3]) * factors[1]};
        has_moved = __ballot_sync(0xffffffffu, (largest[0] > bases[0] + SLACK) | (largest[1] > bases[1] + SLACK));
        if (has_moved) {
#pragma unroll
            for (int r = 0; r < 2; ++r) {
                const float base = fmaxf(bases[r], lane_max(largest[r], 4));
                shrinks[r] = ptx::power_of_two(bases[r] - base);
                totals[r] *= shrinks[r];
                bases[r] = base;
            }
        }
#pragma unroll
        for (int i = 0; i < Count; ++i) {
            scores[i] = ptx::power_of_two(fmaf(scores[i], factors[i / 2 % 2], -bases[i / 2 % 2]));
            totals[i / 2 % 2] += scores[i];
        }
    }

    template <int Count>
    GYRE_INLINE void rescale(float (&sums)[Count]) const {
        if (!has_moved) return;
#pragma unroll
        for (int i = 0; i < Count; ++i) sums[i] *= shrinks[i / 2 % 2];
    }

    // Row r's base and whole total, and what its sums must be multiplied by to match them. `sink` may be null.
    GYRE_INLINE float finish(int r, const float* sink, float2& statistics) const {
        statistics = make_float2(bases[r], lane_sum(totals[r], 4));
        if (!sink) return 1.0f;
        const float score = *sink * LOG2_E, base = fmaxf(bases[r], score), shrink = ptx::power_of_two(bases[r] - base);
        statistics = make_float2(base, fmaf(statistics.y, shrink, ptx::power_of_two(score - base)));
        return shrink;
    }
};

// Makes weights the left operands of their product with the values.
template <bool Bfloat, int Count>
GYRE_INLINE void narrow_weights(const float (&weights)[Count], u32 (&operands)[Count / 8][4]) {
#pragma unroll
    for (int i = 0; i < Count / 2; ++i) operands[i / 4][i % 4] = ptx::pack_pair<Bfloat>(weights[2 * i], weights[2 * i + 1]);
}

// What turns a row's sums into its results.
GYRE_INLINE float normalizer(float total) { return total == 0.0f ? 0.0f : ptx::reciprocal(total); }
