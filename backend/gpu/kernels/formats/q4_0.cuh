// An F16 scale and the nibbles.
#pragma once
#include "formats/block.cuh"

struct Q4_0 : Block<18, 1, 0> {
    static GYRE_INLINE void load(StoredSubBlock& s, const u8* block, int) { s.cover<5>(s.low, block); }
    static GYRE_INLINE void decode(SubBlock& out, const StoredSubBlock& s, int) {
        out.set_scale(low_half(s.covered(s.low, 0)));
        out.zero_point = 8;
#pragma unroll
        for (int i = 0; i < 4; ++i) out.set_nibbles(i, s.covered(s.low, 2 + 4 * i));
    }
};

#if GYRE_MMA
// At the top of a byte and with its top bit flipped, a nibble is 16 * (quant - 8).
template <>
GYRE_INLINE void read_fragments<Q4_0>(SubBlockFragment (&sub_blocks)[BATCH_SUB_BLOCKS], const u8* stage, u32 at, int batch, u32 t, float) {
    const u8* const blocks = stage + at + batch * BATCH_SUB_BLOCKS * Q4_0::BYTES;
#pragma unroll
    for (int sub_block = 0; sub_block < BATCH_SUB_BLOCKS; ++sub_block) {
        sub_blocks[sub_block].scales[0] = low_half(load_pair(blocks + sub_block * Q4_0::BYTES)) * (1.0f / 16.0f);
        const u32 nibbles = word_after(reinterpret_cast<const u32*>(blocks), sub_block * Q4_0::BYTES + 2, t);
#pragma unroll
        for (int half = 0; half < 2; ++half) sub_blocks[sub_block].quants[half] = mask_and_flip(half ? nibbles : nibbles << 4, 0xf0f0f0f0u, 0x80808080u);
    }
}

template <>
constexpr bool HAS_FRAGMENT_READER<Q4_0> = true;
#endif
