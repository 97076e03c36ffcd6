// ConvRot's rotate-and-quantize: one block a row, with the row in registers.
//
// Sixteen lanes share a span of 256 values. Write a value's place in the span as four base-4 digits. Two of
// them choose the lane and two the register, and a butterfly pass needs its digit among the registers, so the
// lanes trade digits between passes. Each thread keeps KEPT_SPANS spans. What a longer row has beyond those is
// read and rotated twice, so the cost of a value rises gently with the width.
//
// KEPT_SPANS, MAX_THREADS; ALIGNED: rows of values are 16-byte aligned, and rows of codes 4-byte aligned.
#include "common/quantize.cuh"

struct Params {
    const float* values;
    i8* codes;
    float* scales;
    // Blocks past `rows` write the zeroed rows of the packed form.
    int rows;
    int depth;
    // 1 for no rotation.
    int group;
    float normalizer;
};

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
GYRE_INLINE void rotate(Span& v, const Params& p) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
#pragma unroll
        for (int i = 0; i < 4; ++i) v[j][i] *= p.normalizer;
    }
#pragma unroll
    for (int stride = 1; stride < 64; stride *= 4) {
        if (stride > 1) {
#pragma unroll
            for (int j = 0; j < 4; ++j) trade_digit(v[j], stride / 4);
        }
        if (stride < p.group) {
#pragma unroll
            for (int j = 0; j < 4; ++j) butterfly(v[j][0], v[j][1], v[j][2], v[j][3]);
        }
    }
    if (p.group == SPAN) {
#pragma unroll
        for (int i = 0; i < 4; ++i) butterfly(v[0][i], v[1][i], v[2][i], v[3][i]);
    }
}

// Values from `width` on count as zero.
GYRE_INLINE void load(Span& v, const float* row, int start, int width, bool last_read) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
        const int at = start + 64 * j + 4 * (threadIdx.x % SPAN_LANES);
        if (ALIGNED) {
            uint4 bits = make_uint4(0, 0, 0, 0);
            if (at < width) bits = last_read ? load_once(row + at) : *reinterpret_cast<const uint4*>(row + at);
            unpack_floats(v[j], bits);
        } else {
#pragma unroll
            for (int i = 0; i < 4; ++i) v[j][i] = at + i < width ? row[at + i] : 0.0f;
        }
    }
}

GYRE_INLINE float largest_in(const Span& v, float largest) {
#pragma unroll
    for (int j = 0; j < 4; ++j) largest = largest_magnitude(v[j], largest);
    return largest;
}

GYRE_INLINE void store(const Span& v, const Quantizer& quantizer, i8* row, int start, int width) {
    const int lane = threadIdx.x % SPAN_LANES;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
        // A last trade, on bytes, makes a word of four neighbours.
        u32 word = quantizer.codes(v[j]);
        word = __byte_perm(word, shuffle_xor(word, 1), lane & 1 ? 0x3715 : 0x6240);
        word = __byte_perm(word, shuffle_xor(word, 2), lane & 2 ? 0x3276 : 0x5410);
        const int at = start + 64 * j + 16 * (lane % 4) + 4 * (lane / 4);
        if (ALIGNED) {
            if (at < width) *reinterpret_cast<u32*>(row + at) = word;
        } else {
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                if (at + i < width) row[at + i] = i8(word >> 8 * i);
            }
        }
    }
}

GYRE_INLINE float block_max(float value) {
    __shared__ float of_team[MAX_THREADS / TEAM];
    const int lane = threadIdx.x % TEAM;
    value = lane_max(value);
    if (lane == 0) of_team[threadIdx.x / TEAM] = value;
    __syncthreads();
    return lane_max(lane < blockDim.x / TEAM ? of_team[lane] : 0.0f);
}

GYRE_KERNEL(MAX_THREADS, 1) gyre_quantize_rows(const Params p) {
    // Releasing first gives the product that follows time to prefetch its weights.
    release_next_kernel();
    await_inputs();
    const bool is_real = blockIdx.x < p.rows;
    const int width = is_real ? p.depth : 0;
    const float* values = p.values + i64(blockIdx.x) * p.depth;
    i8* codes = p.codes + i64(blockIdx.x) * p.depth;

    const int first = threadIdx.x / SPAN_LANES * SPAN;
    const int step = blockDim.x / SPAN_LANES * SPAN;
    const int overflow = first + KEPT_SPANS * step;
    // Shuffles need the whole wave, so a wave goes on while its first span is in the row.
    const int end = p.depth + threadIdx.x % GYRE_WAVE / SPAN_LANES * SPAN;

    Span kept[KEPT_SPANS];
    float largest = 0.0f;
#pragma unroll 1
    for (int start = overflow; start < end; start += step) {
        load(kept[0], values, start, width, false);
        rotate(kept[0], p);
        largest = largest_in(kept[0], largest);
    }
#pragma unroll
    for (int n = 0; n < KEPT_SPANS; ++n) load(kept[n], values, first + n * step, width, true);
#pragma unroll
    for (int n = 0; n < KEPT_SPANS; ++n) {
        rotate(kept[n], p);
        largest = largest_in(kept[n], largest);
    }

    const Quantizer quantizer(block_max(largest));
    if (threadIdx.x == 0 && is_real) p.scales[blockIdx.x] = quantizer.scale;
#pragma unroll
    for (int n = 0; n < KEPT_SPANS; ++n) store(kept[n], quantizer, codes, first + n * step, p.depth);
#pragma unroll 1
    for (int start = overflow; start < end; start += step) {
        load(kept[0], values, start, width, true);
        rotate(kept[0], p);
        store(kept[0], quantizer, codes, start, p.depth);
    }
}
