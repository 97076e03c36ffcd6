// A warp's products of one tile of weights by a few rows of cells, on the matrix cores. Lane 4g + t reads row g of
// both halves of the tile.
#pragma once
#include "ops/matmul/gemv/slab_rows.cuh"
#include "ops/matmul/gemv/schedule.cuh"

// Where a warp's operands for one slab lie in shared memory. Those past the end of a row may be read, and are left out.
struct SlabOperands {
    const u8* stage;
    // Offsets of the lane's rows.
    u32 rows[2];
    // The chunk's first cell of the first row, and how many the row has from there on.
    const u8* cells;
    u32 cells_left;
    u32 slab;
};

// An integer sum that starts here is the float `ORIGIN` plus itself, which makes converting it a subtraction.
constexpr int ORIGIN_BITS = 0x4b400000;
constexpr float ORIGIN = 12582912.0f;

#if HALF_WEIGHTS || ROWS > 1

// A product's eight columns are a group of eight rows of cells.
class TileSums {
    static constexpr int GROUPS = (ROWS + 7) / 8;
    const u32 g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
    // As the matrix cores leave them: by half of the tile, and then for rows 2t and 2t + 1 of the group.
    float sums[GROUPS][4] = {};

    // The last row stands for those after it.
    static GYRE_INLINE const u8* cell(const GemvMmaParams& p, const SlabOperands& at, u32 row, u32 offset) {
        return at.cells + (at.slab * SLAB_CELLS * CELL_BYTES + offset + (ROWS == 1 ? 0 : min(row, u32(p.rows - 1)) * p.cell_pitch));
    }

public:
#if HALF_WEIGHTS
    // A lane takes 16 consecutive values of a cell, as the order of a sum's terms is free.
    template <class IsBfloat>
    GYRE_INLINE void add(const GemvMmaParams& p, const SlabOperands& at) {
        u32 weights[2][8];
#pragma unroll
        for (int half = 0; half < 2; ++half) load_wide<8>(weights[half], at.stage + (at.rows[half] + at.slab * CELL_VALUE_BYTES + 32 * t));
#pragma unroll
        for (int group = 0; group < GROUPS; ++group) {
            if (group > 0 && 8 * group >= p.rows) break;
            u32 values[8];
            load_wide<8>(values, cell(p, at, 8 * group + g, 32 * t));
            float products[4] = {};
#pragma unroll
            for (int i = 0; i < 8; i += 2) {
                const u32 tile[4] = {weights[0][i], weights[1][i], weights[0][i + 1], weights[1][i + 1]};
                mma_16x8x16<IsBfloat::VALUE>(products, tile, values[i], values[i + 1]);
            }
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const float scale = *reinterpret_cast<const float*>(cell(p, at, 8 * group + 2 * t + i % 2, CELL_VALUE_BYTES));
                if (at.slab < at.cells_left) sums[group][i] = fmaf(products[i], scale, sums[group][i]);
            }
        }
    }
#else
    // Rows are whole slabs.
    template <class Format>
    GYRE_INLINE void add(const GemvMmaParams& p, const SlabOperands& at) {
        // Both batches of runs with halves would not fit the registers.
        constexpr int UNROLLED = Format::FEATURES & HAS_HALF_SCALES ? 1 : 2;
        if (at.slab * SLAB_CELLS >= at.cells_left) return;
#pragma unroll UNROLLED
        for (int batch = 0; batch < 2; ++batch) add_batch<Format>(p, at, batch);
    }

    template <class Format>
    GYRE_INLINE void add_batch(const GemvMmaParams& p, const SlabOperands& at, int batch) {
        constexpr int PARTS = Format::FEATURES & HAS_HALF_SCALES ? 2 : 1, SLAB_BYTES = 2 * BATCH_RUNS / Format::SUB_BLOCKS * Format::BYTES;
        RunWords runs[2][BATCH_RUNS];
#pragma unroll
        for (int half = 0; half < 2; ++half) read_batch<Format>(runs[half], at.stage, at.rows[half] + at.slab * SLAB_BYTES, batch, t);
#pragma unroll
        for (int step = 0; step < 2 * GROUPS; ++step) {
            const int index = step / GROUPS, group = step % GROUPS, offset = (2 * batch + index) * CELL_BYTES;
            u32 quants[4];
            ptx::ldmatrix(quants, cell(p, at, 8 * group + threadIdx.x % 8, threadIdx.x % WARP / 8 * 16) + offset);
            ScaledTerms terms[2];
#pragma unroll
            for (int row = 0; row < 2; ++row) terms[row] = *reinterpret_cast<const ScaledTerms*>(cell(p, at, 8 * group + 2 * t + row, CELL_VALUE_BYTES) + offset);
#pragma unroll
            for (int piece = 0; piece < 2 * PARTS; ++piece) {
                const int second = piece / PARTS, part = piece % PARTS;
                const RunWords &upper = runs[0][2 * index + second], &lower = runs[1][2 * index + second];
                const u32 tile[4] = {upper.quants[0], lower.quants[0], upper.quants[1], lower.quants[1]};
                int products[4] = {ORIGIN_BITS, ORIGIN_BITS, ORIGIN_BITS, ORIGIN_BITS};
                mma_16x8x32(products, tile, part == 0 ? quants[2 * second] : 0, part == PARTS - 1 ? quants[2 * second + 1] : 0);
#pragma unroll
                for (int i = 0; i < 4; ++i) {
                    const RunWords& run = i < 2 ? upper : lower;
                    // A scale is short enough that its product with the origin is exact.
                    const float scaled = fmaf(__int_as_float(products[i]), run.scales[part], -ORIGIN * run.scales[part]);
                    sums[group][i] = fmaf(scaled, terms[i % 2].runs[second].scale, sums[group][i]);
                    if (Format::FEATURES & HAS_OFFSETS) sums[group][i] = fmaf(run.offset, terms[i % 2].runs[second].sum, sums[group][i]);
                }
            }
        }
    }
#endif

    // Moves the sums to `to[16 * row of cells + row of the tile]`.
    GYRE_INLINE void flush(const GemvMmaParams& p, float* to) {
#pragma unroll
        for (int i = 0; i < 4 * GROUPS; ++i) {
            const u32 row = i / 4 * 8 + 2 * t + i % 2;
            if (row < p.rows) to[16 * row + i / 2 % 2 * HALF_TILE + g] = sums[i / 4][i % 4];
            sums[i / 4][i % 4] = 0.0f;
        }
    }
};

#else

// With one row, each lane decodes two whole runs, and gets their sums back apart from the other lanes', to scale them:
// columns 2t and 2t + 1 of a product hold the activations of lane t's runs, and zeros for the other lanes'.
class TileSums {
    const u32 g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
    // Of this lane's runs, by half of the tile.
    float sums[2] = {};
    // They stay zero in the lanes that bring no activations.
    u32 quants[SUB_BLOCK_WORDS] = {};

    template <u32 Features>
    GYRE_INLINE void add_run(const SubBlock& upper, const SubBlock& lower, const SubBlockTerms& terms, int second, bool exists) {
        constexpr int PARTS = Features & HAS_HALF_SCALES ? 2 : 1, PART_WORDS = SUB_BLOCK_WORDS / PARTS;
        float scaled[2];
#pragma unroll
        for (int part = 0; part < PARTS; ++part) {
            const int code_sum = PARTS == 2 ? terms.half_sum(part) : terms.sum(), start = ORIGIN_BITS - upper.zero_point * code_sum;
            int products[4] = {start, start, start, start};
#pragma unroll
            for (int i = part * PART_WORDS; i < (part + 1) * PART_WORDS; i += 2) {
                const u32 tile[4] = {upper.quants[i], lower.quants[i], upper.quants[i + 1], lower.quants[i + 1]};
                mma_16x8x32(products, tile, quants[i], quants[i + 1]);
            }
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                const SubBlock& run = half == 0 ? upper : lower;
                const float product = __int_as_float(products[2 * half + second]) - ORIGIN;
                scaled[half] = part == 0 ? product * run.scales[0] : fmaf(product, run.scales[1], scaled[half]);
                if (Features & HAS_OFFSETS) scaled[half] = fmaf(float(code_sum), run.offsets[part], scaled[half]);
            }
        }
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            if (exists) sums[half] = fmaf(scaled[half], terms.scale, sums[half]);
        }
    }

public:
    template <class Format>
    GYRE_INLINE void add(const GemvMmaParams& p, const SlabOperands& at) {
        using Pair = RunPair<Format>;
        // From the first run's to the second's.
        constexpr int CODES_STEP = Pair::STEP == 1 ? SUB_BLOCK : CELL_BYTES, TERMS_STEP = Pair::STEP == 1 ? sizeof(SubBlockTerms) : CELL_BYTES;
        const u32 first = Pair::first_run(at.slab, t, p.tile_shift == 0);
        SubBlock runs[2][2];
#pragma unroll
        for (int half = 0; half < 2; ++half) Pair::read(runs[half], at.stage, at.rows[half], first);
        const u32 cell = first / 2 * CELL_BYTES, odd = Pair::STEP == 1 ? 0 : first % 2;
        if (g / 2 == t) load_wide<SUB_BLOCK_WORDS>(quants, at.cells + (cell + odd * SUB_BLOCK + g % 2 * CODES_STEP));
#pragma unroll
        for (int second = 0; second < 2; ++second) {
            const SubBlockTerms terms = *reinterpret_cast<const SubBlockTerms*>(at.cells + (cell + odd * u32(sizeof(SubBlockTerms))) + CELL_VALUE_BYTES + second * TERMS_STEP);
            add_run<Pair::FEATURES>(runs[0][second], runs[1][second], terms, second, first / 2 < at.cells_left);
        }
    }

    // Moves the sums to `to[row of the tile]`.
    GYRE_INLINE void flush(const GemvMmaParams&, float* to) {
        const float total = lane_sum((t & 2 ? sums[1] : sums[0]) + shuffle_xor(t & 2 ? sums[0] : sums[1], 2), 2);
        if (t % 2 == 0) to[t / 2 * HALF_TILE + g] = total;
        sums[0] = sums[1] = 0.0f;
    }
};

#endif
