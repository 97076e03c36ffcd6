// The INT8 GEMM's mainloop on DP4A. Each eight lanes take one of a part's two sub-blocks, and four of every eight rows of
// activations.
#pragma once
#include "ops/matmul/gemm/int8_stages.cuh"

template <class Format>
class WarpMainloop {
    using Dots = BiasedDots<Format>;
    static constexpr int COLUMNS = Strip::N / 2;

    const LaneRows lane_rows{threadIdx.x % 8};
    // By the lane's row.
    SubBlock weights[LANE_ROWS];
    float corrections[LANE_ROWS];
    float offsets[LANE_ROWS][2];
    float acc[LANE_ROWS][TILE_M / 2] = {};

    // Within a part.
    static GYRE_INLINE u32 own_sub_block(u32 thread = threadIdx.x) { return thread / 8 % PART_SUB_BLOCKS; }
    static GYRE_INLINE const u32* sums_of(const QuantizedRow<1>& row) { return row.sums + (BATCH_SUB_BLOCKS * k_half() + own_sub_block()); }

public:
    static constexpr bool OVERLAPS_COPIES = false;

    template <int Part>
    GYRE_INLINE void read_weights(const StagedWeights& staged) {
        const u32 sub_block = PART_SUB_BLOCKS * Part + own_sub_block(late_thread());
#pragma unroll
        for (int r = 0; r < LANE_ROWS; ++r) {
            weights[r] = decode_staged<Format>(staged.stage + lane_rows.at<Format>(staged, r), BATCH_SUB_BLOCKS * k_half() + sub_block, Dots::FACTOR);
            corrections[r] = Dots::prepare(weights[r].scales, staged.has<Format>(sub_block));
            offsets[r][Part] = staged.has<Format>(sub_block) ? weights[r].offsets[0] : 0.0f;
        }
    }

    // By the tile's first `count` rows, or a few more.
    template <int Part, class StartCopies>
    GYRE_INLINE void multiply(const QuantizedRow<Part>* rows, int count, StartCopies) {
        rows += threadIdx.x / 16 % 2 * COLUMNS;
        const auto row_of = [](int column) { return column / COLUMNS * Strip::N + column % COLUMNS; };
        const auto quants_of = [&](int i) { return reinterpret_cast<const uint4*>(rows[i].quants[k_half()] + own_sub_block() * SUB_BLOCK); };
        const auto scale_of = [&](int i) { return (rows + k_half())[i / 2 * 2].scales[i % 2][own_sub_block()]; };
#if GYRE_HIP
        // Each operand is loaded a row ahead, into the registers that it has just left.
        u32 quants[2][4];
        const auto half = [&](int which) { return make_uint4(quants[which][0], quants[which][1], quants[which][2], quants[which][3]); };
        set_words(quants[0], quants_of(0)[0]), set_words(quants[1], quants_of(0)[1]);
#pragma unroll
        for (int column = 0; column < TILE_M / 2; ++column) {
            const int i = row_of(column);
            if (i > 0 && i % ROW_BATCH == 0 && i >= count) break;
            const float scale = scale_of(i);
            float sums[2];
            if constexpr (Part == 1 && Format::FEATURES & HAS_OFFSETS) sums[0] = __uint_as_float(sums_of(rows[i])[0]), sums[1] = __uint_as_float(sums_of(rows[i])[PART_SUB_BLOCKS]);
            int dots[2][LANE_ROWS];
#pragma unroll
            for (int which = 0; which < 2; ++which) {
                pin_order();
#pragma unroll
                for (int r = 0; r < LANE_ROWS; ++r) {
                    int& dot = dots[Dots::HAS_HALVES ? which : 0][r];
                    dot = which == 0 || Dots::HAS_HALVES ? dot16_from(half(which), weights[r].half(which), Dots::START) : dot16(half(which), weights[r].half(which), dot);
                }
                pin_order();
                if (column + 1 < TILE_M / 2) set_words(quants[which], quants_of(row_of(column + 1))[which]);
            }
#pragma unroll
            for (int r = 0; r < LANE_ROWS; ++r) {
                float& total = acc[r][column];
                total = fmaf(Dots::scaled(dots[0][r], dots[Dots::HAS_HALVES][r], weights[r].scales, corrections[r]), scale, total);
                if constexpr (Part == 1 && Format::FEATURES & HAS_OFFSETS) total = fmaf(offsets[r][0], sums[0], fmaf(offsets[r][1], sums[1], total));
            }
#pragma unroll
            for (int r = 0; r < LANE_ROWS; ++r) pin_register(acc[r][column]);
        }
#else
#pragma unroll
        for (int column = 0; column < TILE_M / 2; ++column) {
            const int i = row_of(column);
            if (i > 0 && i % ROW_BATCH == 0 && i >= count) break;
            const uint4 quants[2] = {quants_of(i)[0], quants_of(i)[1]};
            const float scale = scale_of(i);
#pragma unroll
            for (int r = 0; r < LANE_ROWS; ++r) {
                const int low = dot16(quants[0], weights[r].half(0), Dots::START), high = dot16(quants[1], weights[r].half(1), Dots::HAS_HALVES ? Dots::START : low);
                float& total = acc[r][column];
                total = fmaf(Dots::scaled(Dots::HAS_HALVES ? low : high, high, weights[r].scales, corrections[r]), scale, total);
                if constexpr (Part == 1 && Format::FEATURES & HAS_OFFSETS) {
                    const u32* const sums = sums_of(rows[i]);
                    total = fmaf(offsets[r][0], __uint_as_float(sums[0]), fmaf(offsets[r][1], __uint_as_float(sums[PART_SUB_BLOCKS]), total));
                }
            }
        }
#endif
    }

    // The lanes of the two sub-blocks trade sums until each has two totals of every eight, which then go to the strip's lane.
    GYRE_INLINE void collect(Accumulators (&strips)[STRIPS]) const {
        const u32 lane = late_thread() % WARP;
#pragma unroll
        for (int i = 0; i < LANE_ROWS * TILE_M / 4; ++i) {
            const int r = i % LANE_ROWS, column = i / LANE_ROWS;
            const float* const sums = acc[r] + column / 2 * COLUMNS + column % 2;
            const float total = (own_sub_block() ? sums[2] : sums[0]) + shuffle_xor(own_sub_block() ? sums[0] : sums[2], 8);
            strips[r / 2][Strip::index(r % 2, column)] = Dots::restore(shuffle(total, lane % 4 * 8 + lane / 4));
        }
    }
};
