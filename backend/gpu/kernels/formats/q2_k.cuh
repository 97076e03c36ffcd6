// For each half sub-block a byte with a 4-bit scale and minimum; two planes of 32 bytes, each with four sub-blocks of 2-bit
// quants; and the F16 super-block scales of the scales and the minimums.
#pragma once
#include "formats/block.cuh"

struct Q2_K : Block<84, 8, HAS_OFFSETS | HAS_HALF_SCALES> {
    static GYRE_INLINE void load(StoredSubBlock& s, const u8* block, int sub_block) {
        load_words<SUB_BLOCK_WORDS>(s.low, block + 16 + sub_block / 4 * 32);
        load_words<1>(s.head, block + 80);
        s.head[1] = load_pair(block + 2 * sub_block);
    }
    static GYRE_INLINE void decode(SubBlock& out, const StoredSubBlock& s, int sub_block) {
#pragma unroll
        for (int h = 0; h < 2; ++h) {
            out.scales[h] = low_half(s.head[0]) * float(s.head[1] >> 8 * h & 15);
            out.offsets[h] = -(high_half(s.head[0]) * float(s.head[1] >> (8 * h + 4) & 15));
        }
#pragma unroll
        for (int i = 0; i < SUB_BLOCK_WORDS; ++i) out.quants[i] = byte_fields(s.low[i], sub_block % 4 * 2, 2);
    }
};
