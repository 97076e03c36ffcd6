// Queries and probabilities as the A fragments of mma.sync and of wgmma.
#pragma once
#include "ops/attention/online_softmax.cuh"

static_assert(Layout::LANES == WARP && Layout::LANE_ROWS == 2, "a lane tracks the softmax of two rows");
static_assert(Layout::LANE_COLUMNS == 2 && Layout::ADJACENT_COLUMNS == 2, "a lane's columns of an atom are one float2");
static_assert(Layout::K == 2 * Layout::N && Layout::A_WORDS == Layout::ACCS, "two atoms' accumulators, packed in pairs, are an A fragment");

// A wide head is divided into `Parts`, each of which has an equal share of every 64 columns. This is the head's column
// for a column of the first part. Each further part is `64 / Parts` to the right.
template <int Parts>
constexpr GYRE_INLINE int head_column(int column) { return column / (64 / Parts) * 64 + column % (64 / Parts); }

// A lane's share of one part of its rows of F32 queries, `Head` columns in all. Their width is a multiple of 8.
template <int Head, int Parts>
struct QueryRows {
    static constexpr int ATOMS = Head / Layout::N;
    float2 pairs[2][ATOMS];

    // A null row is zeros.
    GYRE_INLINE void load(int r, const u8* row, int width, int part) {
        const int first = part * (64 / Parts), columns = row ? width - first : 0;
        const float2* const lane_pairs = reinterpret_cast<const float2*>(row) + (first + Layout::first_column(threadIdx.x % WARP)) / 2;
#pragma unroll
        for (int c = 0; c < ATOMS; ++c) {
            const int column = head_column<Parts>(Layout::N * c);
            pairs[r][c] = column < columns ? lane_pairs[column / 2] : make_float2(0.0f, 0.0f);
        }
    }

    // Makes the A fragments and the factors of `scale` times the queries.
    template <bool Bfloat>
    GYRE_INLINE void downcast(float scale, u32 (&fragments)[Head / Layout::K][Layout::A_WORDS], float (&factors)[2]) const {
#pragma unroll
        for (int r = 0; r < 2; ++r) {
            float maxima[2] = {};
#pragma unroll
            for (int c = 0; c < ATOMS; ++c) maxima[c % 2] = fmaxf(maxima[c % 2], fmaxf(fabsf(pairs[r][c].x), fabsf(pairs[r][c].y)));
            const QueryScale scaled(fmaxf(maxima[0], maxima[1]), scale);
            factors[r] = scaled.factor;
#pragma unroll
            for (int c = 0; c < ATOMS; ++c) fragments[c / 2][Layout::index(r, c % 2 * 2) / 2] = scaled.downcast<Bfloat>(pairs[r][c].x, pairs[r][c].y);
        }
    }
};

// Converts probabilities to the A fragments of the PV matmul.
template <bool Bfloat, int Count>
GYRE_INLINE void downcast_probs(const float (&probs)[Count], u32 (&fragments)[Count / LANE_ACCS<Layout::K>][Layout::A_WORDS]) {
#pragma unroll
    for (int i = 0; i < Count / 2; ++i) fragments[i / Layout::A_WORDS][i % Layout::A_WORDS] = pack_pair<Bfloat>(probs[2 * i], probs[2 * i + 1]);
}
