// An F16 scale, and nibbles that pick from a codebook.
#pragma once
#include "formats/block.cuh"

GYRE_INLINE uint4 iq4_codebook() {
    return make_uint4(four_bytes(-127, -104, -83, -65), four_bytes(-49, -35, -22, -10), four_bytes(1, 13, 25, 38), four_bytes(53, 69, 89, 113));
}

struct IQ4_NL : Block<18, 1, TABLE_QUANTS> {
    static GYRE_INLINE void load(StoredSubBlock& s, const u8* block, int) { s.cover<5>(s.low, block); }
    static GYRE_INLINE void decode(SubBlock& out, const StoredSubBlock& s, int) {
        out.set_scale(low_half(s.covered(s.low, 0)));
#pragma unroll
        for (int i = 0; i < 4; ++i) out.look_up_nibbles(i, s.covered(s.low, 2 + 4 * i), iq4_codebook());
    }
};
