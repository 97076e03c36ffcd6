// An F16 scale, and a bit for each value, which is set for a positive one.
#pragma once
#include "formats/block.cuh"

struct Q1_0 : Block<18, 4, 0> {
    static GYRE_INLINE void load(StoredSubBlock& s, const u8* block, int sub_block) {
        s.cover<2>(s.low, block, sub_block);
        s.head[0] = load_pair(block);
    }
    static GYRE_INLINE void decode(SubBlock& out, const StoredSubBlock& s, int) {
        out.set_scale(low_half(s.head[0]));
        out.zero_point = 1;
#pragma unroll
        for (int i = 0; i < SUB_BLOCK_WORDS; ++i) out.quants[i] = bits_to_bytes(s.covered(s.low, 2) >> 4 * i, 1);
    }
};
