// The scaling of queries and the online softmax, in the register layout of the MMA atom, which wgmma shares.
//
// Scores are in log2 units, so that an exponential is one instruction.
#pragma once
#include "arch/mma.cuh"
#include "ops/attention/problem.cuh"

#if GYRE_HIP
#include "ops/attention/mma/amd_layout.cuh"
#else
// F16 and BF16 atoms have the same layout.
using Layout = Mma<Float16<false>>;
constexpr bool KEEPS_SUBNORMALS = true;
#endif

// Probabilities are multiplied by this as they become F16. Without subnormals, that keeps all that subnormals would hold.
constexpr float PROB_GAIN = KEEPS_SUBNORMALS ? 1.0f : 2048.0f;

// A lane's accumulators in a strip of atoms that is `Columns` wide.
template <int Columns>
constexpr int LANE_ACCS = Columns / Layout::N * Layout::ACCS;

// The column of accumulator `i` of such a strip, from the lane's first.
constexpr GYRE_INLINE int acc_column(int i) { return Layout::column_offset(Layout::column_of(i)); }

// Over the lanes that share a row, which all get the result.
GYRE_INLINE float row_lanes_max(float value) {
#pragma unroll
    for (int mask = Layout::ROW_LANES / 2; mask > 0; mask /= 2) value = fmaxf(value, shuffle_xor(value, mask * Layout::ROW_LANE_STEP));
    return value;
}

GYRE_INLINE float row_lanes_sum(float value) {
#pragma unroll
    for (int mask = Layout::ROW_LANES / 2; mask > 0; mask /= 2) value += shuffle_xor(value, mask * Layout::ROW_LANE_STEP);
    return value;
}

// Splits `scale` times a query row into 16-bit values and a power of two, `factor`. The largest value comes out near
// 2^7, so that no query overflows or underflows in F16.
struct QueryScale {
    float factor;
    float gain;

    // `largest` is the largest magnitude in this lane's part of the row.
    GYRE_INLINE QueryScale(float largest, float scale) {
        const u32 exponent = max(__float_as_uint(row_lanes_max(largest) * fabsf(scale)) >> 23, 67u) - 7;
        factor = __uint_as_float(exponent << 23);
        gain = scale * __uint_as_float((254 - exponent) << 23);
    }

    template <bool Bfloat>
    GYRE_INLINE u32 downcast(float low, float high) const { return pack_pair<Bfloat>(low * gain, high * gain); }
};

struct OnlineSoftmax {
    // `row_max` may lag this far behind a row's true maximum, which lets most tiles skip rescaling the accumulators.
    // With the gain, a probability must still fit F16.
    static constexpr float RESCALE_THRESHOLD = KEEPS_SUBNORMALS ? 8.0f : 4.0f;
    static constexpr int ROWS = Layout::LANE_ROWS;

    // Exponentials are relative to these. They are never minus infinity, so that differences are not NaN.
    float row_max[ROWS];
    // This lane's part of each row's sum of exponentials.
    float row_sum[ROWS] = {};
    float corrections[ROWS] = {};
    bool max_changed = false;

    GYRE_INLINE OnlineSoftmax() {
#pragma unroll
        for (int r = 0; r < ROWS; ++r) row_max[r] = LOWEST;
    }

    // Turns scores, not yet multiplied by their rows' positive `factors`, into unnormalized probabilities. Call
    // `rescale` before accumulating them.
    template <int Count>
    GYRE_INLINE void exponentiate(float (&scores)[Count], const float (&factors)[ROWS]) {
        // Two chains for each row.
        float maxima[ROWS][2], largest[ROWS];
#pragma unroll
        for (int i = 0; i < Count; ++i) {
            float& maximum = maxima[Layout::row_of(i)][i % 2];
            maximum = Layout::column_of(i) < 2 ? scores[i] : fmaxf(maximum, scores[i]);
        }
#pragma unroll
        for (int r = 0; r < ROWS; ++r) largest[r] = fmaxf(maxima[r][0], maxima[r][1]) * factors[r];
        bool has_grown = false;
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
            // Adding the threshold to a huge maximum may round up, for which the gain leaves no room.
            has_grown |= KEEPS_SUBNORMALS ? largest[r] > row_max[r] + RESCALE_THRESHOLD : largest[r] - row_max[r] > RESCALE_THRESHOLD;
        }
        max_changed = any_lane(has_grown);
        if (max_changed) {
#pragma unroll
            for (int r = 0; r < ROWS; ++r) {
                const float new_max = fmaxf(row_max[r], row_lanes_max(largest[r]));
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
        statistics = make_float2(row_max[r], row_lanes_sum(row_sum[r]));
        if (!sink) return 1.0f / PROB_GAIN;
        const float score = *sink * LOG2_E, new_max = fmaxf(row_max[r], score), correction = power_of_two(row_max[r] - new_max);
        statistics = make_float2(new_max, fmaf(statistics.y, correction, power_of_two(score - new_max)));
        return correction / PROB_GAIN;
    }
};

// The factor that turns a row's accumulators into its outputs.
GYRE_INLINE float normalizer(float total) { return total == 0.0f ? 0.0f : fast_reciprocal(total); }
