// An F16 scale and offset, the fifth bits and the nibbles.
#pragma once
#include "formats/block.cuh"

struct Q5_1 : Block<24, 1, HAS_OFFSETS> {
    static GYRE_INLINE void load(StoredSubBlock& s, const u8* block, int) { load_words<6>(s.low, block); }
    static GYRE_INLINE void decode(SubBlock& out, const StoredSubBlock& s, int) {
        out.set_scale(low_half(s.low[0]));
        out.set_offset(high_half(s.low[0]));
#pragma unroll
        for (int i = 0; i < 4; ++i) out.set_nibbles(i, s.low[2 + i]);
        out.add_fifth_bits(s.low[1]);
    }
};
