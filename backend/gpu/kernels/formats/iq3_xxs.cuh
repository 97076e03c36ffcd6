// An F16 super-block scale; a codebook index for each four values; and for each sub-block a word of signs that ends in its scale.
#pragma once
#include "formats/codebook.cuh"

struct IQ3_XXS : Block<98, 8, TABLE_QUANTS> {
    static GYRE_INLINE void load(StoredSubBlock& s, const u8* block, int sub_block) {
        s.cover<3>(s.low, block, 2 * sub_block);
        s.cover<2>(s.high, block, 16 + sub_block);
        s.head[0] = load_pair(block);
    }
    static GYRE_INLINE void decode(SubBlock& out, const StoredSubBlock& s, int) {
        const u32 signs = s.covered(s.high, 2);
        out.set_scale(0.25f * low_half(s.head[0]) * odd_factor(signs, 28, 4));
        u32 entries[SUB_BLOCK_WORDS];
#pragma unroll
        for (int i = 0; i < SUB_BLOCK_WORDS; ++i) entries[i] = table_entry(IQ3_XXS_CODEBOOK, byte_of(s.covered(s.low, 2 + i / 4 * 4), i % 4));
        set_iq3_quants(out, entries, four_bytes(4, 12, 20, 28), four_bytes(36, 44, 52, 62), Signs(unpack_signs(signs)));
    }
};
