// What the W4A8 kernels share. They all work in runs of 32 inputs, of which a group has one, two or four.
#pragma once
#include "common/primitives.cuh"

constexpr int RUN = 32;

// Describes one run of quantized activations.
struct alignas(8) RunTerms {
    float scale;
    int code_sum;
};

// One run of weights as it is stored, so that nothing waits for its loads before it is used.
struct WeightRun {
    // Byte j has code j low and code j + 16 high.
    uint4 nibbles;
    u32 scale_bits;
    u32 stored_zero_point;

    GYRE_INLINE float scale(bool is_half) const { return is_half ? half_to_float(u16(scale_bits)) : __uint_as_float(scale_bits); }
    GYRE_INLINE int zero_point() const { return int(min(stored_zero_point, 16u)); }

    // The codes of the first or the second half, as bytes.
    GYRE_INLINE uint4 half(int which) const {
        const auto codes = [&](u32 word) { return word >> 4 * which & 0x0f0f0f0fu; };
        return make_uint4(codes(nibbles.x), codes(nibbles.y), codes(nibbles.z), codes(nibbles.w));
    }

    // The same, less the zero point. Setting each byte's top bit first keeps a borrow from crossing bytes.
    GYRE_INLINE uint4 signed_half(int which) const {
        const uint4 codes = half(which);
        const u32 offset = 0x80808080u - zero_point() * 0x01010101u;
        const auto centred = [&](u32 word) { return (word + offset) ^ 0x80808080u; };
        return make_uint4(centred(codes.x), centred(codes.y), centred(codes.z), centred(codes.w));
    }
};

struct W4a8Gemm {
    const uint4* weights;
    const void* scales;
    // These three may be null.
    const u8* zero_points;
    const float* bias;
    const int* expert_ids;
    const i8* codes;
    const RunTerms* terms;
    float* results;
    // From `expert_tiles`, for the tiled kernel with experts.
    const int* tile_experts;
    const int* tile_rows;
    // Rows of results. Each `rows_per_input` of them share a row of activations.
    int rows;
    int rows_per_input;
    int columns;
    int runs;
    // A group is 1 << group_shift runs.
    int group_shift;
    int has_half_scales;
    int experts;
    int unused;

    // `weight_row` counts through the experts.
    GYRE_INLINE float bias_of(i64 weight_row) const { return bias ? bias[weight_row] : 0.0f; }
};

// The weights of one output.
struct WeightRow {
    const uint4* nibbles;
    const u8* scales;
    const u8* zero_points;

    WeightRow() = default;

    GYRE_INLINE WeightRow(const W4a8Gemm& p, i64 weight_row) {
        const i64 first_run = weight_row * p.runs, first_group = first_run >> p.group_shift;
        nibbles = p.weights + first_run;
        scales = static_cast<const u8*>(p.scales) + first_group * (p.has_half_scales ? 2 : 4);
        zero_points = p.zero_points + (p.zero_points ? first_group : 0);
    }

    template <bool Once>
    GYRE_INLINE WeightRun load(const W4a8Gemm& p, u32 run) const {
        const u32 group = run >> p.group_shift;
        const u8* const scale = scales + (group << (p.has_half_scales ? 1 : 2));
        WeightRun loaded{Once ? load_once(nibbles + run) : nibbles[run], 0, 8};
        if (p.has_half_scales) loaded.scale_bits = *reinterpret_cast<const u16*>(scale);
        if (!p.has_half_scales) loaded.scale_bits = *reinterpret_cast<const u32*>(scale);
        if (p.zero_points) loaded.stored_zero_point = zero_points[group];
        return loaded;
    }
};

// A sum that starts here is the float 1.5 * 2^23 plus itself, while it stays below 2^22. That makes converting
// it a subtraction, which older cards do four times as fast.
constexpr int FLOAT_ORIGIN = 0x4b400000;

GYRE_INLINE float from_origin(int sum) { return __int_as_float(sum) - __int_as_float(FLOAT_ORIGIN); }
