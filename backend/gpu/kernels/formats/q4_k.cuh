// The F16 super-block scales of the scales and the minimums; 12 bytes with six bits of both for each sub-block; and four planes, each
// with two sub-blocks of nibbles.
#pragma once
#include "formats/block.cuh"

struct Q4_K : Block<144, 8, HAS_OFFSETS> {
    static GYRE_INLINE void load(StoredSubBlock& s, const u8* block, int sub_block) {
        load_wide<4>(s.head, block);
        load_wide<SUB_BLOCK_WORDS>(s.low, block + 16 + sub_block / 2 * 32);
    }
    static GYRE_INLINE void decode(SubBlock& out, const StoredSubBlock& s, int sub_block) {
        // The last four sub-blocks have their low bits in the third word, and their high bits above the first four's.
        const auto six_bits = [&](u32 word, int nibble) {
            const u32 first = word >> sub_block % 4 * 8, last = s.head[3] >> (sub_block % 4 * 8 + 4 * nibble);
            // AMD's compiler would make branches of a choice between these expressions.
            const u32 early = first & 63, late = (last & 15) | (first >> 2 & 48);
            return float(sub_block < 4 ? early : late);
        };
        out.set_scale(low_half(s.head[0]) * six_bits(s.head[1], 0));
        out.set_offset(-(high_half(s.head[0]) * six_bits(s.head[2], 1)));
#pragma unroll
        for (int i = 0; i < SUB_BLOCK_WORDS; ++i) out.quants[i] = byte_fields(s.low[i], sub_block % 2 * 4, 4);
    }
};

#if GYRE_MMA
// Both sub-blocks lie in one plane, and their scales are neighbours.
template <class Format, int PlanesAt>
struct NibblePlanePair {
    static constexpr u32 FEATURES = Format::FEATURES;
    static constexpr int STEP = 1;

    static GYRE_INLINE u32 first_sub_block(u32 warp_k, u32 lane, bool) { return 8 * warp_k + 2 * lane; }

    static GYRE_INLINE void read(SubBlock (&sub_blocks)[2], const u8* stage, u32 row, u32 first) {
        const u32 block = row + first / 8 * Format::BYTES;
        u32 head[4], plane[SUB_BLOCK_WORDS];
        load_wide<4>(head, stage + block);
        load_wide<SUB_BLOCK_WORDS>(plane, stage + (block + first % 8 * 16) + PlanesAt);
        // Two scales and then two minimums, a byte each.
        const u32 pick = first & 2 ? 0x7632 : 0x5410;
        const u32 early = __byte_perm(head[1], head[2], pick), late = __byte_perm(head[3], head[3] >> 4, pick);
        const u32 factors = first & 4 ? (late & 0x0f0f0f0fu) | (early >> 2 & 0x30303030u) : early & 0x3f3f3f3fu;
#pragma unroll
        for (int second = 0; second < 2; ++second) {
            sub_blocks[second].set_scale(times_byte(low_half(head[0]), factors, second));
            sub_blocks[second].set_offset(times_byte(-high_half(head[0]), factors, 2 + second));
        }
#pragma unroll
        for (int i = 0; i < SUB_BLOCK_WORDS; ++i) sub_blocks[0].quants[i] = plane[i] & 0x0f0f0f0fu;
        if constexpr (PlanesAt == 16) {
            // Left in place with its top bit flipped, a high nibble is 16 * (quant - 8).
#pragma unroll
            for (int i = 0; i < SUB_BLOCK_WORDS; ++i) sub_blocks[1].quants[i] = mask_and_flip(plane[i], 0xf0f0f0f0u, 0x80808080u);
            sub_blocks[1].set_offset(fmaf(sub_blocks[1].scales[0], 8.0f, sub_blocks[1].offsets[0]));
            sub_blocks[1].set_scale(sub_blocks[1].scales[0] * (1.0f / 16.0f));
        } else {
            u32 fifth[SUB_BLOCK_WORDS];
            load_wide<SUB_BLOCK_WORDS>(fifth, stage + block + 16);
#pragma unroll
            for (int i = 0; i < SUB_BLOCK_WORDS; ++i) {
                const u32 bits = fifth[i] >> first % 8;
                sub_blocks[0].quants[i] |= bits << 4 & 0x10101010u;
                sub_blocks[1].quants[i] = (plane[i] >> 4 & 0x0f0f0f0fu) | (bits << 3 & 0x10101010u);
            }
        }
    }
};

template <>
struct SubBlockPair<Q4_K> : NibblePlanePair<Q4_K, 16> {};

// The scales, or with `which` the minimums, of a batch of sub-blocks, a byte each.
GYRE_INLINE u32 six_bit_fields(const u32 (&head)[4], int which, int batch) {
    return pick_bits(0x0f0f0f0fu, batch ? head[3] >> 4 * which : head[1 + which], head[1 + which] >> 2 * batch) & 0x3f3f3f3fu;
}

template <int PlanesAt>
GYRE_INLINE void read_nibble_planes(SubBlockFragment (&sub_blocks)[BATCH_SUB_BLOCKS], const u8* block, int batch, u32 t) {
    u32 head[4];
    load_wide<4>(head, block);
    const u32 scales = six_bit_fields(head, 0, batch), minimums = six_bit_fields(head, 1, batch);
    const u32* const words = reinterpret_cast<const u32*>(block);
#pragma unroll
    for (int sub_block = 0; sub_block < BATCH_SUB_BLOCKS; ++sub_block) {
        sub_blocks[sub_block].scales[0] = times_byte(low_half(head[0]), scales, sub_block);
        sub_blocks[sub_block].offset = times_byte(-high_half(head[0]), minimums, sub_block);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            sub_blocks[sub_block].quants[half] = byte_fields(word_after(words + 16 * batch, PlanesAt + sub_block / 2 * 32 + 16 * half, t), sub_block % 2 * 4, 4);
            if (PlanesAt > 16) sub_blocks[sub_block].quants[half] |= byte_fields(word_after(words, 16 + 16 * half, t), BATCH_SUB_BLOCKS * batch + sub_block, 1) << 4;
        }
    }
}

template <>
GYRE_INLINE void read_fragments<Q4_K>(SubBlockFragment (&sub_blocks)[BATCH_SUB_BLOCKS], const u8* stage, u32 at, int batch, u32 t, float) {
    read_nibble_planes<16>(sub_blocks, stage + at, batch, t);
}

template <>
constexpr bool HAS_FRAGMENT_READER<Q4_K> = true;

template <>
GYRE_INLINE FactoredOffset read_offset<Q4_K>(const u8* stage, u32 at, int batch, u32 t) {
    u32 head[4];
    load_wide<4>(head, stage + at);
    return {-high_half(head[0]), sub_f16x2(__byte_perm(six_bit_fields(head, 1, batch), QUANT_ORIGIN, 0x5050 + 0x101 * t), QUANT_ORIGIN)};
}

// Decodes the 6-bit scales and minimums of Q4_K and Q5_K to F16 for the GEMM, four at a time and in a third of the instructions.
// These are of sub-block `2 * t + which`.
GYRE_INLINE void six_bit_scales_to_f16(u32& scale, u32& offset, int which, const u32 (&head)[4], u32 t) {
    const u32 byte = t % 2 * 2 + which;
    const auto scaled = [&](u32 word, int nibble, u32 super_scale) {
        const u32 early = byte_fields(word, 0, 6), late = byte_fields(head[3], 4 * nibble, 4) | (word >> 2 & 0x30303030u), four = t < 2 ? early : late;
        return fma_f16x2(sub_f16x2(__byte_perm(four, QUANT_ORIGIN, 0x5050 + 0x101 * byte), QUANT_ORIGIN), super_scale, 0);
    };
    scale = scaled(head[1], 0, repeat_half(head[0], 0));
    offset = scaled(head[2], 1, repeat_half(head[0] ^ 0x80000000u, 1));
}
#endif
