// Activations as `gemv_mma` and `gemv_fused_dp4a` multiply them: in blocks of 64 values, each with its own scales.
//
// FLOAT16_WEIGHTS: 0 for GGUF weights, whose activation block is two sub-blocks of 8-bit quants and then their
// `SubBlockTerms`, or for `fragment_mma.cuh` their `ScaledTerms`. 1 for F16 and BF16 weights, whose activation block is 64
// values of their type and then an F32 power of two that keeps them in its range.
#pragma once
#include "ops/matmul/prologue/row_stats.cuh"
#include "ops/matmul/prologue/sub_block_terms.cuh"

constexpr int ACT_BLOCK = 64;
constexpr int ACT_VALUE_BYTES = FLOAT16_WEIGHTS ? 2 * ACT_BLOCK : ACT_BLOCK;
constexpr int ACT_BLOCK_BYTES = ACT_VALUE_BYTES + 16;
// A lane's vector of an activation block: four values from each half of a sub-block.
constexpr int VECTOR = 8;
constexpr int ACT_BLOCK_VECTORS = ACT_BLOCK / VECTOR;

struct alignas(16) ScaledTerms {
    struct alignas(8) {
        float scale;
        // Of the quants, times the scale.
        float sum;
    } sub_blocks[2];
};

struct Vector {
    float halves[2][4];

    GYRE_INLINE void load(const float* row, u32 vector) {
#pragma unroll
        for (int half = 0; half < 2; ++half) unpack_floats(halves[half], reinterpret_cast<const uint4*>(row)[vector / 4 * 8 + vector % 4 + 4 * half]);
    }

    GYRE_INLINE float add_squares(float sum) const { return ::add_squares(halves[1], ::add_squares(halves[0], sum)); }
    GYRE_INLINE void multiply(const Vector& factors) { multiply_by(halves[0], factors.halves[0]), multiply_by(halves[1], factors.halves[1]); }

    // Writes it to its `act_block`, if it `exists`, with `factor` in its scale. The whole warp must call.
    GYRE_INLINE void store(u8* act_block, u32 vector, bool exists, bool is_bfloat, bool has_scaled_terms, float factor) const {
        const u32 sub_block = vector / 4 % 2, first = 32 * sub_block + vector % 4 * 4;
        const float largest = lane_max(largest_magnitude(halves[1], largest_magnitude(halves[0], 0.0f)), FLOAT16_WEIGHTS ? ACT_BLOCK_VECTORS : 4);
#if FLOAT16_WEIGHTS
        // Brings the largest value between 2^13 and 2^14.
        const u32 exponent = max(__float_as_uint(largest) >> 23, 14u) - 13;
        const float shrink = __uint_as_float((254 - exponent) << 23);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            u32 pairs[2];
#pragma unroll
            for (int i = 0; i < 2; ++i) {
                const float low = halves[half][2 * i] * shrink, high = halves[half][2 * i + 1] * shrink;
                pairs[i] = is_bfloat ? pack_pair<true>(low, high) : pack_pair<false>(low, high);
            }
            if (exists) *reinterpret_cast<uint2*>(act_block + 2 * (first + 16 * half)) = make_uint2(pairs[0], pairs[1]);
        }
        if (exists && first == 0) *reinterpret_cast<float*>(act_block + ACT_VALUE_BYTES) = __uint_as_float(exponent << 23) * factor;
#else
        const Quantizer quantizer = Quantizer::approximate(largest);
        const u32 low = quantizer.quants(halves[0]), high = quantizer.quants(halves[1]);
        // With 2048 added to the first half's sum, it borrows nothing from the whole one's above it.
        const int low_sum = dot4(low, 0x01010101u, 0), sum = dot4(high, 0x01010101u, low_sum);
        const int sums = lane_sum(sum * 65536 + low_sum + 512, 4);
        if (!exists) return;
        *reinterpret_cast<u32*>(act_block + first) = low;
        *reinterpret_cast<u32*>(act_block + first + 16) = high;
        if (vector % 4 != 0) return;
        const SubBlockTerms terms = {quantizer.scale * factor, int((sums & 0xffff0000u) | u16(sums - 2048))};
        if (has_scaled_terms) reinterpret_cast<ScaledTerms*>(act_block + ACT_VALUE_BYTES)->sub_blocks[sub_block] = {terms.scale, terms.scale * float(terms.sum())};
        if (!has_scaled_terms) reinterpret_cast<SubBlockTerms*>(act_block + ACT_VALUE_BYTES)[sub_block] = terms;
#endif
    }
};
