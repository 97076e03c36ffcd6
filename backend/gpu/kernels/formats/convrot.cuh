// ConvRot's rotation in registers, and the way from there to quants in memory.
//
// Sixteen lanes share a span of 256 values. Write a value's place in the span as four base-4 digits. Two of
// them choose the lane and two the register, and a butterfly pass needs its digit among the registers, so the
// lanes trade digits between passes.
#pragma once
#include "formats/int8.cuh"

constexpr int SPAN = 256;
constexpr int SPAN_LANES = 16;

// Indexed by the highest digit, then by the digit that was traded in last.
using Span = float[4][4];

GYRE_INLINE void butterfly(float& a, float& b, float& c, float& d) {
    // The definition has b - a for the last output, which is -(a - b) but for the sign of a zero.
    const float sum = a + b, difference = a - b, third = c;
    a = (sum + third) - d;
    b = (sum - third) + d;
    c = (difference + third) + d;
    d = (third - difference) + d;
}

GYRE_INLINE void trade_bit(float& clear, float& set, int lane_mask) {
    const bool upper = threadIdx.x & lane_mask;
    const float received = shuffle_xor(upper ? clear : set, lane_mask);
    clear = upper ? received : clear;
    set = upper ? set : received;
}

// Swaps the register's digit with the lane's digit whose lower bit is `lane_mask`.
GYRE_INLINE void trade_digit(float (&v)[4], int lane_mask) {
    trade_bit(v[0], v[1], lane_mask);
    trade_bit(v[2], v[3], lane_mask);
    trade_bit(v[0], v[2], 2 * lane_mask);
    trade_bit(v[1], v[3], 2 * lane_mask);
}

// Lane l starts with the values at 64j + 4l + i, and ends with those at 64j + 16i + l.
GYRE_INLINE void rotate(Span& v, int group, float normalizer) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
#pragma unroll
        for (int i = 0; i < 4; ++i) v[j][i] *= normalizer;
    }
#pragma unroll
    for (int stride = 1; stride < 64; stride *= 4) {
        if (stride > 1) {
#pragma unroll
            for (int j = 0; j < 4; ++j) trade_digit(v[j], stride / 4);
        }
        if (stride < group) {
#pragma unroll
            for (int j = 0; j < 4; ++j) butterfly(v[j][0], v[j][1], v[j][2], v[j][3]);
        }
    }
    if (group == SPAN) {
#pragma unroll
        for (int i = 0; i < 4; ++i) butterfly(v[0][i], v[1][i], v[2][i], v[3][i]);
    }
}

GYRE_INLINE float largest_in(const Span& v, float largest) {
#pragma unroll
    for (int j = 0; j < 4; ++j) largest = largest_magnitude(v[j], largest);
    return largest;
}

// `Aligned`: the row of quants is 4-byte aligned, and `width` a multiple of 4.
template <bool Aligned>
GYRE_INLINE void store_quants(const Span& v, const Quantizer& quantizer, i8* row, int start, int width) {
    const int lane = threadIdx.x % SPAN_LANES;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
        // A last trade, on bytes, makes a word of four neighbours.
        u32 word = quantizer.quants(v[j]);
        word = __byte_perm(word, shuffle_xor(word, 1), lane & 1 ? 0x3715 : 0x6240);
        word = __byte_perm(word, shuffle_xor(word, 2), lane & 2 ? 0x3276 : 0x5410);
        const int at = start + 64 * j + 16 * (lane % 4) + 4 * (lane / 4);
        if (Aligned) {
            if (at < width) *reinterpret_cast<u32*>(row + at) = word;
        } else {
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                if (at + i < width) row[at + i] = i8(word >> 8 * i);
            }
        }
    }
}
