// Unpacking GGUF blocks into the F16 operands of the matrix cores, in the order of `staged_rows.cuh`.
//
// A weight is rounded twice, in its scale and as a whole. Both are multiples of an F16 number, so neither loses a
// bit by being subnormal. A weight too large for F16 becomes infinite, and `Tile::store_overflows` mends its sums.
//
// FORMAT: a block format's number, or 255 for one that is an argument.
#pragma once
#include "formats/blocks.cuh"
#include "ops/matmul/prologue/packed_rows.cuh"

constexpr int STEP_RUNS = STEP / SUB_BLOCK;
// A slice takes this many products of 16 inputs.
constexpr int SLICE_PRODUCTS = 4;

// For each product of a slice: the even values of the lane's two rows, and then their odd ones.
using SliceOperands = u32[SLICE_PRODUCTS][4];

// MXFP4's scales have the range of F32. So a chain takes those of each row relative to the largest in its first step.
struct ChainExponents {
    static constexpr u32 ARE_SET = 1 << 16;
    // A byte for each of the lane's two rows.
    u32 bits = 0;

    // Turns the exponents of a step's runs into their F16 scales.
    GYRE_INLINE void relate(u32 (&runs)[2][2]) {
        if (!bits) {
            bits = ARE_SET;
#pragma unroll
            for (int r = 0; r < 2; ++r) bits |= u32(lane_max(float(max(runs[r][0], runs[r][1])), 4)) << 8 * r;
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const float scale = __int_as_float(min(max(127 + int(runs[i / 2][i % 2]) - int(u8(bits >> i / 2 * 8)), 0), 254) << 23);
            runs[i / 2][i % 2] = ptx::pack_pair<false>(scale, scale);
        }
    }

    template <int Count>
    GYRE_INLINE void restore(float (&sums)[Count]) const {
        if (!bits) return;
        // Beyond 2^64, some sums could overflow and others not. NaN has the whole row redone.
        const auto scale_of = [](u32 exponent) { return exponent > 128 + 64 ? __uint_as_float(0x7fc00000) : MXFP4::scale_of(exponent); };
        const float scales[2] = {scale_of(u8(bits)), scale_of(u8(bits >> 8))};
#pragma unroll
        for (int i = 0; i < Count; ++i) sums[i] *= scales[i / 2 % 2];
    }
};

// A lane's 64 weights of a step, in each of its two rows.
struct StepWeights {
    // The F16 number 1024 has this high byte, and a code in its low byte adds itself to it.
    static constexpr u32 CODE_ORIGIN = 0x64006400;
    // A kernel for Q4_K alone leaves the quants of both runs as they are stored.
    static constexpr bool KEEPS_NIBBLES = FORMAT == 8;

    u32 quants[2][STEP_SLICES][SLICE_PRODUCTS];
    // For each of the lane's two runs, an F16 number for each of its slices.
    u32 scales[2][2];
    u32 offsets[2][2];
    u32 origin;

    // Decodes the 6-bit scales and minimums of Q4_K and Q5_K four at a time, in a third of the instructions.
    GYRE_INLINE void set_six_bit_scales(int r, int which, const u32 (&head)[4]) {
        const u32 t = threadIdx.x % 4, byte = t % 2 * 2 + which;
        const auto product = [&](u32 word, int nibble, u32 unit) {
            const u32 four = t < 2 ? byte_fields(word, 0, 6) : byte_fields(head[3], 4 * nibble, 4) | (word >> 2 & 0x30303030u);
            return ptx::fma_f16x2(ptx::sub_f16x2(__byte_perm(four, CODE_ORIGIN, 0x5050 + 0x101 * byte), CODE_ORIGIN), unit, 0);
        };
        scales[r][which] = product(head[1], 0, ptx::repeat_half(head[0], 0));
        offsets[r][which] = product(head[2], 1, ptx::repeat_half(head[0] ^ 0x80000000u, 1));
    }

    // A lane's two runs of Q6_K share their high bits, and one shift both aligns a word and picks the lane's fields.
    GYRE_INLINE void load_q6_k(int r, const u8* block) {
        const u32 t = threadIdx.x % 4, misalignment = u32(reinterpret_cast<unsigned long long>(block)) % 4, shift = 8 * misalignment + t % 2 * 4;
        u32 low[2 * SUB_BLOCK_WORDS + 1], high[SUB_BLOCK_WORDS + 1];
        load_words<2 * SUB_BLOCK_WORDS + 1>(low, block - misalignment + t / 2 * 64);
        load_words<SUB_BLOCK_WORDS + 1>(high, block - misalignment + 128 + t / 2 * 32);
#pragma unroll
        for (int i = 0; i < 2 * SUB_BLOCK_WORDS; ++i) {
            const u32 nibbles = __funnelshift_r(low[i], low[i + 1], shift);
            const u32 pairs = __funnelshift_r(high[i % SUB_BLOCK_WORDS], high[i % SUB_BLOCK_WORDS + 1], shift) << (i < SUB_BLOCK_WORDS ? 4 : 2);
            quants[r][i / 4][i % 4] = (nibbles & 0x0f0f0f0fu) | (pairs & 0x30303030u);
        }
        const u32 unit = ptx::repeat_half(load_pair(block + 208), 0);
#pragma unroll
        for (int which = 0; which < 2; ++which) {
            const u32 biased = __byte_perm(load_pair(block + 192 + 4 * t + 2 * which) ^ 0x8080, CODE_ORIGIN, 0x5150);
            scales[r][which] = ptx::fma_f16x2(ptx::sub_f16x2(biased, CODE_ORIGIN + 0x800080), unit, 0);
            offsets[r][which] = 0;
        }
        origin = CODE_ORIGIN + 0x200020;
    }

    // `rows` point at the step's first block. The step has `runs` runs, or more if it is not the last. With
    // `MayOverrun`, the bytes of a whole step can be read in any case.
    template <class Format, bool MayOverrun>
    GYRE_INLINE void load_as(const u8* const (&rows)[2], int runs, ChainExponents& exponents) {
        constexpr bool IS_SIGNED = Format::FEATURES & SIGNED_QUANTS, MAY_END = Format::SUB_BLOCKS < STEP_RUNS;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const int r = i / 2, first_slice = i % 2 * 2;
            const u32 own = threadIdx.x % 4 * 2 + i % 2;
            const bool exists = !MAY_END || int(own) < runs;
            const u32 run = MayOverrun || exists ? own : 0;
            StoredSubBlock stored;
            load_row_sub_block<Format>(stored, rows[r], run);
            SubBlock decoded{};
            Format::decode(decoded, stored, run % Format::SUB_BLOCKS);
#pragma unroll
            for (int word = 0; word < SUB_BLOCK_WORDS; ++word) {
                const u32 bytes = decoded.quants[word] ^ (IS_SIGNED ? 0x80808080u : 0);
                quants[r][first_slice + word / 4][word % 4] = KEEPS_NIBBLES ? stored.low[word] : bytes;
            }
            if constexpr (Format::BYTES == Q4_K::BYTES || Format::BYTES == Q5_K::BYTES) {
                set_six_bit_scales(r, i % 2, stored.head);
            } else if constexpr (Format::BYTES == MXFP4::BYTES) {
                scales[r][i % 2] = exists ? MXFP4::exponent(stored) : 0, offsets[r][i % 2] = 0;
            } else {
                const auto narrow = [&](const float (&values)[2]) { return exists ? ptx::pack_pair<false>(values[0], values[1]) : 0; };
                scales[r][i % 2] = narrow(decoded.scales);
                offsets[r][i % 2] = Format::FEATURES & HAS_OFFSETS ? narrow(decoded.offsets) : 0;
            }
            origin = CODE_ORIGIN + 0x10001 * (IS_SIGNED ? 128 : decoded.zero_point);
        }
        if constexpr (Format::BYTES == MXFP4::BYTES) exponents.relate(scales);
    }

    template <bool MayOverrun>
    GYRE_INLINE void load(int format, const u8* const (&rows)[2], int runs, ChainExponents& exponents) {
#define GYRE_CASE(number, Format)                                                                        \
    case number:                                                                                         \
        if constexpr (FORMAT != number && FORMAT != 255) __builtin_unreachable();                        \
        else if constexpr (Format::BYTES == Q6_K::BYTES) load_q6_k(0, rows[0]), load_q6_k(1, rows[1]); \
        else load_as<Format, MayOverrun>(rows, runs, exponents);                                         \
        break;
        switch (FORMAT == 255 ? format : FORMAT) {
            GYRE_BLOCK_FORMATS(GYRE_CASE)
        default: __builtin_unreachable();
        }
#undef GYRE_CASE
        // This adds zero. An instruction takes one constant, and if the origin were one, each use would load its selector.
        origin += format >> 8;
    }

    // The even or the odd quants of a word, less their zero point, as F16 numbers.
    GYRE_INLINE u32 code_pair(int r, int slice, int word, int is_odd) const {
        if constexpr (KEEPS_NIBBLES) {
            // In the F16 number 64, a high nibble counts in ones.
            const u32 base = slice < 2 ? CODE_ORIGIN : 0x54005400;
            return ptx::sub_f16x2(ptx::mask_and_flip(quants[r][slice][word] >> 8 * is_odd, slice < 2 ? 0x000f000f : 0x00f000f0, base), base);
        }
        return ptx::sub_f16x2(__byte_perm(quants[r][slice][word], origin, is_odd ? 0x5351 : 0x5250), origin);
    }

    GYRE_INLINE void unpack(SliceOperands& operands, int slice) const {
#pragma unroll
        for (int i = 0; i < 4 * SLICE_PRODUCTS; ++i) {
            const int r = i % 2;
            const u32 scale = ptx::repeat_half(scales[r][slice / 2], slice % 2), offset = ptx::repeat_half(offsets[r][slice / 2], slice % 2);
            operands[i / 4][i % 4] = ptx::fma_f16x2(code_pair(r, slice, i / 4, i % 4 / 2), scale, offset);
        }
    }
};
