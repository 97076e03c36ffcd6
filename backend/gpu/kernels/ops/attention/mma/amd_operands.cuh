// What the matmuls on AMD's matrix cores and on `dot2` share. Each warp of a wide head has adjacent columns.
#pragma once
#include "ops/attention/mma/amd_pipeline.cuh"

// A lane's share of its rows of F32 queries. The lanes of a row take `Run` columns each, in turn.
template <int Run>
struct QueryRuns {
    static constexpr int STEP = Run * Layout::ROW_LANES, RUNS = KEY_COLUMNS / STEP, WORDS = Run / 2;
    static_assert(8 % Run == 0 && KEY_COLUMNS % STEP == 0, "a run lies wholly within a head, or wholly past its end");
    float2 pairs[Layout::LANE_ROWS][RUNS][WORDS];

    // A null row is zeros.
    GYRE_INLINE void load(int r, const u8* row, int width, int part) {
        const int first = part * KEY_COLUMNS + threadIdx.x / Layout::ROW_LANE_STEP % Layout::ROW_LANES * Run, columns = row ? width - first : 0;
#pragma unroll
        for (int run = 0; run < RUNS; ++run) {
#pragma unroll
            for (float2& pair : pairs[r][run]) pair = make_float2(0.0f, 0.0f);
            if (run * STEP >= columns) continue;
#pragma unroll
            for (int i = 0; i < WORDS; ++i) pairs[r][run][i] = (reinterpret_cast<const float2*>(in_global(row)) + first / 2)[run * STEP / 2 + i];
        }
    }

    // Makes the 16-bit values and the factors of `scale` times the queries.
    template <bool Bfloat>
    GYRE_INLINE void downcast(float scale, u32 (&words)[Layout::LANE_ROWS][RUNS][WORDS], float (&factors)[Layout::LANE_ROWS]) const {
#pragma unroll
        for (int r = 0; r < Layout::LANE_ROWS; ++r) {
            const auto pair = [&](int i) { return pairs[r][i / WORDS][i % WORDS]; };
            float largest = 0.0f;
#pragma unroll
            for (int i = 0; i < RUNS * WORDS; ++i) largest = fmaxf(largest, fmaxf(fabsf(pair(i).x), fabsf(pair(i).y)));
            const QueryScale scaled(largest, scale);
            factors[r] = scaled.factor;
#pragma unroll
            for (int i = 0; i < RUNS * WORDS; ++i) words[r][i / WORDS][i % WORDS] = scaled.downcast<Bfloat>(pair(i).x, pair(i).y);
        }
    }
};

// The compiler would otherwise sink QK past the test for a hidden tile, and hold all of K in registers until then.
GYRE_INLINE void pin_scores(float (&scores)[SCORES]) {
#pragma unroll
    for (float& score : scores) pin_register(score);
}

// A lane's probabilities `c` and `c + 1` of its row `r`.
template <bool Bfloat>
GYRE_INLINE u32 downcast_probs(const float (&probs)[SCORES], int r, int c) {
    const float low = probs[Layout::index(r, c)] * PROB_GAIN, high = probs[Layout::index(r, c + 1)] * PROB_GAIN;
    // No instruction converts to BF16. This may lose a NaN, but the row's sum keeps it.
    return Bfloat ? __byte_perm(__float_as_uint(low) + 0x8000, __float_as_uint(high) + 0x8000, 0x7632) : pack_pair<false>(low, high);
}

// The keys that some row of the warp attends to.
struct SeenKeys {
    u32 bits = 0;

    // The bit of `visible` for score `i`.
    static constexpr GYRE_INLINE int bit(int i) { return acc_column(i); }

    GYRE_INLINE void gather(u32 visible) { bits = amdgcn::wave_or(visible << Layout::first_column(late_thread() % LANES)); }

    GYRE_INLINE bool is_full() const { return bits == ~0u >> (32 - WARP_KEYS); }

    // For a word of V: ones in the half of each seen key.
    GYRE_INLINE u32 mask(u32 pair) const { return (bits >> 2 * pair & 1 ? 0xffffu : 0) | (bits >> 2 * pair & 2 ? 0xffff0000u : 0); }
};

// From shared memory, aligned to their size.
template <int Words>
GYRE_INLINE void load_piece(u32* words, const void* from) {
    if constexpr (Words == 4) set_words(words, *static_cast<const uint4*>(from));
    else if constexpr (Words == 2) words[0] = static_cast<const uint2*>(from)->x, words[1] = static_cast<const uint2*>(from)->y;
    else words[0] = *static_cast<const u32*>(from);
}

template <int Count, class Work>
GYRE_INLINE void unrolled(Work work) {
    if constexpr (Count > 1) unrolled<Count - 1>(work);
    work(Count - 1);
}

// Calls `multiply(step, b)` with what `load(step, b)` brings, which it asks for `Ahead` steps early.
template <int Steps, int Words, int Ahead, class Load, class Multiply>
GYRE_INLINE void stream_operand(Load load, Multiply multiply) {
    u32 b[Ahead + 1][Words];
    // The compiler would not unroll one loop of so many steps.
    constexpr int BATCH = 8;
#pragma unroll
    for (int step = 0; step < Ahead; ++step) load(step, b[step]);
    unrolled<(Steps + BATCH - 1) / BATCH>([&](int batch) {
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
            const int step = batch * BATCH + i;
            if (step + Ahead < Steps) load(step + Ahead, b[(step + Ahead) % (Ahead + 1)]);
            pin_order();
            if (step < Steps) multiply(step, b[step % (Ahead + 1)]);
        }
    });
}
