// A warp's 16 rows of INT8 attention, between and after its two integer matmuls.
//
// Probabilities are unsigned bytes, relative to the largest of their row in their own tile. That is finer than FP8 where
// the weight lies, and a tile of low scores keeps its precision. Each tile's integer products are added to F32
// accumulators with the tile's weight. Rows are normalized by the sum of the rounded probabilities.
#pragma once
#include "ops/attention/int8/hadamard.cuh"
#include "ops/attention/int8/packed.cuh"
#include "ops/attention/online_softmax.cuh"

using Atom = Mma<Int8>;
constexpr int SCORES = LANE_ACCS<TILE_KEYS>, ACCS = LANE_ACCS<HEAD>;
constexpr int QK_SUBTILES = HEAD / Atom::K, PV_SUBTILES = TILE_KEYS / Atom::K;
using Probabilities = u32[PV_SUBTILES][Atom::A_WORDS];

struct Int8Softmax {
    static constexpr float LOG2_255 = 7.99435343686f;
    // A tile's weight is at most two to this power.
    static constexpr float RESCALE_THRESHOLD = 16.0f;
    // Unsigned products are below 2^23, so their bits are a subnormal float: the product times 2^-149. That saves
    // converting them. Weights take back a part of that factor, and the accumulators keep the rest.
    static constexpr float WEIGHT_GAIN = 0x1p90f, ACC_UNIT = 0x1p-59f;
    static_assert(TILE_KEYS * 255 * 255 < 1 << 23, "products are subnormal");

    float acc[ACCS] = {};
    float query_scales[2];
    // Weights are relative to these scores.
    float reference[2] = {LOWEST, LOWEST};
    // This lane's parts of the weighted sums of the probabilities: by themselves, and as they multiply the values' zero point.
    float total[2] = {}, zero_total[2] = {};
    // Of the current tile: the largest scores, and the factors of its products.
    float largest[2], weights[2];

    // `row` is the lane's first.
    GYRE_INLINE Int8Softmax(const AttentionInt8Params& p, u32 row) : query_scales{p.own_query_scales()[row], p.own_query_scales()[row + 8]} {}

    // `keys` counts those from the tile's first to the head's last.
    GYRE_INLINE void exponentiate(const int (&scores)[SCORES], float key_scale, int keys, Probabilities& probs) {
        float factors[2];
#pragma unroll
        for (int r = 0; r < 2; ++r) {
            int maxima[2] = {scores[Atom::index(r, 0)], scores[Atom::index(r, 1)]};
#pragma unroll
            for (int c = 2; c < SCORES / 2; c += 2) maxima[c / 2 % 2] = max(max(scores[Atom::index(r, c)], scores[Atom::index(r, c + 1)]), maxima[c / 2 % 2]);
            factors[r] = query_scales[r] * key_scale;
            largest[r] = lane_max(float(max(maxima[0], maxima[1])), Atom::ROW_LANES) * factors[r];
        }
#pragma unroll
        for (int word = 0; word < SCORES / 4; ++word) {
            const int r = word % 2;
            const auto prob = [&](int byte) {
                return power_of_two(fmaf(float(scores[Atom::index(r, word / 2 * 4 + byte)]), factors[r], LOG2_255 - largest[r]));
            };
            probs[word / 4][word % 4] = ptx::pack_bytes<true>(prob(0), prob(1), prob(2), prob(3));
        }
        if (keys < TILE_KEYS) mask_padding(keys, probs);
    }

    // It must come between `exponentiate` and `accumulate`.
    GYRE_INLINE void weigh(const Probabilities& probs, float value_scale) {
        if (ballot((largest[0] > reference[0] + RESCALE_THRESHOLD) | (largest[1] > reference[1] + RESCALE_THRESHOLD))) rescale();
#pragma unroll
        for (int r = 0; r < 2; ++r) {
            u32 sum = 0;
#pragma unroll
            for (int word = r; word < SCORES / 4; word += 2) sum = ptx::add_unsigned_bytes(probs[word / 4][word % 4], sum);
            const float weight = power_of_two(largest[r] - reference[r]);
            total[r] = fmaf(float(sum), weight, total[r]);
            zero_total[r] = fmaf(float(sum), weight * value_scale, zero_total[r]);
            weights[r] = weight * value_scale * WEIGHT_GAIN;
        }
    }

    // Adds the tile's products for the accumulators from `first` on.
    template <int Count>
    GYRE_INLINE void accumulate(const int (&products)[Count], int first) {
#pragma unroll
        for (int i = 0; i < Count; ++i) acc[first + i] = fmaf(__uint_as_float(products[i]), weights[Atom::row_of(i)], acc[first + i]);
    }

    GYRE_INLINE void store(const AttentionInt8Params& p, int first_row) const {
        const QueryTile rows = p.rows();
        const int width = p.common.values.width;
#pragma unroll
        for (int r = 0; r < 2; ++r) {
            const float factor = normalizer(lane_sum(total[r], Atom::ROW_LANES)) * (1.0f / HEAD);
            const float zero = VALUE_ZERO * lane_sum(zero_total[r], Atom::ROW_LANES);
            HadamardRow row;
#pragma unroll
            for (int c = 0; c < row.OWN; ++c) row.v[c] = fmaf(acc[Atom::index(r, c)], 1.0f / ACC_UNIT, -zero);
            row.rotate_back();
#pragma unroll
            for (int c = 0; c < row.OWN; ++c) row.v[c] = fmaf(row.v[c], factor, p.own_means(true)[row.column(c)]);
            float* const to = p.common.results + rows.result(p.common, first_row + Atom::row_offset(r)) * width;
            const int end = first_row + Atom::row_offset(r) < rows.rows ? width : 0;
#pragma unroll
            for (int c = 0; c < row.OWN; c += 4) {
                if (row.column(c) < end) *reinterpret_cast<float4*>(to + row.column(c)) = make_float4(row.v[c], row.v[c + 1], row.v[c + 2], row.v[c + 3]);
            }
        }
    }

private:
    static GYRE_INLINE void mask_padding(int keys, Probabilities& probs) {
        const int own_keys = keys - Atom::first_column(threadIdx.x % WARP);
#pragma unroll
        for (int word = 0; word < SCORES / 4; ++word) {
            u32 kept = 0;
#pragma unroll
            for (int byte = 0; byte < 4; ++byte) kept |= key_at(word / 2 * 16 + byte) < own_keys ? 0xffu << 8 * byte : 0;
            probs[word / 4][word % 4] &= kept;
        }
    }

    GYRE_INLINE void rescale() {
#pragma unroll
        for (int r = 0; r < 2; ++r) {
            const float raised = fmaxf(reference[r], largest[r]), correction = power_of_two(reference[r] - raised);
            reference[r] = raised, total[r] *= correction, zero_total[r] *= correction;
#pragma unroll
            for (int c = 0; c < ACCS / 2; ++c) acc[Atom::index(r, c)] *= correction;
        }
    }
};
