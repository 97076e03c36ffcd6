// The mainloop for weights that are read straight into A fragments: 16-bit ones, and the formats that have a reader
// for that.
#pragma once
#include "ops/matmul/gemv/mainloop.cuh"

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
            if constexpr (IS_SAME<Type, F8_E4M3> || IS_SAME<Type, F8_E5M2>) Type::load_f16(weights[half], at.stage + (at.rows[half] + at.warp_k * ACT_BLOCK + 16 * t));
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
        // With two scales for each sub-block, both batches would not fit the registers. For sm_120 it is the loop that spills.
        constexpr int UNROLLED = Format::FEATURES & HAS_HALF_SCALES && GYRE_SM < 120 ? 1 : 2;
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
