// An F16 super-block scale; the low eight bits of a codebook index for each eight values; and for each sub-block, the high three
// bits of its indices, three of its scale, and the sign of its delta.
#pragma once
#include "formats/codebook.cuh"

struct IQ1_S : Block<50, 8, TABLE_QUANTS> {
    static GYRE_INLINE void load(StoredSubBlock& s, const u8* block, int sub_block) {
        s.cover<2>(s.low, block, sub_block);
        s.head[0] = load_pair(block);
        s.head[1] = load_pair(block + 34 + 2 * sub_block);
    }
    static GYRE_INLINE void decode(SubBlock& out, const StoredSubBlock& s, int) {
        out.set_scale(0.125f * low_half(s.head[0]) * odd_factor(s.head[1], 12, 3));
#pragma unroll
        for (int i = 0; i < 4; ++i) set_iq1_quants(out, i, table_entry(IQ1_S_CODEBOOK, wide_index(s.covered(s.low, 2), i, s.head[1] >> 3 * i, 3)), s.head[1] >= 0x8000);
    }
};
