// Activations as `gemv_mma` multiplies them: in cells of 64 values, each with its own scales.
//
// HALF_WEIGHTS: 0 for block weights, whose cell is two runs of 8-bit quants and then their `SubBlockTerms`, or with several
// rows their `ScaledTerms`. 1 for F16 and BF16 weights, whose cell is 64 values of their type and then an F32 power of
// two that keeps them in its range.
#pragma once
#include "formats/int8.cuh"
#include "ops/matmul/prologue/sub_block_terms.cuh"

constexpr int CELL = 64;
constexpr int CELL_VALUE_BYTES = HALF_WEIGHTS ? 2 * CELL : CELL;
constexpr int CELL_BYTES = CELL_VALUE_BYTES + 16;
// A lane's share of a cell is a piece: four values from each half of a run.
constexpr int PIECE = 8;
constexpr int CELL_PIECES = CELL / PIECE;

struct alignas(16) ScaledTerms {
    struct alignas(8) {
        float scale;
        // Of the quants, times the scale.
        float sum;
    } runs[2];
};

struct Piece {
    float halves[2][4];

    GYRE_INLINE void load(const float* row, u32 piece) {
#pragma unroll
        for (int half = 0; half < 2; ++half) unpack_floats(halves[half], reinterpret_cast<const uint4*>(row)[piece / 4 * 8 + piece % 4 + 4 * half]);
    }

    GYRE_INLINE float add_squares(float sum) const {
#pragma unroll
        for (int i = 0; i < PIECE; ++i) sum = fmaf(halves[i / 4][i % 4], halves[i / 4][i % 4], sum);
        return sum;
    }

    GYRE_INLINE void multiply(const Piece& factors) {
#pragma unroll
        for (int i = 0; i < PIECE; ++i) halves[i / 4][i % 4] *= factors.halves[i / 4][i % 4];
    }

    // Writes it to its `cell`, if it `exists`, with `factor` in its scale. The whole warp must call.
    template <bool IsOneOfSeveral>
    GYRE_INLINE void store(u8* cell, u32 piece, bool exists, bool is_bfloat, float factor) const {
        const u32 run = piece / 4 % 2, first = 32 * run + piece % 4 * 4;
        const float largest = lane_max(largest_magnitude(halves[1], largest_magnitude(halves[0], 0.0f)), HALF_WEIGHTS ? CELL_PIECES : 4);
#if HALF_WEIGHTS
        // Brings the largest value between 2^13 and 2^14.
        const u32 exponent = max(__float_as_uint(largest) >> 23, 14u) - 13;
        const float shrink = __uint_as_float((254 - exponent) << 23);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            u32 pairs[2];
#pragma unroll
            for (int i = 0; i < 2; ++i) {
                const float low = halves[half][2 * i] * shrink, high = halves[half][2 * i + 1] * shrink;
                pairs[i] = is_bfloat ? ptx::pack_pair<true>(low, high) : ptx::pack_pair<false>(low, high);
            }
            if (exists) *reinterpret_cast<uint2*>(cell + 2 * (first + 16 * half)) = make_uint2(pairs[0], pairs[1]);
        }
        if (exists && first == 0) *reinterpret_cast<float*>(cell + CELL_VALUE_BYTES) = __uint_as_float(exponent << 23) * factor;
#else
        const Quantizer quantizer = Quantizer::approximate(largest);
        const u32 low = quantizer.quants(halves[0]), high = quantizer.quants(halves[1]);
        // With 2048 added to the first half's sum, it borrows nothing from the whole one's above it.
        const int low_sum = dot4(low, 0x01010101u, 0), sum = dot4(high, 0x01010101u, low_sum);
        const int sums = lane_sum(sum * 65536 + low_sum + 512, 4);
        if (!exists) return;
        *reinterpret_cast<u32*>(cell + first) = low;
        *reinterpret_cast<u32*>(cell + first + 16) = high;
        if (piece % 4 != 0) return;
        const SubBlockTerms terms = {quantizer.scale * factor, int((sums & 0xffff0000u) | u16(sums - 2048))};
        if (IsOneOfSeveral) reinterpret_cast<ScaledTerms*>(cell + CELL_VALUE_BYTES)->runs[run] = {terms.scale, terms.scale * float(terms.sum())};
        if (!IsOneOfSeveral) reinterpret_cast<SubBlockTerms*>(cell + CELL_VALUE_BYTES)[run] = terms;
#endif
    }
};

// What an RMS norm multiplies a row by.
GYRE_INLINE float norm_factor(float squares, int count, float epsilon) { return rsqrtf(fmaf(squares, ptx::reciprocal(float(count)), epsilon)); }
