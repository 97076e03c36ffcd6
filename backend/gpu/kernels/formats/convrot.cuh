// ConvRot's rotation in registers, and the way from there to quants in memory.
//
// Sixteen lanes share a span of 256 values. Write a value's place in the span as four base-4 digits. The middle two
// choose the lane and the others the register. A butterfly needs its digit among the registers, so four lanes transpose
// their values between butterflies.
//
// A lane cannot index its registers, and selecting among them costs more than the arithmetic. So a butterfly makes its
// outputs in the order in which the lane sends them, by multiplying with signs. That rounds as the definition's sums do.
#pragma once
#include "formats/int8.cuh"

constexpr int SPAN = 256;
constexpr int SPAN_LANES = 16;

// Indexed by the highest digit, then by the digit that was transposed in last.
using Span = float[4][4];

GYRE_INLINE float lane_sign(int lane_mask) { return threadIdx.x & lane_mask ? -1.0f : 1.0f; }

// `order` is -1 if a and b are swapped, and otherwise 1.
GYRE_INLINE void butterfly(float& a, float& b, float& c, float& d, float order = 1.0f) {
    // The definition has b - a for the last output, which is -(a - b) but for the sign of a zero.
    const float sum = a + b, difference = a - b, third = c;
    a = (sum + third) - d;
    b = (sum - third) + d;
    c = fmaf(order, difference, third) + d;
    d = fmaf(-order, difference, third) + d;
}

// A butterfly, and then a swap of its digit with the lane's digit whose lower bit is `lane_mask`. It leaves the lanes
// whose digit is 1 with negated values, and those whose digit is odd with the first two swapped.
GYRE_INLINE void butterfly_and_transpose(float (&v)[4], float order, int lane_mask) {
    const bool is_odd = threadIdx.x & lane_mask, is_high = threadIdx.x & 2 * lane_mask;
    const float high = lane_sign(2 * lane_mask), odd = lane_sign(lane_mask);
    const float own = fmaf(high, v[1], v[0]), other = fmaf(-high, v[1], v[0]);
    const float own_sign = is_high ? odd * order : odd, other_sign = is_high ? odd : odd * order;
    // The i-th goes to the lane whose digit differs by i, and so comes from there.
    const float x0 = fmaf(-high, v[3], fmaf(own_sign, own, v[2]));
    const float x1 = shuffle_xor(fmaf(-high, v[3], fmaf(-own_sign, own, v[2])), lane_mask);
    const float x2 = shuffle_xor(fmaf(high, v[3], fmaf(other_sign, other, v[2])), 2 * lane_mask);
    const float x3 = shuffle_xor(fmaf(high, v[3], fmaf(-other_sign, other, v[2])), 3 * lane_mask);
    const float c = is_high ? x0 : x2, d = is_high ? x1 : x3;
    v[0] = is_high ? x2 : x0, v[1] = is_high ? x3 : x1, v[2] = is_odd ? d : c, v[3] = is_odd ? c : d;
}

// Lane l starts with the values at 64j + 4l + i. Where they end, and with what sign, `store_quants` knows.
GYRE_INLINE void rotate(Span& v, int group, float normalizer) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
#pragma unroll
        for (int i = 0; i < 4; ++i) v[j][i] *= normalizer;
    }
    if (group > 4) {
#pragma unroll
        for (int j = 0; j < 4; ++j) butterfly_and_transpose(v[j], 1.0f, 1);
    }
    if (group > 16) {
#pragma unroll
        for (int j = 0; j < 4; ++j) butterfly_and_transpose(v[j], lane_sign(1), 4);
    }
    if (group > 1) {
#pragma unroll
        for (int j = 0; j < 4; ++j) butterfly(v[j][0], v[j][1], v[j][2], v[j][3], lane_sign(group > 16 ? 4 : group > 4));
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

// Stores a span that `rotate` has made for `group`. `Aligned`: the row of quants is 4-byte aligned, and `width` a multiple of 4.
template <bool Aligned>
GYRE_INLINE void store_quants(const Span& v, int group, Quantizer quantizer, i8* row, int start, int width) {
    const int lane = threadIdx.x % SPAN_LANES;
    if ((group > 4 && lane % 4 == 1) != (group > 16 && lane / 4 == 1)) quantizer.reciprocal = -quantizer.reciprocal;
    // A last transpose, of bytes, makes a word of four neighbours. In the smallest groups it is one already.
    const u32 first_bytes = group <= 4 ? 0x3210 : lane & 1 ? 0x3715 : 0x6240, second_bytes = group <= 4 ? 0x3210 : lane & 2 ? 0x3276 : 0x5410;
    const int first = start + (group > 16 ? 16 * (lane % 4) + 4 * (lane / 4) : 4 * lane);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
        u32 word = quantizer.quants(v[j]);
        word = __byte_perm(word, shuffle_xor(word, 1), first_bytes);
        word = __byte_perm(word, shuffle_xor(word, 2), second_bytes);
        const int at = first + 64 * j;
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
