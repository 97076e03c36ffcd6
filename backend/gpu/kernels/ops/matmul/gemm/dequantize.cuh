// Dequantizes GGUF blocks into F16 A fragments, in the K order of `packed_rows.cuh`.
//
// A weight is rounded twice, in its scale and as a whole. Both are multiples of an F16 number, so neither loses a bit
// by being subnormal. A weight too large for F16 becomes infinite, and `store_overflows` recomputes its results.
#pragma once
#include "arch/mma.cuh"
#include "formats/dispatch.cuh"
#include "formats/fp8.cuh"
#include "formats/mxfp4.cuh"
#include "formats/q5_k.cuh"
#include "formats/q6_k.cuh"
#include "ops/matmul/prologue/packed_rows.cuh"

// A lane dequantizes two quarters of a row's K tile. With four lanes to a row they are the same quarter of two rows, and
// with two they are neighbours in one row. Either way they are called its two rows here.
constexpr bool HAS_TWO_ROWS = MmaLayout::ROW_LANES == 4;

GYRE_INLINE u32 quarter_of(int r) {
    const u32 own = threadIdx.x / MmaLayout::ROW_LANE_STEP % MmaLayout::ROW_LANES;
    return HAS_TWO_ROWS ? own : 2 * own + r;
}

// The MMAs along one K subtile, if each takes 16 values.
constexpr int SUBTILE_MMAS = K_TILE / K_SUBTILES / 16;

// For each four values of a quarter's K subtile: the even ones of the lane's two rows, and then their odd ones. That is an A
// fragment of mma.sync and of wgmma.
using SubtileFragments = u32[SUBTILE_MMAS][4];

// MXFP4's scales have the range of F32, which F16 cannot hold. So within a promotion interval, each row's scales are
// taken relative to the largest in the interval's first K tile.
struct IntervalExponents {
    static constexpr u32 ARE_SET = 1 << 16;
    // A byte for each of the lane's two rows.
    u32 bits = 0;

    // Turns the exponents of a K tile's sub-blocks into their F16 scales.
    GYRE_INLINE void relate(u32 (&sub_blocks)[2][2]) {
        if (!bits) {
            bits = ARE_SET;
#pragma unroll
            for (int r = 0; r < 2; ++r) {
                float largest = max(sub_blocks[r][0], sub_blocks[r][1]);
                if (!HAS_TWO_ROWS) largest = fmaxf(largest, max(sub_blocks[1 - r][0], sub_blocks[1 - r][1]));
#pragma unroll
                for (int mask = MmaLayout::ROW_LANES / 2; mask > 0; mask /= 2) largest = fmaxf(largest, shuffle_xor(largest, mask * MmaLayout::ROW_LANE_STEP));
                bits |= u32(largest) << 8 * r;
            }
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const float scale = __int_as_float(min(max(127 + int(sub_blocks[i / 2][i % 2]) - int(u8(bits >> i / 2 * 8)), 0), 254) << 23);
            sub_blocks[i / 2][i % 2] = pack_pair<false>(scale, scale);
        }
    }

    template <int Count>
    GYRE_INLINE void restore(float (&acc)[Count]) const {
        if (!bits) return;
        // Beyond 2^64, some accumulators could overflow and others not. NaN has the whole row recomputed.
        const auto scale_of = [](u32 exponent) { return exponent > 128 + 64 ? __uint_as_float(0x7fc00000) : MXFP4::scale_of(exponent); };
        const float scales[2] = {scale_of(u8(bits)), scale_of(u8(bits >> 8))};
#pragma unroll
        for (int i = 0; i < Count; ++i) acc[i] *= scales[MmaLayout::LANE_ROWS == 2 ? MmaLayout::row_of(i) : 2 * i / Count];
    }
};

// A lane's 64 weights of a K tile, in each of its two rows. `Only` is their format, or 0 if it may be any of the kernel's.
template <int Only>
struct KTileWeights {
    // A mainloop for Q4_K alone leaves the quants of both sub-blocks as they are stored.
    static constexpr bool KEEPS_NIBBLES = Only == FORMAT_Q4_K;
    // One for a format of 4-bit floats alone moves their fields into those of an F16, with no table.
    static constexpr bool HAS_FP4 = Only == FORMAT_MXFP4 || Only == FORMAT_NVFP4;

    u32 quants[2][K_SUBTILES][SUBTILE_MMAS];
    // For each of the lane's two sub-blocks, an F16 number for each of its K subtiles.
    u32 scales[2][2];
    u32 offsets[2][2];
    u32 origin;

    GYRE_INLINE void load_q6_k(int r, const u8* block) {
        load_q6_k_for_f16(quants[r], scales[r], block, quarter_of(r));
        offsets[r][0] = offsets[r][1] = 0, origin = QUANT_ORIGIN + 0x200020;
    }

    // `rows` point at the K tile's first block, from which the rows have `sub_blocks` left. With `MayOverrun`, a whole
    // K tile's bytes can be read even past the end of a row.
    template <class Format, bool MayOverrun>
    GYRE_INLINE void load_as(const u8* const (&rows)[2], int sub_blocks, IntervalExponents& exponents) {
        constexpr bool IS_SIGNED = Format::FEATURES & SIGNED_QUANTS, MAY_END = Format::SUB_BLOCKS < K_TILE_SUB_BLOCKS;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const int r = i / 2, first_subtile = i % 2 * 2;
            const u32 own = quarter_of(r) * 2 + i % 2;
            const bool exists = !MAY_END || int(own) < sub_blocks;
            const u32 sub_block = MayOverrun || exists ? own : 0;
            StoredSubBlock stored;
            load_row_sub_block<Format>(stored, rows[r], sub_block);
            SubBlock decoded{};
            decoded.flips = 0x80808080u;
            Format::decode(decoded, stored, sub_block % Format::SUB_BLOCKS);
#pragma unroll
            for (int word = 0; word < SUB_BLOCK_WORDS; ++word) {
                u32 bytes = decoded.quants[word] ^ (IS_SIGNED && !(Format::FEATURES & APPLIES_FLIPS) ? decoded.flips : 0);
                if constexpr (Only == FORMAT_MXFP4) bytes = MXFP4::f16_bytes(stored.covered(stored.low, 1 + word % 4 * 4), word / 4);
                if constexpr (Only == FORMAT_NVFP4) bytes = MXFP4::f16_bytes(stored.low[word / 4 * 2 + word % 2], word / 2 % 2);
                quants[r][first_subtile + word / 4][word % 4] = KEEPS_NIBBLES ? stored.low[word] : bytes;
            }
            if constexpr (IS_SAME<Format, Q4_K> || IS_SAME<Format, Q5_K>) {
                six_bit_scales_to_f16(scales[r][i % 2], offsets[r][i % 2], i % 2, stored.head, quarter_of(r));
            } else if constexpr (IS_SAME<Format, MXFP4>) {
                scales[r][i % 2] = exists ? MXFP4::exponent(stored) : 0, offsets[r][i % 2] = 0;
            } else {
                const auto downcast = [&](const float (&values)[2]) { return exists ? pack_pair<false>(values[0], values[1]) : 0; };
                scales[r][i % 2] = downcast(decoded.scales);
                offsets[r][i % 2] = Format::FEATURES & HAS_OFFSETS ? downcast(decoded.offsets) : 0;
            }
            origin = QUANT_ORIGIN + 0x10001 * (IS_SIGNED ? 128 : decoded.zero_point);
        }
        if constexpr (IS_SAME<Format, MXFP4>) exponents.relate(scales);
    }

    template <bool MayOverrun>
    GYRE_INLINE void load(int format, const u8* const (&rows)[2], int sub_blocks, IntervalExponents& exponents) {
#define GYRE_CASE(Format)                                                                  \
    case FORMAT_##Format:                                                                  \
        if constexpr (IS_SAME<Format, Q6_K>) load_q6_k(0, rows[0]), load_q6_k(1, rows[1]); \
        else load_as<Format, MayOverrun>(rows, sub_blocks, exponents);                     \
        break;
        switch (Only ? Only : format) {
            GYRE_BLOCK_FORMATS(GYRE_CASE)
        default: __builtin_unreachable();
        }
#undef GYRE_CASE
        // This adds zero. An instruction takes one constant, and if the origin were one, each use would load its selector.
        origin += format >> 8;
    }

    // The even or the odd quants of a word, less their zero point, as F16 numbers.
    GYRE_INLINE u32 quant_pair(int r, int subtile, int word, int is_odd) const {
        if constexpr (Only == FORMAT_F8_E4M3) return widen_e4m3_pair(__byte_perm(quants[r][subtile][word], 0, 0x3120) >> 16 * is_odd);
        if constexpr (Only == FORMAT_F8_E5M2) return quants[r][subtile][word] << (is_odd ? 0 : 8) & 0xff00ff00u;
        // Times 2^15, they are the doubled values.
        if constexpr (HAS_FP4) return fma_f16x2(quants[r][subtile][word] << (is_odd ? 0 : 8) & MXFP4::F16_FIELDS, 0x78007800u, 0x80008000u);
        if constexpr (KEEPS_NIBBLES) {
            // In the F16 number 64, a high nibble counts in ones. Both sub-blocks have the same words, and share their shifts.
            const u32 base = subtile < 2 ? QUANT_ORIGIN : 0x54005400;
            return sub_f16x2(mask_and_flip(quants[r][subtile % 2][word] >> 8 * is_odd, subtile < 2 ? 0x000f000f : 0x00f000f0, base), base);
        }
        return sub_f16x2(__byte_perm(quants[r][subtile][word], origin, is_odd ? 0x5351 : 0x5250), origin);
    }

    GYRE_INLINE void unpack(SubtileFragments& operands, int subtile) const {
#pragma unroll
        for (int i = 0; i < 4 * SUBTILE_MMAS; ++i) {
            const int r = i % 2;
            const u32 scale = repeat_half(scales[r][subtile / 2], subtile % 2), offset = repeat_half(offsets[r][subtile / 2], subtile % 2);
            operands[i / 4][i % 4] = fma_f16x2(quant_pair(r, subtile, i / 4, i % 4 / 2), scale, offset);
        }
    }
};
