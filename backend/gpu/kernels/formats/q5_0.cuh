// An F16 scale, the fifth bits and the nibbles.
#pragma once
#include "formats/block.cuh"

struct Q5_0 : Block<22, 1, 0> {
    static GYRE_INLINE void load(StoredSubBlock& s, const u8* block, int) { s.cover<6>(s.low, block); }
    static GYRE_INLINE void decode(SubBlock& out, const StoredSubBlock& s, int) {
        out.set_scale(low_half(s.covered(s.low, 0)));
        out.zero_point = 16;
#pragma unroll
        for (int i = 0; i < 4; ++i) out.set_nibbles(i, s.covered(s.low, 6 + 4 * i));
        out.add_fifth_bits(s.covered(s.low, 2));
    }
};
