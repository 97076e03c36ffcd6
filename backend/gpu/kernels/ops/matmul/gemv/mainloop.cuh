// A warp's MMAs of 16 rows of weights by a few rows of activation blocks. The weights are the A operand. A lane reads
// row `g` of both halves of the MMA tile, and is number `t` of the four lanes that share those rows.
#pragma once
#include "arch/mma.cuh"
#include "formats/dispatch.cuh"
#include "formats/f8_e4m3.cuh"
#include "ops/matmul/gemv/schedule.cuh"

using Atom = Mma<Int8>;
static_assert(Atom::M == 2 * HALF_TILE && Atom::ROW_LANES == 4 && Atom::A_WORDS == 4, "the formats' readers make this A fragment");

// Where the operands of a warp K tile lie in shared memory. Those past the end of K may be read, and are left out.
struct WarpOperands {
    const u8* stage;
    // Offsets of the lane's rows.
    u32 rows[2];
    // The K tile's first activation block in the first row, and how many the row has from there on.
    const u8* act_blocks;
    u32 act_blocks_left;
    u32 warp_k;
};

// An integer accumulator that starts here has the bits of the float `ORIGIN` plus its value, so converting it is a
// subtraction.
constexpr int ORIGIN_BITS = 0x4b400000;
constexpr float ORIGIN = 12582912.0f;

#if FLOAT16_WEIGHTS || ROWS > 1

// An MMA's N is a group of eight rows of activations.
class WarpMma {
    static constexpr int GROUPS = (ROWS + Atom::N - 1) / Atom::N;
    const u32 g = Atom::first_row(threadIdx.x % WARP), t = threadIdx.x % Atom::ROW_LANES;
    // For each group, in the atom's layout.
    float acc[GROUPS][Atom::ACCS] = {};

    // The last row stands for those after it.
    static GYRE_INLINE const u8* act_block(const GemvMmaParams& p, const WarpOperands& at, u32 row, u32 offset) {
        return at.act_blocks + (at.warp_k * WARP_K_ACT_BLOCKS * ACT_BLOCK_BYTES + offset + (ROWS == 1 ? 0 : min(row, u32(p.rows - 1)) * p.act_pitch));
    }

public:
#if FLOAT16_WEIGHTS
    // A lane takes 16 consecutive values of an activation block, since any order of K gives the same dot product.
    template <class Type>
    GYRE_INLINE void add(const GemvMmaParams& p, const WarpOperands& at) {
        u32 weights[2][8];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            if constexpr (IS_SAME<Type, F8_E4M3>) F8_E4M3::load_f16(weights[half], at.stage + (at.rows[half] + at.warp_k * ACT_BLOCK + 16 * t));
            else load_wide<8>(weights[half], at.stage + (at.rows[half] + at.warp_k * ACT_VALUE_BYTES + 32 * t));
        }
#pragma unroll
        for (int group = 0; group < GROUPS; ++group) {
            if (group > 0 && Atom::N * group >= p.rows) break;
            u32 values[8];
            load_wide<8>(values, act_block(p, at, Atom::N * group + g, 32 * t));
            float dots[4] = {};
#pragma unroll
            for (int i = 0; i < 8; i += 2) {
                const u32 tile[4] = {weights[0][i], weights[1][i], weights[0][i + 1], weights[1][i + 1]};
                Mma<Float16<IS_SAME<Type, Float16<true>>>>::multiply(dots, tile, values + i);
            }
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const float scale = *reinterpret_cast<const float*>(act_block(p, at, Atom::N * group + Atom::first_column(t) + Atom::column_of(i), ACT_VALUE_BYTES));
                if (at.warp_k < at.act_blocks_left) acc[group][i] = fmaf(dots[i], scale, acc[group][i]);
            }
        }
    }
#else
    // K is a whole number of warp K tiles.
    template <class Format>
    GYRE_INLINE void add(const GemvMmaParams& p, const WarpOperands& at) {
        // With two scales for each sub-block, both batches would not fit the registers.
        constexpr int UNROLLED = Format::FEATURES & HAS_HALF_SCALES ? 1 : 2;
        if (at.warp_k * WARP_K_ACT_BLOCKS >= at.act_blocks_left) return;
#pragma unroll UNROLLED
        for (int batch = 0; batch < 2; ++batch) add_batch<Format>(p, at, batch);
    }

    template <class Format>
    GYRE_INLINE void add_batch(const GemvMmaParams& p, const WarpOperands& at, int batch) {
        constexpr int PARTS = Format::FEATURES & HAS_HALF_SCALES ? 2 : 1, WARP_K_BYTES = 2 * BATCH_SUB_BLOCKS / Format::SUB_BLOCKS * Format::BYTES;
        SubBlockFragment sub_blocks[2][BATCH_SUB_BLOCKS];
#pragma unroll
        for (int half = 0; half < 2; ++half) read_fragments<Format>(sub_blocks[half], at.stage, at.rows[half] + at.warp_k * WARP_K_BYTES, batch, t);
#pragma unroll
        for (int step = 0; step < 2 * GROUPS; ++step) {
            const int index = step / GROUPS, group = step % GROUPS, offset = (2 * batch + index) * ACT_BLOCK_BYTES;
            u32 quants[4];
            Atom::load_b_along_k(quants, threadIdx.x % WARP, [&](u32 row, u32 vector) { return act_block(p, at, Atom::N * group + row, 16 * vector) + offset; });
            ScaledTerms terms[2];
#pragma unroll
            for (int row = 0; row < 2; ++row) terms[row] = *reinterpret_cast<const ScaledTerms*>(act_block(p, at, Atom::N * group + Atom::first_column(t) + row, ACT_VALUE_BYTES) + offset);
#pragma unroll
            for (int mma = 0; mma < 2 * PARTS; ++mma) {
                const int second = mma / PARTS, part = mma % PARTS;
                const SubBlockFragment &upper = sub_blocks[0][2 * index + second], &lower = sub_blocks[1][2 * index + second];
                const u32 tile[4] = {upper.quants[0], lower.quants[0], upper.quants[1], lower.quants[1]};
                int dots[4] = {ORIGIN_BITS, ORIGIN_BITS, ORIGIN_BITS, ORIGIN_BITS};
                const u32 b[Atom::B_WORDS] = {part == 0 ? quants[2 * second] : 0, part == PARTS - 1 ? quants[2 * second + 1] : 0};
                Atom::multiply(dots, tile, b);
#pragma unroll
                for (int i = 0; i < 4; ++i) {
                    const SubBlockFragment& sub_block = Atom::row_of(i) == 0 ? upper : lower;
                    // A scale is short enough that its product with the origin is exact.
                    const float scaled = fmaf(__int_as_float(dots[i]), sub_block.scales[part], -ORIGIN * sub_block.scales[part]);
                    acc[group][i] = fmaf(scaled, terms[Atom::column_of(i)].sub_blocks[second].scale, acc[group][i]);
                    if (Format::FEATURES & HAS_OFFSETS) acc[group][i] = fmaf(sub_block.offset, terms[Atom::column_of(i)].sub_blocks[second].sum, acc[group][i]);
                }
            }
        }
    }
#endif

    // Moves the accumulators to `to[16 * row of activations + row of weights]`.
    GYRE_INLINE void flush(const GemvMmaParams& p, float* to) {
#pragma unroll
        for (int i = 0; i < 4 * GROUPS; ++i) {
            const u32 row = Atom::first_column(t) + Atom::column_offset(Atom::column_of(i));
            if (row < p.rows) to[16 * row + Atom::row_offset(Atom::row_of(i)) + g] = acc[i / 4][i % 4];
            acc[i / 4][i % 4] = 0.0f;
        }
    }
};

#else

// With one row, each lane decodes two whole sub-blocks, and needs their dot products apart from the other lanes' in
// order to scale them. So columns 2t and 2t + 1 of B hold the activations of lane t's sub-blocks, and zeros for the
// rest of K.
class WarpMma {
    const u32 g = Atom::first_row(threadIdx.x % WARP), t = threadIdx.x % Atom::ROW_LANES;
    // Over this lane's sub-blocks, for each half of the MMA tile.
    float acc[2] = {};
    // They stay zero in the lanes that bring no activations.
    u32 quants[SUB_BLOCK_WORDS] = {};

    template <u32 Features>
    GYRE_INLINE void add_sub_block(const SubBlock& upper, const SubBlock& lower, const SubBlockTerms& terms, int second, bool exists) {
        constexpr int PARTS = Features & HAS_HALF_SCALES ? 2 : 1, PART_WORDS = SUB_BLOCK_WORDS / PARTS;
        float scaled[2];
#pragma unroll
        for (int part = 0; part < PARTS; ++part) {
            const int quant_sum = PARTS == 2 ? terms.half_sum(part) : terms.sum(), start = ORIGIN_BITS - upper.zero_point * quant_sum;
            int dots[4] = {start, start, start, start};
#pragma unroll
            for (int i = part * PART_WORDS; i < (part + 1) * PART_WORDS; i += 2) {
                const u32 tile[4] = {upper.quants[i], lower.quants[i], upper.quants[i + 1], lower.quants[i + 1]};
                Atom::multiply(dots, tile, quants + i);
            }
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                const SubBlock& sub_block = half == 0 ? upper : lower;
                const float dot = __int_as_float(dots[Atom::index(half, second)]) - ORIGIN;
                scaled[half] = part == 0 ? dot * sub_block.scales[0] : fmaf(dot, sub_block.scales[1], scaled[half]);
                if (Features & HAS_OFFSETS) scaled[half] = fmaf(float(quant_sum), sub_block.offsets[part], scaled[half]);
            }
        }
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            if (exists) acc[half] = fmaf(scaled[half], terms.scale, acc[half]);
        }
    }

public:
    template <class Format>
    GYRE_INLINE void add(const GemvMmaParams& p, const WarpOperands& at) {
        using Pair = SubBlockPair<Format>;
        // From the first sub-block's to the second's.
        constexpr int QUANTS_STEP = Pair::STEP == 1 ? SUB_BLOCK : ACT_BLOCK_BYTES, TERMS_STEP = Pair::STEP == 1 ? sizeof(SubBlockTerms) : ACT_BLOCK_BYTES;
        const u32 first = Pair::first_sub_block(at.warp_k, t, p.tile_shift == 0);
        SubBlock sub_blocks[2][2];
#pragma unroll
        for (int half = 0; half < 2; ++half) Pair::read(sub_blocks[half], at.stage, at.rows[half], first);
        const u32 act_block = first / 2 * ACT_BLOCK_BYTES, odd = Pair::STEP == 1 ? 0 : first % 2;
        if (g / 2 == t) load_wide<SUB_BLOCK_WORDS>(quants, at.act_blocks + (act_block + odd * SUB_BLOCK + g % 2 * QUANTS_STEP));
#pragma unroll
        for (int second = 0; second < 2; ++second) {
            const SubBlockTerms terms = *reinterpret_cast<const SubBlockTerms*>(at.act_blocks + (act_block + odd * u32(sizeof(SubBlockTerms))) + ACT_VALUE_BYTES + second * TERMS_STEP);
            add_sub_block<Pair::FEATURES>(sub_blocks[0][second], sub_blocks[1][second], terms, second, first / 2 < at.act_blocks_left);
        }
    }

    // Moves the accumulators to `to[row of weights]`.
    GYRE_INLINE void flush(const GemvMmaParams&, float* to) {
        const float total = lane_sum((t & 2 ? acc[1] : acc[0]) + shuffle_xor(t & 2 ? acc[0] : acc[1], 2), 2);
        if (t % 2 == 0) to[t / 2 * HALF_TILE + g] = total;
        acc[0] = acc[1] = 0.0f;
    }
};

#endif
