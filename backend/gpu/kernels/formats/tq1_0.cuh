// Planes of 32, 16 and 4 bytes, with 5, 5 and 4 ternary digits in each byte; and an F16 scale. A byte is a fraction of 256, so
// multiplying it by a power of three brings a digit to the top.
#pragma once
#include "formats/block.cuh"

struct TQ1_0 : Block<54, 8, 0> {
    // Of each byte.
    static GYRE_INLINE u32 digits(u32 word, u32 power) {
        const auto of_even_bytes = [&](u32 bytes) { return ((bytes & 0x00ff00ffu) * power & 0x00ff00ffu) * 3; };
        return __byte_perm(of_even_bytes(word), of_even_bytes(word >> 8), 0x7351);
    }
    static GYRE_INLINE u32 power_of_three(int exponent) { return u8(__byte_perm(four_bytes(1, 3, 9, 27), 81, exponent)); }

    static GYRE_INLINE void load(StoredSubBlock& s, const u8* block, int sub_block) {
        s.cover<5>(s.low, block, sub_block < 5 ? 0 : 8);
        s.cover<5>(s.high, block, sub_block < 5 ? 4 : 8);
        s.cover<2>(s.head, block, 12);
    }
    static GYRE_INLINE void decode(SubBlock& out, const StoredSubBlock& s, int sub_block) {
        out.set_scale(low_half(s.head[1] >> 8 * s.misalignment));
        out.zero_point = 1;
        const u32 first = power_of_three(sub_block < 5 ? sub_block : 2 * sub_block - 10), second = first * (sub_block < 5 ? 1 : 3);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            out.quants[i] = digits(s.covered(s.low, 4 * i), first);
            out.quants[i + 4] = digits(sub_block < 7 ? s.covered(s.high, 4 * i) : s.covered(s.head, 0), sub_block < 7 ? second : power_of_three(i));
        }
    }
};
