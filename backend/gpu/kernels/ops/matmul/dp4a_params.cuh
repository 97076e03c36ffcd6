// What the products of quantized weights and INT8 activations share. They work in runs of 32 inputs.
//
// FORMAT: a block format's number, or one of the two below.
#pragma once
#include "formats/blocks.cuh"
#include "ops/matmul/problem.cuh"
#include "ops/matmul/prologue/sub_block_terms.cuh"

// W4A8 keeps its nibbles, scales and zero points in three tensors. A group of it has one, two or four runs.
constexpr bool IS_W4A8 = FORMAT == 0;
// The block format is an argument.
constexpr bool IS_ANY_BLOCK = FORMAT == 255;

struct Dp4aParams {
    Matmul product;
    const i8* quants;
    const SubBlockTerms* terms;
    // For W4A8, of which the last two may be null.
    const u8* scales;
    const u8* zero_points;
    const float* bias;
    // A group is 1 << group_shift runs.
    int group_shift;
    int has_half_scales;
    int block_format;
    int runs;

    GYRE_INLINE int format() const { return IS_ANY_BLOCK ? block_format : FORMAT; }
    GYRE_INLINE bool has(u32 feature) const { return block_features(format()) & feature; }

    GYRE_INLINE float bias_of(const Matrix& matrix, int column) const {
        return IS_W4A8 && bias && matrix.exists ? bias[i64(matrix.expert) * product.columns + column] : 0.0f;
    }

    GYRE_INLINE SubBlock decode(const StoredSubBlock& stored, u32 run) const {
        SubBlock decoded{};
        if constexpr (IS_W4A8) {
            decoded.set_scale(has_half_scales ? low_half(stored.head[0]) : __uint_as_float(stored.head[0]));
            decoded.zero_point = int(min(stored.head[1], 16u));
#pragma unroll
            for (int i = 0; i < 4; ++i) decoded.set_nibbles(i, stored.low[i]);
        } else {
            decode_sub_block(decoded, format(), stored, run);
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

    GYRE_INLINE WeightRow(const Dp4aParams& p, const Matrix& matrix, int column) : data(matrix.row(p.product, column)) {
        const i64 first_group = IS_W4A8 ? (i64(matrix.expert) * p.product.columns + column) * p.runs >> p.group_shift : 0;
        scales = p.scales + first_group * (p.has_half_scales ? 2 : 4);
        zero_points = p.zero_points + (p.zero_points ? first_group : 0);
    }

    // Nothing here waits for a load.
    template <bool Once>
    GYRE_INLINE void load(StoredSubBlock& stored, const Dp4aParams& p, u32 run) const {
        if constexpr (IS_W4A8) {
            const uint4* const nibbles = reinterpret_cast<const uint4*>(data) + run;
            const u32 group = run >> p.group_shift;
            const u8* const scale = scales + (group << (p.has_half_scales ? 1 : 2));
            set_words(stored.low, Once ? load_once(nibbles) : *nibbles);
            stored.head[0] = 0;
            stored.head[1] = 8;
            if (p.has_half_scales) stored.head[0] = load_pair(scale);
            if (!p.has_half_scales) load_words<1>(stored.head, scale);
            if (p.zero_points) stored.head[1] = zero_points[group];
        } else {
            load_sub_block(stored, p.format(), data, run);
        }
    }
};

// A sum that starts here is the float 1.5 * 2^23 plus itself, while it stays below 2^22. That makes converting
// it a subtraction, which older cards do four times as fast.
constexpr int FLOAT_ORIGIN = 0x4b400000;

GYRE_INLINE float from_origin(int sum) { return __int_as_float(sum) - __int_as_float(FLOAT_ORIGIN); }
