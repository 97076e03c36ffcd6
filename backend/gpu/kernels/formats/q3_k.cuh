// A plane with the third bits of all sub-blocks; two planes of low bits; the low four and the high two bits of each half
// sub-block's scale; and their F16 super-block scale.
#pragma once
#include "formats/block.cuh"

struct Q3_K : Block<110, 8, HAS_HALF_SCALES, 4> {
    static GYRE_INLINE void load(StoredSubBlock& s, const u8* block, int sub_block) {
        s.cover<9>(s.high, block);
        s.cover<9>(s.low, block + 32 + sub_block / 4 * 32);
        s.head[0] = load_pair(block + 108);
        s.head[1] = load_pair(block + 96 + sub_block % 4 * 2);
        s.head[2] = load_pair(block + 104 + sub_block % 2 * 2);
    }
    static GYRE_INLINE void decode(SubBlock& out, const StoredSubBlock& s, int sub_block) {
        const u32 scales = byte_fields(s.head[1], sub_block / 4 * 4, 4) | byte_fields(s.head[2], sub_block / 2 * 2, 2) << 4;
#pragma unroll
        for (int h = 0; h < 2; ++h) out.scales[h] = low_half(s.head[0]) * float(int(u8(scales >> 8 * h)) - 32);
        out.zero_point = 4;
#pragma unroll
        for (int i = 0; i < SUB_BLOCK_WORDS; ++i) {
            out.quants[i] = byte_fields(s.covered(s.low, 4 * i), sub_block % 4 * 2, 2) | byte_fields(s.covered(s.high, 4 * i), sub_block, 1) << 2;
        }
    }
};

#if GYRE_MMA
// At the top of a byte and with their top bit flipped, three bits are 32 * (quant - 4).
template <>
GYRE_INLINE void read_fragments<Q3_K>(SubBlockFragment (&sub_blocks)[BATCH_SUB_BLOCKS], const u8* stage, u32 at, int batch, u32 t, float factor) {
    const UnalignedWords words(stage, at);
    const float super_scale = low_half(load_pair(stage + at + 108)) * (factor / 32.0f);
#pragma unroll
    for (int sub_block = 0; sub_block < BATCH_SUB_BLOCKS; ++sub_block) {
        const u32 tops = words.at(104, 0) >> 4 * batch << (4 - sub_block / 2 * 2);
        const u32 scales = pick_bits(0x0f0f0f0fu, words.at(96 + sub_block / 2 * 4, 0) >> 4 * batch, tops) & 0x3f3f3f3fu;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            sub_blocks[sub_block].scales[half] = times_byte(super_scale, scales, sub_block % 2 * 2 + half, 32.0f);
            const u32 pairs = words.at(32 + 16 * half, 8 * batch + t), thirds = words.at(16 * half, t) << (7 - sub_block - BATCH_SUB_BLOCKS * batch);
            const u32 low = sub_block == 3 ? pairs >> 1 : pairs << (5 - 2 * sub_block);
            sub_blocks[sub_block].quants[half] = mask_and_flip(low, 0x60606060u, ~thirds & 0x80808080u);
        }
    }
}

template <>
constexpr bool HAS_FRAGMENT_READER<Q3_K> = true;
#endif
