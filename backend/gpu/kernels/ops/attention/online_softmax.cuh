// The queries and the online softmax of the tensor-core kernels, in the register layout of the MMA atom, which wgmma
// shares.
//
// Scores are in log2 units, so that an exponential is one instruction.
#pragma once
#include "arch/mma.cuh"
#include "ops/attention/problem.cuh"

// F16 and BF16 atoms have the same layout.
using Layout = Mma<Float16<false>>;
static_assert(Layout::LANES == WARP && Layout::LANE_ROWS == 2, "a lane tracks the softmax of two rows");
static_assert(Layout::LANE_COLUMNS == 2 && Layout::ADJACENT_COLUMNS == 2, "a lane's columns of an atom are one float2");
static_assert(Layout::K == 2 * Layout::N && Layout::A_WORDS == Layout::ACCS, "two atoms' accumulators, packed in pairs, are an A fragment");

// A lane's accumulators in a strip of atoms that is `Columns` wide.
template <int Columns>
constexpr int LANE_ACCS = Columns / Layout::N * Layout::ACCS;

// The column of accumulator `i` of such a strip, from the lane's first.
constexpr GYRE_INLINE int acc_column(int i) { return Layout::column_offset(Layout::column_of(i)); }

// Splits `scale` times a query row into 16-bit values and a power of two, `factor`. The largest value comes out near
// 2^7, so that no query overflows or underflows in F16.
struct QueryScale {
    float factor;
    float gain;

    // `largest` is the largest magnitude in this lane's part of the row.
    GYRE_INLINE QueryScale(float largest, float scale) {
        const u32 exponent = max(__float_as_uint(lane_max(largest, Layout::ROW_LANES) * fabsf(scale)) >> 23, 67u) - 7;
        factor = __uint_as_float(exponent << 23);
        gain = scale * __uint_as_float((254 - exponent) << 23);
    }

    template <bool Bfloat>
    GYRE_INLINE u32 downcast(float low, float high) const { return pack_pair<Bfloat>(low * gain, high * gain); }
};

// A wide head is divided into `Parts`, each of which has an equal share of every 64 columns. This is the head's column
// for a column of the first part. Each further part is `64 / Parts` to the right.
template <int Parts>
constexpr GYRE_INLINE int head_column(int column) { return column / (64 / Parts) * 64 + column % (64 / Parts); }

// A lane's share of one part of its rows of F32 queries, `Head` columns in all. Their width is a multiple of 8.
template <int Head, int Parts>
struct QueryRows {
    static constexpr int ATOMS = Head / Layout::N;
    float2 pairs[2][ATOMS];

    // A null row is zeros.
    GYRE_INLINE void load(int r, const u8* row, int width, int part) {
        const int first = part * (64 / Parts), columns = row ? width - first : 0;
        const float2* const lane_pairs = reinterpret_cast<const float2*>(row) + (first + Layout::first_column(threadIdx.x % WARP)) / 2;
#pragma unroll
        for (int c = 0; c < ATOMS; ++c) {
            const int column = head_column<Parts>(Layout::N * c);
            pairs[r][c] = column < columns ? lane_pairs[column / 2] : make_float2(0.0f, 0.0f);
        }
    }

    // Makes the A fragments and the factors of `scale` times the queries.
    template <bool Bfloat>
    GYRE_INLINE void downcast(float scale, u32 (&fragments)[Head / Layout::K][Layout::A_WORDS], float (&factors)[2]) const {
#pragma unroll
        for (int r = 0; r < 2; ++r) {
            float maxima[2] = {};
#pragma unroll
            for (int c = 0; c < ATOMS; ++c) maxima[c % 2] = fmaxf(maxima[c % 2], fmaxf(fabsf(pairs[r][c].x), fabsf(pairs[r][c].y)));
            const QueryScale scaled(fmaxf(maxima[0], maxima[1]), scale);
            factors[r] = scaled.factor;
#pragma unroll
            for (int c = 0; c < ATOMS; ++c) fragments[c / 2][Layout::index(r, c % 2 * 2) / 2] = scaled.downcast<Bfloat>(pairs[r][c].x, pairs[r][c].y);
        }
    }
};

struct OnlineSoftmax {
    // `row_max` may lag this far behind a row's true maximum, which lets most tiles skip rescaling the accumulators.
    static constexpr float RESCALE_THRESHOLD = 8.0f;

    // Exponentials are relative to these. They are never minus infinity, so that differences are not NaN.
    float row_max[2] = {LOWEST, LOWEST};
    // This lane's part of each row's sum of exponentials.
    float row_sum[2] = {};
    float corrections[2] = {};
    bool max_changed = false;

    // Turns scores, not yet multiplied by their rows' positive `factors`, into unnormalized probabilities. Call
    // `rescale` before accumulating them.
    template <int Count>
    GYRE_INLINE void exponentiate(float (&scores)[Count], const float (&factors)[2]) {
        static_assert(Layout::row_of(1) == 0 && Layout::row_of(2) == 1, "an atom's accumulators go row by row");
        float maxima[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
        for (int i = 4; i < Count; ++i) maxima[i % 4] = fmaxf(maxima[i % 4], scores[i]);
        const float largest[2] = {fmaxf(maxima[0], maxima[1]) * factors[0], fmaxf(maxima[2], maxima[3]) * factors[1]};
        max_changed = ballot((largest[0] > row_max[0] + RESCALE_THRESHOLD) | (largest[1] > row_max[1] + RESCALE_THRESHOLD));
        if (max_changed) {
#pragma unroll
            for (int r = 0; r < 2; ++r) {
                const float new_max = fmaxf(row_max[r], lane_max(largest[r], Layout::ROW_LANES));
                corrections[r] = power_of_two(row_max[r] - new_max);
                row_sum[r] *= corrections[r];
                row_max[r] = new_max;
            }
        }
#pragma unroll
        for (int i = 0; i < Count; ++i) {
            scores[i] = power_of_two(fmaf(scores[i], factors[Layout::row_of(i)], -row_max[Layout::row_of(i)]));
            row_sum[Layout::row_of(i)] += scores[i];
        }
    }

    template <int Count>
    GYRE_INLINE void rescale(float (&acc)[Count]) const {
        if (!max_changed) return;
#pragma unroll
        for (int i = 0; i < Count; ++i) acc[i] *= corrections[Layout::row_of(i)];
    }

    // Writes row r's maximum and sum, and returns the factor that makes its accumulators match them. `sink` may be
    // null.
    GYRE_INLINE float finish(int r, const float* sink, float2& statistics) const {
        statistics = make_float2(row_max[r], lane_sum(row_sum[r], Layout::ROW_LANES));
        if (!sink) return 1.0f;
        const float score = *sink * LOG2_E, new_max = fmaxf(row_max[r], score), correction = power_of_two(row_max[r] - new_max);
        statistics = make_float2(new_max, fmaf(statistics.y, correction, power_of_two(score - new_max)));
        return correction;
    }
};

// Converts probabilities to the A fragments of the PV matmul.
template <bool Bfloat, int Count>
GYRE_INLINE void downcast_probs(const float (&probs)[Count], u32 (&fragments)[Count / LANE_ACCS<Layout::K>][Layout::A_WORDS]) {
#pragma unroll
    for (int i = 0; i < Count / 2; ++i) fragments[i / Layout::A_WORDS][i % Layout::A_WORDS] = pack_pair<Bfloat>(probs[2 * i], probs[2 * i + 1]);
}

// The factor that turns a row's accumulators into its outputs.
GYRE_INLINE float normalizer(float total) { return total == 0.0f ? 0.0f : fast_reciprocal(total); }
