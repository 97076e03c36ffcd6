// What the DP4A kernels share. They multiply quantized weights by INT8 activations, one sub-block of 32 at a time.
//
// FORMATS is empty for W4A8.
#pragma once
#include "formats/dispatch.cuh"
#include "ops/matmul/problem.cuh"
#include "ops/matmul/prologue/sub_block_terms.cuh"

// W4A8 keeps its nibbles, scales and zero points in three tensors. Its group is one, two or four sub-blocks.
constexpr bool IS_W4A8 = FORMATS == 0;

struct Dp4aParams {
    Matmul matmul;
    const i8* quants;
    const SubBlockTerms* terms;
    // For W4A8, of which the last two may be null.
    const u8* scales;
    const u8* zero_points;
    const float* bias;
    // A group is 1 << group_shift sub-blocks.
    int group_shift;
    int has_f16_scales;
    int format;
    int sub_blocks;

    GYRE_INLINE bool has(u32 feature) const { return block_features(known_format(format)) & feature; }

    GYRE_INLINE float bias_of(const Matrix& matrix, int column) const {
        return IS_W4A8 && bias && matrix.exists ? bias[i64(matrix.expert) * matmul.n + column] : 0.0f;
    }

    GYRE_INLINE SubBlock decode(const StoredSubBlock& stored, u32 sub_block) const {
        SubBlock decoded{};
        if constexpr (IS_W4A8) {
            decoded.set_scale(has_f16_scales ? low_half(stored.head[0]) : __uint_as_float(stored.head[0]));
            decoded.zero_point = int(min(stored.head[1], 16u));
#pragma unroll
            for (int i = 0; i < 4; ++i) decoded.set_nibbles(i, stored.low[i]);
        } else {
            decode_sub_block(decoded, format, stored, sub_block);
        }
        return decoded;
    }
};

// The weights of one output.
struct WeightRow {
    const u8* data;
    const u8* scales;
    const u8* zero_points;

    WeightRow() = default;

    GYRE_INLINE WeightRow(const Dp4aParams& p, const Matrix& matrix, int column) : data(matrix.row(p.matmul, column)) {
        const i64 first_group = IS_W4A8 ? (i64(matrix.expert) * p.matmul.n + column) * p.sub_blocks >> p.group_shift : 0;
        scales = p.scales + first_group * (p.has_f16_scales ? 2 : 4);
        zero_points = p.zero_points + (p.zero_points ? first_group : 0);
    }

    // Nothing here waits for a load.
    template <bool Once>
    GYRE_INLINE void load(StoredSubBlock& stored, const Dp4aParams& p, u32 sub_block) const {
        if constexpr (IS_W4A8) {
            const uint4* const nibbles = reinterpret_cast<const uint4*>(data) + sub_block;
            const u32 group = sub_block >> p.group_shift;
            const u8* const scale = scales + (group << (p.has_f16_scales ? 1 : 2));
            set_words(stored.low, Once ? load_once(nibbles) : *nibbles);
            stored.head[0] = 0;
            stored.head[1] = 8;
            if (p.has_f16_scales) stored.head[0] = load_pair(scale);
            if (!p.has_f16_scales) load_words<1>(stored.head, scale);
            if (p.zero_points) stored.head[1] = zero_points[group];
        } else {
            load_sub_block(stored, p.format, data, sub_block);
        }
    }
};

// An accumulator that starts here has the bits of the float 1.5 * 2^23 plus its value, while that stays below 2^22.
// Converting it is then a subtraction, which older cards do four times as fast.
constexpr int FLOAT_ORIGIN = 0x4b400000;

GYRE_INLINE float from_origin(int sum) { return __int_as_float(sum) - __int_as_float(FLOAT_ORIGIN); }

// Adds the product of a sub-block of weights, whose format has `Features`, and one of activations.
template <u32 Features>
GYRE_INLINE float add_sub_block(float total, const SubBlock& weights, const uint4 (&quants)[2], const SubBlockTerms& terms) {
    constexpr int PARTS = Features & HAS_HALF_SCALES ? 2 : 1;
#pragma unroll
    for (int part = 0; part < PARTS; ++part) {
        const int quant_sum = PARTS == 2 ? terms.half_sum(part) : terms.sum();
        int sum = dot16(quants[part], weights.half(part), FLOAT_ORIGIN - weights.zero_point * quant_sum);
        if (PARTS == 1) sum = dot16(quants[1], weights.half(1), sum);
        total = fmaf(from_origin(sum), terms.scale * weights.scales[part], total);
        if (Features & HAS_OFFSETS) total = fmaf(terms.scale * float(quant_sum), weights.offsets[part], total);
    }
    return total;
}
