// An F16 super-block scale; the low eight bits of a codebook index for each four values; the ninth bits; a sign for each
// value; and four bits of each sub-block's scale.
#pragma once
#include "formats/block.cuh"

struct IQ3_S : Block<110, 8, SIGNED_QUANTS> {
    static GYRE_INLINE void load(StoredSubBlock& s, const u8* block, int sub_block) {
        s.cover<3>(s.low, block + 2 + 8 * sub_block);
        s.head[0] = load_pair(block);
        s.head[1] = block[66 + sub_block];
        s.head[2] = block[106 + sub_block / 2];
        s.high[0] = load_pair(block + 74 + 4 * sub_block);
        s.high[1] = load_pair(block + 76 + 4 * sub_block);
    }
    static GYRE_INLINE void decode(SubBlock& out, const StoredSubBlock& s, int sub_block) {
        out.set_scale(low_half(s.head[0]) * float(2 * (s.head[2] >> sub_block % 2 * 4 & 15) + 1));
#pragma unroll
        for (int i = 0; i < SUB_BLOCK_WORDS; ++i) {
            const u32 index = u8(s.covered(s.low, i / 4 * 4) >> i % 4 * 8) | (s.head[1] >> i & 1) << 8;
            const u32 negative = (s.high[i / 4] >> i % 4 * 4 & 15) * 0x00204081u & 0x01010101u;
            // A magnitude is odd, so flipping all its other bits negates it.
            out.quants[i] = IQ3_S_CODEBOOK[index] ^ negative * 0xfe;
        }
    }
};
