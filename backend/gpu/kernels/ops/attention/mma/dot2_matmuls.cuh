// QK and PV by `dot2`, for AMD's cards without matrix cores.
//
// The eight lanes of a row divide its columns in both matmuls, so each word that a lane loads serves all its rows. A lane owns
// one pair of every 16 keys. In eight turns, that pair's partial scores or its probabilities pass through all eight lanes, each of
// which meanwhile loads its own columns of the pair that is visiting.
#pragma once
#include "ops/attention/mma/amd_operands.cuh"

static_assert(!MAY_BE_BFLOAT && Layout::ROW_LANES == 8 && Layout::LANE_COLUMNS == 2, "each of a row's lanes has one pair of every 16 keys");

// A lane's adjacent columns of K, and of V.
constexpr int KEY_RUN = KEY_COLUMNS % 64 == 0 ? 8 : 2, VALUE_RUN = 4;
constexpr int VALUE_STEP = VALUE_RUN * Layout::ROW_LANES, VALUE_RUNS = VALUE_COLUMNS / VALUE_STEP;

using FloatQueries = QueryRuns<KEY_RUN>;
using Queries = u32[Layout::LANE_ROWS][FloatQueries::RUNS][FloatQueries::WORDS];

GYRE_INLINE u32 row_lane(u32 lane) { return lane % Layout::ROW_LANES; }

// The turns follow a Gray code, whose bits stand for the exchanges that DPP has. A lane is its own visitor in turn 0.
GYRE_INLINE u32 visitor(u32 lane, int turn) {
    const u32 code = turn ^ turn / 2;
    return row_lane(lane) ^ code % 4 ^ code / 4 * 7;
}

// From the turn before. The exchanges are the same backwards.
GYRE_INLINE u32 pass_on(u32 word, int turn) {
    return turn % 2 == 1 ? amdgcn::swap_lanes<1>(word) : turn == 4 ? amdgcn::swap_lanes<7>(word) : amdgcn::swap_lanes<2>(word);
}

// A lane's column `c` of the output is in column `first_output_column(lane) + output_column(c)` of the head.
GYRE_INLINE int first_output_column(u32 lane) { return column_warp() * VALUE_COLUMNS + row_lane(lane) * VALUE_RUN; }
constexpr GYRE_INLINE int output_column(int c) { return c / VALUE_RUN * VALUE_STEP + c % VALUE_RUN; }

template <bool>
GYRE_INLINE void accumulate_qk(float (&scores)[SCORES], const Queries& queries, KeyTile& keys) {
    constexpr int RUNS = FloatQueries::RUNS, WORDS = FloatQueries::WORDS;
    const u32 lane = late_thread() % LANES, first_word = (column_warp() * KEY_COLUMNS + row_lane(lane) * KEY_RUN) / 2;
    // A step is one key. The turns go backwards, so that a score ends at its owner.
    const auto load = [&](int step, u32* b) {
        const auto* const pair = keys.rows + 2 * visitor(lane, 7 - step % 8);
        const u32* const row = reinterpret_cast<const u32*>(pair[Layout::column_offset(step / 8)]) + first_word;
#pragma unroll
        for (int run = 0; run < RUNS; ++run) load_piece<WORDS>(b + run * WORDS, row + run * FloatQueries::STEP / 2);
    };
    stream_operand<WARP_KEYS, RUNS * WORDS, 1>(load, [&](int step, const u32* b) {
#pragma unroll
        for (int i = 0; i < RUNS * WORDS; ++i) {
#pragma unroll
            for (int r = 0; r < Layout::LANE_ROWS; ++r) {
                float& score = scores[Layout::index(r, step / 8)];
                if (i == 0 && step % 8 > 0) score = __uint_as_float(pass_on(__float_as_uint(score), step % 8));
                score = amdgcn::dot2(queries[r][i / WORDS][i % WORDS], b[i], score);
            }
        }
    });
    pin_scores(scores);
}

template <bool, bool Masked, class Tile>
GYRE_INLINE void accumulate_pv(float (&acc)[ACCS], const float (&scores)[SCORES], Tile& values, u32 first_column, const SeenKeys& seen) {
    const u32 lane = late_thread() % LANES;
    // A step is one run of a pair of keys.
    const auto load = [&](int step, u32* b) {
        const int pair = step / VALUE_RUNS;
        const auto* const visiting = values.words + visitor(lane, pair % 8);
        load_piece<VALUE_RUN>(b, visiting[pair / 8 * 8] + first_column + first_output_column(lane) + step % VALUE_RUNS * VALUE_STEP);
    };
    u32 probs[Layout::LANE_ROWS];
    stream_operand<WARP_KEYS / 2 * VALUE_RUNS, VALUE_RUN, 3>(load, [&](int step, const u32* b) {
        const int atom = step / VALUE_RUNS / 8, turn = step / VALUE_RUNS % 8, run = step % VALUE_RUNS;
#pragma unroll
        for (int r = 0; run == 0 && r < Layout::LANE_ROWS; ++r) probs[r] = turn == 0 ? downcast_probs<false>(scores, r, 2 * atom) : pass_on(probs[r], turn);
#pragma unroll
        for (int c = 0; c < VALUE_RUN; ++c) {
            const u32 pair = Masked ? b[c] & seen.mask(8 * atom + visitor(lane, turn)) : b[c];
#pragma unroll
            for (int r = 0; r < Layout::LANE_ROWS; ++r) {
                float& sum = acc[Layout::index(r, run * VALUE_RUN + c)];
                sum = amdgcn::dot2(probs[r], pair, sum);
            }
        }
    });
}
