// Four planes of nibbles, where sub-blocks 0 and 2 share one, as do 1 and 3; two planes of high bits; a signed scale for
// each half sub-block; and their F16 super-block scale.
#pragma once
#include "formats/block.cuh"

struct Q6_K : Block<210, 8, HAS_HALF_SCALES, 32> {
    static GYRE_INLINE void load(StoredSubBlock& s, const u8* block, int sub_block) {
        s.cover<9>(s.low, block + sub_block / 4 * 64 + sub_block % 2 * 32);
        s.cover<9>(s.high, block + 128 + sub_block / 4 * 32);
        s.head[0] = load_pair(block + 208);
        s.head[1] = load_pair(block + 192 + 2 * sub_block);
    }
    static GYRE_INLINE void decode(SubBlock& out, const StoredSubBlock& s, int sub_block) {
#pragma unroll
        for (int h = 0; h < 2; ++h) out.scales[h] = low_half(s.head[0]) * float(i8(s.head[1] >> 8 * h));
        out.zero_point = 32;
#pragma unroll
        for (int i = 0; i < SUB_BLOCK_WORDS; ++i) {
            out.quants[i] = byte_fields(s.covered(s.low, 4 * i), (sub_block & 2) * 2, 4) | byte_fields(s.covered(s.high, 4 * i), sub_block % 4 * 2, 2) << 4;
        }
    }
};

#if GYRE_MMA
// The two sub-blocks that share their planes.
template <>
struct SubBlockPair<Q6_K> {
    static constexpr u32 FEATURES = Q6_K::FEATURES;
    static constexpr int STEP = 2;

    // Within one block, the four lanes' words would fall in one bank. In every other block of eight they do not.
    static GYRE_INLINE u32 first_sub_block(u32 warp_k, u32 lane, bool has_eight) {
        const u32 block = has_eight ? 2 * lane + warp_k / 4 : warp_k, pair = has_eight ? warp_k % 4 : lane;
        return 8 * block + pair / 2 * 4 + pair % 2;
    }

    static GYRE_INLINE void read(SubBlock (&sub_blocks)[2], const u8* stage, u32 row, u32 first) {
        const u32 block = row + first / 8 * Q6_K::BYTES, misalignment = block % 4, half = first / 4 % 2, odd = first % 2;
        u32 low[SUB_BLOCK_WORDS + 1], high[SUB_BLOCK_WORDS + 1];
        load_words<SUB_BLOCK_WORDS + 1>(low, stage + (block - misalignment + 64 * half + 32 * odd));
        load_words<SUB_BLOCK_WORDS + 1>(high, stage + (block - misalignment + 32 * half) + 128);
#pragma unroll
        for (int i = 0; i < SUB_BLOCK_WORDS; ++i) {
            const u32 nibbles = __funnelshift_r(low[i], low[i + 1], 8 * misalignment), tops = __funnelshift_r(high[i], high[i + 1], 8 * misalignment + 2 * odd);
            sub_blocks[0].quants[i] = (nibbles & 0x0f0f0f0fu) | (tops << 4 & 0x30303030u);
            sub_blocks[1].quants[i] = (nibbles >> 4 & 0x0f0f0f0fu) | (tops & 0x30303030u);
        }
        const float super_scale = low_half(load_pair(stage + block + 208));
#pragma unroll
        for (int second = 0; second < 2; ++second) {
            const u32 scales = load_pair(stage + (block + first % 8 * 2) + 192 + 2 * STEP * second) ^ 0x8080;
            sub_blocks[second].zero_point = 32;
#pragma unroll
            for (int part = 0; part < 2; ++part) sub_blocks[second].scales[part] = times_byte(super_scale, scales, part, 128.0f);
        }
    }
};

// At the top of a byte and with their top bit flipped, six bits are 4 * (quant - 32).
template <>
GYRE_INLINE void read_fragments<Q6_K>(SubBlockFragment (&sub_blocks)[BATCH_SUB_BLOCKS], const u8* stage, u32 at, int batch, u32 t, float factor) {
    const UnalignedWords words(stage, at);
    const float super_scale = low_half(load_pair(stage + at + 208)) * (0.25f * factor);
#pragma unroll
    for (int sub_block = 0; sub_block < BATCH_SUB_BLOCKS; ++sub_block) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            sub_blocks[sub_block].scales[half] = times_byte(super_scale, words.at(192 + sub_block / 2 * 4, 2 * batch) ^ 0x80808080u, sub_block % 2 * 2 + half, 128.0f);
            const u32 nibbles = words.at(sub_block % 2 * 32 + 16 * half, 16 * batch + t), tops = words.at(128 + 16 * half, 8 * batch + t);
            const u32 low = sub_block & 2 ? nibbles >> 2 : nibbles << 2;
            sub_blocks[sub_block].quants[half] = mask_and_flip(low, 0x3c3c3c3cu, mask_and_flip(tops << (6 - 2 * sub_block), 0xc0c0c0c0u, 0x80808080u));
        }
    }
}

template <>
constexpr bool HAS_FRAGMENT_READER<Q6_K> = true;

// For the GEMM. The two sub-blocks of quarter `t` share their high bits, and one shift both aligns a word and picks the lane's
// fields.
GYRE_INLINE void load_q6_k_for_f16(u32 (&quants)[4][4], u32 (&scales)[2], const u8* block, u32 t) {
    const u32 misalignment = u32(reinterpret_cast<unsigned long long>(block)) % 4, shift = 8 * misalignment + t % 2 * 4;
    u32 low[2 * SUB_BLOCK_WORDS + 1], high[SUB_BLOCK_WORDS + 1];
    load_words<2 * SUB_BLOCK_WORDS + 1>(low, block - misalignment + t / 2 * 64);
    load_words<SUB_BLOCK_WORDS + 1>(high, block - misalignment + 128 + t / 2 * 32);
#pragma unroll
    for (int i = 0; i < 2 * SUB_BLOCK_WORDS; ++i) {
        const u32 nibbles = __funnelshift_r(low[i], low[i + 1], shift);
        const u32 pairs = __funnelshift_r(high[i % SUB_BLOCK_WORDS], high[i % SUB_BLOCK_WORDS + 1], shift) << (i < SUB_BLOCK_WORDS ? 4 : 2);
        quants[i / 4][i % 4] = (nibbles & 0x0f0f0f0fu) | (pairs & 0x30303030u);
    }
    const u32 super_scale = repeat_half(load_pair(block + 208), 0);
#pragma unroll
    for (int which = 0; which < 2; ++which) {
        const u32 biased = __byte_perm(load_pair(block + 192 + 4 * t + 2 * which) ^ 0x8080, QUANT_ORIGIN, 0x5150);
        scales[which] = fma_f16x2(sub_f16x2(biased, QUANT_ORIGIN + 0x800080), super_scale, 0);
    }
}
#endif
