// An F16 scale, and two bits for each value in order.
#pragma once
#include "formats/block.cuh"

struct Q2_0 : Block<18, 2, 0> {
    static GYRE_INLINE void load(StoredSubBlock& s, const u8* block, int sub_block) {
        s.cover<3>(s.low, block, 2 * sub_block);
        s.head[0] = load_pair(block);
    }
    static GYRE_INLINE void decode(SubBlock& out, const StoredSubBlock& s, int) {
        out.set_scale(low_half(s.head[0]));
        out.zero_point = 1;
#pragma unroll
        for (int i = 0; i < SUB_BLOCK_WORDS; ++i) {
            // A byte's nibbles move two bytes apart, and then their fields one byte.
            const u32 word = s.covered(s.low, 2 + i / 4 * 4);
            out.quants[i] = (__byte_perm(word, word >> 4, 0x400 + 0x101 * (i % 4)) & 0x000f000fu) * 0x41 & 0x03030303u;
        }
    }
};
