// QK and PV by mma.sync.
#pragma once
#include "ops/attention/fragments.cuh"
#include "ops/attention/mma/nvidia_pipeline.cuh"

using Atom = Layout;
static_assert(Atom::M == 16, "the planner sizes query tiles");
static_assert(Atom::N == 8 && Atom::B_WORDS == 2, "word w of a B fragment of V holds the keys that the lane has in score atom w");

// The columns of B that one load brings.
constexpr int LOAD_N = Atom::B_ATOMS * Atom::N;
constexpr int QK_SUBTILES = KEY_COLUMNS / Atom::K, PV_SUBTILES = WARP_KEYS / Atom::K;

using FloatQueries = QueryRows<KEY_COLUMNS, COLUMN_WARPS>;
using Queries = u32[QK_SUBTILES][Atom::A_WORDS];

// A lane's column `c` of the output is in column `first_output_column(lane) + output_column(c)` of the head.
GYRE_INLINE int first_output_column(u32 lane) { return column_warp() * (64 / COLUMN_WARPS) + Atom::first_column(lane); }
constexpr GYRE_INLINE int output_column(int c) { return head_column<COLUMN_WARPS>(Atom::column_offset(c)); }

// The keys that some row of the warp attends to.
struct SeenKeys {
    // Ones for each of the lane's keys, in the bits that the key has in a B fragment of V.
    u32 masks[SCORE_ATOMS] = {};

    // The bit of `visible` for score `i`.
    static constexpr GYRE_INLINE int bit(int i) { return i / Atom::ACCS + Atom::column_of(i) % 2 * 16; }

    GYRE_INLINE void gather(u32 visible) {
#pragma unroll
        for (int mask = Atom::ROW_LANES; mask < WARP; mask *= 2) visible |= shuffle_xor(visible, mask);
#pragma unroll
        for (int c = 0; c < SCORE_ATOMS; ++c) masks[c] = (visible >> c & 0x10001) * 0xffff;
    }

    // Whether it is known to hold every key of a tile. Finding that out would cost more than the masks do.
    GYRE_INLINE bool is_full() const { return false; }
};

template <bool Bfloat>
GYRE_INLINE void multiply_atoms(float* acc, const u32 (&a)[Atom::A_WORDS], const u32 (&b)[Atom::B_ATOMS * Atom::B_WORDS]) {
#pragma unroll
    for (int j = 0; j < Atom::B_ATOMS; ++j) Mma<Float16<Bfloat>>::multiply(acc + j * Atom::ACCS, a, b + j * Atom::B_WORDS);
}

template <bool Bfloat>
GYRE_INLINE void accumulate_qk(float (&scores)[SCORES], const Queries& queries, CacheRows<KEY_HEAD>& keys) {
    const u32 lane = threadIdx.x % WARP, first_vector = column_warp() * (8 / COLUMN_WARPS);
#pragma unroll
    for (int k = 0; k < QK_SUBTILES; ++k) {
#pragma unroll
        for (int n = 0; n < WARP_KEYS / LOAD_N; ++n) {
            u32 b[Atom::B_ATOMS * Atom::B_WORDS];
            Atom::load_b(b, lane, [&](u32 key, u32 vector) { return keys.at(key, first_vector + vector, LOAD_N * n, head_column<COLUMN_WARPS>(Atom::K * k) / 8); });
            multiply_atoms<Bfloat>(scores + LANE_ACCS<LOAD_N> * n, queries[k], b);
        }
    }
}

template <bool Bfloat, bool Masked, class Rows>
GYRE_INLINE void accumulate_pv(float (&acc)[ACCS], const float (&scores)[SCORES], Rows& values, u32 first_column, const SeenKeys& seen) {
    const u32 lane = threadIdx.x % WARP, first_vector = first_column / 8 + column_warp() * (8 / COLUMN_WARPS);
    u32 probs[PV_SUBTILES][Atom::A_WORDS];
    downcast_probs<Bfloat>(scores, probs);
#pragma unroll
    for (int k = 0; k < PV_SUBTILES; ++k) {
#pragma unroll
        for (int n = 0; n < VALUE_COLUMNS / LOAD_N; ++n) {
            u32 b[Atom::B_ATOMS * Atom::B_WORDS];
            Atom::load_b_transposed(b, lane, [&](u32 key, u32 vector) { return values.at(key, first_vector + vector, Atom::K * k, head_column<COLUMN_WARPS>(LOAD_N * n) / 8); });
#pragma unroll
            for (int i = 0; i < Atom::B_ATOMS * Atom::B_WORDS; ++i) b[i] &= Masked ? seen.masks[Atom::B_WORDS * k + i % Atom::B_WORDS] : ~0u;
            multiply_atoms<Bfloat>(acc + LANE_ACCS<LOAD_N> * n, probs[k], b);
        }
    }
}
