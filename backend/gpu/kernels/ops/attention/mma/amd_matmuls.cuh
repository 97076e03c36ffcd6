// QK and PV on AMD's matrix cores.
#pragma once
#include "ops/attention/mma/amd_operands.cuh"

// QK takes the atom whose loads are of whole vectors, if the columns divide into those.
constexpr int QK_BYTES = MMA_VECTOR_BYTES > 32 && 2 * KEY_COLUMNS % MMA_VECTOR_BYTES == 0 ? MMA_VECTOR_BYTES : 32;
using QkAtom = Mma<Float16<false>, QK_BYTES>;
using PvAtom = Mma<Float16<false>>;
static_assert(PvAtom::K == Layout::N, "one atom's scores are an A fragment");
constexpr int QK_SUBTILES = KEY_COLUMNS / QkAtom::K, OUTPUT_ATOMS = VALUE_COLUMNS / Layout::N;
// The words of B that a lane has in flight, which hides the latency of shared memory.
constexpr int WORDS_AHEAD = 8;

// RDNA3's fragments take twice the registers of a lane's share. Where those are short, each tile assembles them anew.
constexpr bool KEEPS_FRAGMENTS = KEY_HEAD <= 64 || (!ANY_TYPES && COLUMN_WARPS == 1 && KEY_WARPS == 1);
using Queries = u32[Layout::LANE_ROWS][QK_SUBTILES][KEEPS_FRAGMENTS ? QkAtom::A_WORDS : QkAtom::SHARE_WORDS];

struct FloatQueries : QueryRuns<2 * QkAtom::SHARE_WORDS> {
    template <bool Bfloat, int Words>
    GYRE_INLINE void downcast(float scale, u32 (&queries)[Layout::LANE_ROWS][RUNS][Words], float (&factors)[Layout::LANE_ROWS]) const {
        if constexpr (Words == WORDS) {
            QueryRuns::downcast<Bfloat>(scale, queries, factors);
        } else {
            u32 shares[Layout::LANE_ROWS][RUNS][WORDS];
            QueryRuns::downcast<Bfloat>(scale, shares, factors);
#pragma unroll
            for (int i = 0; i < Layout::LANE_ROWS * RUNS; ++i) QkAtom::assemble_a(queries[i / RUNS][i % RUNS], shares[i / RUNS][i % RUNS]);
        }
    }
};

// A lane's column `c` of the output is in column `first_output_column(lane) + output_column(c)` of the head.
GYRE_INLINE int first_output_column(u32 lane) { return column_warp() * VALUE_COLUMNS + Layout::first_column(lane); }
constexpr GYRE_INLINE int output_column(int c) { return Layout::column_offset(c); }

template <int Words>
GYRE_INLINE void make_fragment(u32 (&a)[QkAtom::A_WORDS], const u32 (&query)[Words]) {
    if constexpr (Words == QkAtom::A_WORDS) {
#pragma unroll
        for (int i = 0; i < Words; ++i) a[i] = query[i];
    } else {
        // Unpinned, the fragments would be assembled once, and spilled.
        u32 share[Words];
#pragma unroll
        for (int i = 0; i < Words; ++i) share[i] = pinned(query[i]);
        QkAtom::assemble_a(a, share);
    }
}

template <bool Bfloat>
GYRE_INLINE void accumulate_qk(float (&scores)[SCORES], const Queries& queries, KeyTile& keys) {
    const u32 lane = threadIdx.x % LANES, first_vector = column_warp() * (KEY_COLUMNS / 8);
    const auto load = [&](int step, u32 (&b)[QkAtom::B_WORDS]) {
        // The rows are in the order of the lanes, as those of A are.
        QkAtom::load_a(b, lane, [&](u32 row, u32 vector) {
            return keys.rows[row + step % SCORE_ATOMS * Layout::N] + first_vector + vector + step / SCORE_ATOMS * QkAtom::K_VECTORS;
        });
    };
    u32 a[Layout::LANE_ROWS][QkAtom::A_WORDS];
    stream_operand<QK_SUBTILES * SCORE_ATOMS, QkAtom::B_WORDS, WORDS_AHEAD / QkAtom::B_WORDS>(load, [&](int step, const u32* b) {
#pragma unroll
        for (int r = 0; r < Layout::LANE_ROWS; ++r) {
            if (step % SCORE_ATOMS == 0) make_fragment(a[r], queries[r][step / SCORE_ATOMS]);
            Mma<Float16<Bfloat>, QK_BYTES>::multiply(scores + Layout::index(r, step % SCORE_ATOMS * Layout::LANE_COLUMNS), a[r], b);
        }
    });
    pin_scores(scores);
}

template <bool Bfloat, bool Masked, class Tile>
GYRE_INLINE void accumulate_pv(float (&acc)[ACCS], const float (&scores)[SCORES], Tile& values, u32 first_column, const SeenKeys& seen) {
    const u32 lane = late_thread() % LANES, first_pair = PvAtom::first_word(lane);
    const u32* const first = values.word(first_pair, first_column + column_warp() * VALUE_COLUMNS + PvAtom::b_row(lane));
    const auto load = [&](int step, u32 (&b)[PvAtom::B_WORDS]) {
#pragma unroll
        for (int word = 0; word < PvAtom::B_WORDS; word += PIECE_WORDS) {
            const u32* const piece = values.word(step / OUTPUT_ATOMS * PvAtom::K / 2 + word, step % OUTPUT_ATOMS * Layout::N);
            load_piece<PIECE_WORDS>(b + word, first + (piece - values.word(0, 0)));
        }
    };
    u32 probs[Layout::LANE_ROWS][PvAtom::A_WORDS];
    stream_operand<SCORE_ATOMS * OUTPUT_ATOMS, PvAtom::B_WORDS, WORDS_AHEAD / PvAtom::B_WORDS>(load, [&](int step, u32* b) {
        const int k = step / OUTPUT_ATOMS, n = step % OUTPUT_ATOMS;
#pragma unroll
        for (int r = 0; n == 0 && r < Layout::LANE_ROWS; ++r) {
            u32 share[PvAtom::SHARE_WORDS];
#pragma unroll
            for (int i = 0; i < PvAtom::SHARE_WORDS; ++i) share[i] = downcast_probs<Bfloat>(scores, r, k * Layout::LANE_COLUMNS + 2 * i);
            PvAtom::assemble_a(probs[r], share);
        }
#pragma unroll
        for (int i = 0; Masked && i < PvAtom::B_WORDS; ++i) b[i] &= seen.mask(k * PvAtom::K / 2 + first_pair + i);
#pragma unroll
        for (int r = 0; r < Layout::LANE_ROWS; ++r) Mma<Float16<Bfloat>>::multiply(acc + Layout::index(r, n * Layout::LANE_COLUMNS), probs[r], b);
    });
}
