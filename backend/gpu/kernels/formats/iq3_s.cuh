// An F16 super-block scale; the low eight bits of a codebook index for each four values; the ninth bits; a sign for each
// value; and four bits of each sub-block's scale.
#pragma once
#include "formats/codebook.cuh"

struct IQ3_S : Block<110, 8, TABLE_QUANTS> {
    static GYRE_INLINE void load(StoredSubBlock& s, const u8* block, int sub_block) {
        s.cover<3>(s.low, block, 2 * sub_block);
        s.cover<2>(s.high, block, 18 + sub_block);
        s.head[0] = load_pair(block);
        s.head[1] = load_pair(block + 66 + sub_block / 2 * 2);
        s.head[2] = block[106 + sub_block / 2];
    }
    static GYRE_INLINE void decode(SubBlock& out, const StoredSubBlock& s, int sub_block) {
        out.set_scale(low_half(s.head[0]) * odd_factor(s.head[2], sub_block % 2 * 4, 4));
        u32 entries[SUB_BLOCK_WORDS];
#pragma unroll
        for (int i = 0; i < SUB_BLOCK_WORDS; ++i) {
            const u32 ninth_bits = bits_to_bytes(s.head[1] >> (sub_block % 2 * 8 + i / 4 * 4));
            const u32 indices = __byte_perm(s.covered(s.low, 2 + i / 4 * 4), ninth_bits, i % 4 < 2 ? 0x5140 : 0x7362);
            entries[i] = table_entry(IQ3_S_CODEBOOK, u16(indices >> i % 2 * 16));
        }
        set_iq3_quants(out, entries, four_bytes(1, 3, 5, 7), four_bytes(9, 11, 13, 15), Signs(s.covered(s.high, 2)));
    }
};
