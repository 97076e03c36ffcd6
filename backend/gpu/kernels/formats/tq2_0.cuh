// Two planes of 32 bytes, each with four sub-blocks of 2-bit quants; and an F16 scale.
#pragma once
#include "formats/block.cuh"

struct TQ2_0 : Block<66, 8, 0> {
    static GYRE_INLINE void load(StoredSubBlock& s, const u8* block, int sub_block) {
        s.cover<9>(s.low, block, sub_block / 4 * 8);
        s.head[0] = load_pair(block + 64);
    }
    static GYRE_INLINE void decode(SubBlock& out, const StoredSubBlock& s, int sub_block) {
        out.set_scale(low_half(s.head[0]));
        out.zero_point = 1;
#pragma unroll
        for (int i = 0; i < SUB_BLOCK_WORDS; ++i) out.quants[i] = byte_fields(s.covered(s.low, 4 * i), sub_block % 4 * 2, 2);
    }
};
