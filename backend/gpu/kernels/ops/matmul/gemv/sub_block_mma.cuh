// The mainloop for every block format, and up to eight rows.
#pragma once
#include "ops/matmul/gemv/mainloop.cuh"

// Each lane decodes two whole sub-blocks, and needs their dot products apart from the other lanes' in order to scale
// them. So columns 2t and 2t + 1 of B hold activations only where lane t has its K, and zeros elsewhere. With one row,
// those columns serve the lane's two sub-blocks. Otherwise they serve a pair of rows.
class WarpMma {
    // Rows of activations in an MMA.
    static constexpr int COLUMNS = ROWS == 1 ? 1 : 2;
    const u32 g = Atom::first_row(threadIdx.x % WARP), t = threadIdx.x % Atom::ROW_LANES;
    // Over this lane's sub-blocks, for each half of the MMA tile.
    float acc[ROWS][2] = {};
    // The B fragments of the two sub-blocks, or with one row of both. They stay zero in the lanes that bring no
    // activations.
    u32 first_quants[COLUMNS][SUB_BLOCK_WORDS] = {};

    // For COLUMNS rows from `first_row` on. With one, it is the MMA's column `second`.
    template <u32 Features>
    GYRE_INLINE void add_sub_block(const SubBlock& upper, const SubBlock& lower, const u32* b, const SubBlockTerms (&terms)[COLUMNS], int first_row, int second, bool exists) {
        constexpr int PARTS = Features & HAS_HALF_SCALES ? 2 : 1, PART_WORDS = SUB_BLOCK_WORDS / PARTS;
        // These formats' scales are short and small enough that their products with the origin are exact.
        constexpr bool SCALES_ORIGIN = ROWS > 1 && Features & HAS_OFFSETS;
        float scaled[COLUMNS][2];
#pragma unroll
        for (int part = 0; part < PARTS; ++part) {
            const auto quant_sum = [&](int column) { return PARTS == 2 ? terms[column].half_sum(part) : terms[column].sum(); };
            int dots[Atom::ACCS];
#pragma unroll
            for (int i = 0; i < Atom::ACCS; ++i) dots[i] = ORIGIN_BITS - upper.zero_point * quant_sum(Atom::column_of(i) % COLUMNS);
#pragma unroll
            for (int i = part * PART_WORDS; i < (part + 1) * PART_WORDS; i += 2) {
                const u32 tile[4] = {upper.quants[i], lower.quants[i], upper.quants[i + 1], lower.quants[i + 1]};
                Atom::multiply(dots, tile, b + i);
            }
#pragma unroll
            for (int i = 0; i < 2 * COLUMNS; ++i) {
                const int column = i / 2, half = i % 2;
                const SubBlock& sub_block = half == 0 ? upper : lower;
                const float raised = __int_as_float(dots[Atom::index(half, ROWS == 1 ? second : column)]), scale = sub_block.scales[part];
                float& sum = scaled[column][half];
                sum = part == 1 ? fmaf(raised - ORIGIN, scale, sum) : SCALES_ORIGIN ? fmaf(raised, scale, -ORIGIN * scale) : (raised - ORIGIN) * scale;
                if (Features & HAS_OFFSETS) sum = fmaf(float(quant_sum(column)), sub_block.offsets[part], sum);
            }
        }
#pragma unroll
        for (int i = 0; i < 2 * COLUMNS; ++i) {
            float& total = acc[first_row + i / 2][i % 2];
            if (exists) total = fmaf(scaled[i / 2][i % 2], terms[i / 2].scale, total);
        }
    }

public:
    template <class Format>
    GYRE_INLINE void add(const GemvMmaParams& p, const WarpOperands& at) {
        using Pair = SubBlockPair<Format>;
        // From the first sub-block's to the second's.
        constexpr int QUANTS_STEP = Pair::STEP == 1 ? SUB_BLOCK : ACT_BLOCK_BYTES, TERMS_STEP = Pair::STEP == 1 ? sizeof(SubBlockTerms) : ACT_BLOCK_BYTES;
        // Rows whose latencies overlap, if the registers allow.
        constexpr int BATCH = ROWS == 1 || Pair::FEATURES & HAS_HALF_SCALES ? COLUMNS : 2 * COLUMNS;
        u32 second_quants[COLUMNS][SUB_BLOCK_WORDS] = {};
        const auto quants = [&](int i) { return (i < COLUMNS ? first_quants : second_quants)[i % COLUMNS]; };
        const u32 first = Pair::first_sub_block(at.warp_k, t, p.tile_shift == 0);
        SubBlock sub_blocks[2][2];
#pragma unroll
        for (int half = 0; half < 2; ++half) Pair::read(sub_blocks[half], at.stage, at.rows[half], first);
        const u32 act_block = first / 2 * ACT_BLOCK_BYTES, odd = Pair::STEP == 1 ? 0 : first % 2;
        const u8* const own_quants = at.act_blocks + (act_block + odd * SUB_BLOCK + g % 2 * (ROWS == 1 ? QUANTS_STEP : p.act_pitch));
        const u8* const own_terms = at.act_blocks + (act_block + odd * u32(sizeof(SubBlockTerms))) + ACT_VALUE_BYTES;
#pragma unroll
        for (int top = 0; top < ROWS; top += BATCH) {
            if (top > 0 && top >= p.rows) break;
#pragma unroll
            for (int i = 0; i < BATCH; ++i) {
                if (g / 2 == t) load_wide<SUB_BLOCK_WORDS>(quants(i), own_quants + (top + i / 2 * 2) * p.act_pitch + i % 2 * QUANTS_STEP);
            }
#pragma unroll
            for (int row = top; row < top + BATCH; row += COLUMNS) {
                SubBlockTerms terms[2][COLUMNS];
#pragma unroll
                for (int column = 0; column < COLUMNS; ++column) {
                    const u8* const from = own_terms + (row + column) * p.act_pitch;
                    const auto* const first_terms = static_cast<const SubBlockTerms*>(__builtin_assume_aligned(from, Pair::STEP == 1 ? 16 : 8));
                    terms[0][column] = first_terms[0], terms[1][column] = first_terms[TERMS_STEP / sizeof(SubBlockTerms)];
                }
#pragma unroll
                for (int second = 0; second < 2; ++second) {
                    const u32* const b = quants(ROWS == 1 ? 0 : row - top + second);
                    add_sub_block<Pair::FEATURES>(sub_blocks[0][second], sub_blocks[1][second], b, terms[second], row, second, first / 2 < at.act_blocks_left);
                }
            }
        }
    }

    // Moves the accumulators to `to[16 * row of activations + row of weights]`.
    GYRE_INLINE void flush(const GemvMmaParams& p, float* to) {
#pragma unroll
        for (int row = 0; row < ROWS; row += COLUMNS) {
            if (row > 0 && row % 4 == 0 && row >= p.rows) break;
            // The four lanes trade sums until each has one total.
            float sums[COLUMNS];
#pragma unroll
            for (int i = 0; i < COLUMNS; ++i) {
                float(&halves)[2] = acc[row + i];
                sums[i] = (t & 2 ? halves[1] : halves[0]) + shuffle_xor(t & 2 ? halves[0] : halves[1], 2);
                halves[0] = halves[1] = 0.0f;
            }
            const float total = (t & 1 ? sums[COLUMNS - 1] : sums[0]) + shuffle_xor(t & 1 ? sums[0] : sums[COLUMNS - 1], 1);
            if (int(row + t % 2) < (ROWS == 1 ? 1 : p.rows)) to[16 * (row + t % 2) + t / 2 * HALF_TILE + g] = total;
        }
    }
};
