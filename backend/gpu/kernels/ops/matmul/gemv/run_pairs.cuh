// A lane's share of a slab of block weights in shared memory: two runs of one row. Four lanes share the slab.
#pragma once
#include "formats/blocks.cuh"

// `unit` times byte `byte` of `bytes` less `zero`, with no conversion: 2^23 takes the byte as its last bits. It is exact
// for a unit that was an F16.
GYRE_INLINE float times_byte(float unit, u32 bytes, int byte, float zero = 0.0f) {
    const float raised = __uint_as_float(__byte_perm(bytes, 0x4b000000u, 0x7650 + byte));
    return zero == 0.0f ? fmaf(raised, unit, -8388608.0f * unit) : (raised - (8388608.0f + zero)) * unit;
}

// Any format, through its own `load` and `decode`.
template <class Format>
struct RunPair {
    static constexpr u32 FEATURES = Format::FEATURES;
    // From the first run to the second.
    static constexpr int STEP = 1;

    // Counted from the start of a chunk. One that has eight slabs may deal out their runs in any way.
    static GYRE_INLINE u32 first_run(u32 slab, u32 lane, bool /*has_eight*/) { return 8 * slab + 2 * lane; }

    // The row starts `row` bytes into `stage`, which is aligned.
    static GYRE_INLINE void read(SubBlock (&runs)[2], const u8* stage, u32 row, u32 first) {
#pragma unroll
        for (int second = 0; second < 2; ++second) {
            const u32 run = first / 2 * 2 + second;
            StoredSubBlock stored{};
            if constexpr (Format::SUB_BLOCKS == 1 && Format::BYTES % 2 == 0) {
                // A pair of these blocks is whole words, so the misalignment is known.
                stored.misalignment = second * Format::BYTES % 4;
                load_words<(Format::BYTES + 3) / 4>(stored.low, stage + (row + first * Format::BYTES) + second * Format::BYTES / 4 * 4);
            } else {
                load_row_sub_block<Format>(stored, stage + row, run);
            }
            Format::decode(runs[second], stored, run % Format::SUB_BLOCKS);
        }
    }
};

// Both runs lie in one plane, and their scales are neighbours.
template <class Format, int PlanesAt>
struct NibblePlanePair {
    static constexpr u32 FEATURES = Format::FEATURES;
    static constexpr int STEP = 1;

    static GYRE_INLINE u32 first_run(u32 slab, u32 lane, bool) { return 8 * slab + 2 * lane; }

    static GYRE_INLINE void read(SubBlock (&runs)[2], const u8* stage, u32 row, u32 first) {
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
            runs[second].set_scale(times_byte(low_half(head[0]), factors, second));
            runs[second].set_offset(times_byte(-high_half(head[0]), factors, 2 + second));
        }
#pragma unroll
        for (int i = 0; i < SUB_BLOCK_WORDS; ++i) runs[0].quants[i] = plane[i] & 0x0f0f0f0fu;
        if constexpr (PlanesAt == 16) {
            // Left in place with its top bit flipped, a high nibble is 16 * (code - 8).
#pragma unroll
            for (int i = 0; i < SUB_BLOCK_WORDS; ++i) runs[1].quants[i] = ptx::mask_and_flip(plane[i], 0xf0f0f0f0u, 0x80808080u);
            runs[1].set_offset(fmaf(runs[1].scales[0], 8.0f, runs[1].offsets[0]));
            runs[1].set_scale(runs[1].scales[0] * (1.0f / 16.0f));
        } else {
            u32 fifth[SUB_BLOCK_WORDS];
            load_wide<SUB_BLOCK_WORDS>(fifth, stage + block + 16);
#pragma unroll
            for (int i = 0; i < SUB_BLOCK_WORDS; ++i) {
                const u32 bits = fifth[i] >> first % 8;
                runs[0].quants[i] |= bits << 4 & 0x10101010u;
                runs[1].quants[i] = (plane[i] >> 4 & 0x0f0f0f0fu) | (bits << 3 & 0x10101010u);
            }
        }
    }
};

template <>
struct RunPair<Q4_K> : NibblePlanePair<Q4_K, 16> {};
template <>
struct RunPair<Q5_K> : NibblePlanePair<Q5_K, 48> {};

// The two runs that share their planes.
template <>
struct RunPair<Q6_K> {
    static constexpr u32 FEATURES = Q6_K::FEATURES;
    static constexpr int STEP = 2;

    // Within one block, the four lanes' words would fall in one bank. In every other block of eight they do not.
    static GYRE_INLINE u32 first_run(u32 slab, u32 lane, bool has_eight) {
        const u32 block = has_eight ? 2 * lane + slab / 4 : slab, pair = has_eight ? slab % 4 : lane;
        return 8 * block + pair / 2 * 4 + pair % 2;
    }

    static GYRE_INLINE void read(SubBlock (&runs)[2], const u8* stage, u32 row, u32 first) {
        const u32 block = row + first / 8 * Q6_K::BYTES, misalignment = block % 4, half = first / 4 % 2, odd = first % 2;
        u32 low[SUB_BLOCK_WORDS + 1], high[SUB_BLOCK_WORDS + 1];
        load_words<SUB_BLOCK_WORDS + 1>(low, stage + (block - misalignment + 64 * half + 32 * odd));
        load_words<SUB_BLOCK_WORDS + 1>(high, stage + (block - misalignment + 32 * half) + 128);
#pragma unroll
        for (int i = 0; i < SUB_BLOCK_WORDS; ++i) {
            const u32 nibbles = __funnelshift_r(low[i], low[i + 1], 8 * misalignment), tops = __funnelshift_r(high[i], high[i + 1], 8 * misalignment + 2 * odd);
            runs[0].quants[i] = (nibbles & 0x0f0f0f0fu) | (tops << 4 & 0x30303030u);
            runs[1].quants[i] = (nibbles >> 4 & 0x0f0f0f0fu) | (tops & 0x30303030u);
        }
        const float unit = low_half(load_pair(stage + block + 208));
#pragma unroll
        for (int second = 0; second < 2; ++second) {
            const u32 scales = load_pair(stage + (block + first % 8 * 2) + 192 + 2 * STEP * second) ^ 0x8080;
            runs[second].zero_point = 32;
#pragma unroll
            for (int part = 0; part < 2; ++part) runs[second].scales[part] = times_byte(unit, scales, part, 128.0f);
        }
    }
};
