// An F16 super-block scale; and for each sub-block, four codebook indices and a word of signs that ends in its scale.
#pragma once
#include "formats/codebook.cuh"

struct IQ2_XXS : Block<66, 8, TABLE_QUANTS> {
    static GYRE_INLINE void load(StoredSubBlock& s, const u8* block, int sub_block) {
        s.cover<3>(s.low, block, 2 * sub_block);
        s.head[0] = load_pair(block);
    }
    static GYRE_INLINE void decode(SubBlock& out, const StoredSubBlock& s, int) {
        const u32 indices = s.covered(s.low, 2), signs = s.covered(s.low, 6);
        out.set_scale(0.125f * low_half(s.head[0]) * odd_factor(signs, 28, 4));
        u32 entries[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) entries[i] = table_entry(IQ2_XXS_CODEBOOK, byte_of(indices, i));
        set_iq2_quants(out, entries, Signs(unpack_signs(signs)));
    }
};
