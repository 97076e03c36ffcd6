// An F16 super-block scale; the high two and the low four bits of each sub-block's scale; and each sub-block's nibbles as in IQ4_NL.
#pragma once
#include "formats/iq4_nl.cuh"

struct IQ4_XS : Block<136, 8, TABLE_QUANTS> {
    static GYRE_INLINE void load(StoredSubBlock& s, const u8* block, int sub_block) {
        load_words<2>(s.head, block);
        load_words<4>(s.low, block + 8 + 16 * sub_block);
    }
    static GYRE_INLINE void decode(SubBlock& out, const StoredSubBlock& s, int sub_block) {
        const int scale = (s.head[1] >> 4 * sub_block & 15) | (s.head[0] >> (16 + 2 * sub_block) & 3) << 4;
        out.set_scale(low_half(s.head[0]) * float(scale - 32));
#pragma unroll
        for (int i = 0; i < 4; ++i) out.look_up_nibbles(i, s.low[i], iq4_codebook());
    }
};
