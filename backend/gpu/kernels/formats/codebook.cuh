// What the I-quants of under four bits share.
//
// A codebook entry is 16 bits, laid out as `gyre_ops::formats::Codebook` says, so that it is the selector of a byte
// permute whose operands are the levels. Small entries also keep a warp's scattered loads within few cache lines.
#pragma once
#include "formats/block.cuh"

// Puts the eighth sign, which makes the parity even, above the seven in each byte.
GYRE_INLINE u32 with_parity(u32 sevens) {
    // Whatever the top bit was, it cancels itself.
    u32 parity = sevens ^ sevens << 4;
    parity ^= parity << 2;
    return sevens ^ ((parity ^ parity << 1) & 0x80808080u);
}

// The 32 signs of a word that has seven for each eight values, and then a factor.
GYRE_INLINE u32 unpack_signs(u32 word) {
    const u32 halves = __byte_perm(word, word << 2, 0x7610);
    return with_parity(__byte_perm(halves, halves << 1, 0x7250));
}

// `2 * factor + 1`, of the `width` bits from `first` on.
GYRE_INLINE float odd_factor(u32 word, int first, int width) { return float(2 * (word >> first & (1u << width) - 1) + 1); }

// Byte `byte` of `low`, with the lowest `width` bits of `high` above it.
GYRE_INLINE u32 wide_index(u32 low, int byte, u32 high, int width) { return __byte_perm(low, high, 0x40 + byte) & (256u << width) - 1; }

// A sub-block's signs, as bits of selectors.
class Signs {
    // Each half is transposed as a matrix of four nibbles, so that the signs of a word of quants are a nibble apart.
    u32 bits;

public:
    // Bit j of `negative` belongs to value j.
    GYRE_INLINE explicit Signs(u32 negative) {
        const u32 singles = (negative ^ negative >> 3) & 0x0a0a0a0au, swapped = negative ^ singles * 9;
        bits = swapped ^ ((swapped ^ swapped >> 6) & 0x00cc00ccu) * 65;
    }

    // Makes the `selectors` of negative values pick the second operand. The low half is for word `word` of the quants,
    // and the high half for four words on.
    GYRE_INLINE u32 apply(u32 selectors, int word) const {
        return mask_and_merge(word < 2 ? bits << (2 - word) : bits >> (word - 2), 0x44444444u, selectors);
    }
};

// From the four entries of a sub-block of IQ2.
GYRE_INLINE void set_iq2_quants(SubBlock& out, const u32 (&entries)[4], Signs signs) {
#pragma unroll
    for (int word = 0; word < 4; ++word) {
        const u32 both = entries[word / 2] + (entries[word / 2 + 2] << 16);
        const u32 selectors = signs.apply(both >> word % 2 * 2 & 0x33333333u, word);
#pragma unroll
        for (int half = 0; half < 2; ++half) out.quants[word + 4 * half] = pick_bytes(per_lane(four_bytes(8, 25, 43, 0) ^ out.flips), four_bytes(-8, -25, -43, 0) ^ out.flips, selectors >> 16 * half);
    }
}

// From the eight entries of a sub-block of IQ3, whose levels are the bytes of `low` and `high`.
GYRE_INLINE void set_iq3_quants(SubBlock& out, const u32 (&entries)[SUB_BLOCK_WORDS], u32 low, u32 high, Signs signs) {
#pragma unroll
    for (int word = 0; word < SUB_BLOCK_WORDS; ++word) {
        // No level is zero, so each byte borrows one from the next.
        const u32 positive = pick_bytes(per_lane(low ^ out.flips), high ^ out.flips, entries[word]), negative = 0x01010100u - positive;
        out.quants[word] = pick_bytes(positive, negative, signs.apply(0x32103210u, word % 4) >> word / 4 * 16);
    }
}

// Values `8 * eight` on of a sub-block of IQ1, in eighths and with their delta.
GYRE_INLINE void set_iq1_quants(SubBlock& out, int eight, u32 entry, bool is_delta_negative) {
    const u32 levels = is_delta_negative ? four_bytes(-9, -1, 7, 0) ^ out.flips : four_bytes(-7, 1, 9, 0) ^ out.flips;
#pragma unroll
    for (int half = 0; half < 2; ++half) out.quants[2 * eight + half] = __byte_perm(levels, 0, entry >> 2 * half & 0x3333);
}
