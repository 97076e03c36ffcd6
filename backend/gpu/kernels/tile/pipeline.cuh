// The multistage pipeline that moves tiles from global to shared memory, ahead of their use.
#pragma once
#include "arch/primitives.cuh"

// Rows of `Bytes` bytes, in vectors of 16. An XOR swizzle makes one vector of eight consecutive rows cover all the
// banks.
template <int Rows, int Bytes>
struct SharedTile {
    static constexpr int VECTORS = Bytes / 16;
    static_assert(VECTORS == 4 || VECTORS == 8, "the permutation is for rows of 64 or 128 bytes");

    uint4 vectors[Rows * VECTORS];

    // Rows that are a multiple of eight apart share their swizzle. Passing that part as `skipped_rows` makes it a
    // constant offset.
    GYRE_INLINE uint4& at(int row, int vector, int skipped_rows = 0) {
        uint4* const first = vectors + row * VECTORS + (vector ^ (u32(row) * VECTORS / 8 % VECTORS));
        return first[skipped_rows * VECTORS];
    }
};

// Fills a SharedTile in two moves, between which the loads are in flight. With `Aligned`, each row starts and
// ends at a multiple of 16 bytes.
template <int Rows, int Bytes, int Threads, bool Aligned>
struct TileLoader {
    using Shared = SharedTile<Rows, Bytes>;
    static constexpr int ROWS_AT_ONCE = Threads / Shared::VECTORS;
    static constexpr int PASSES = (Rows + ROWS_AT_ONCE - 1) / ROWS_AT_ONCE;
    static constexpr bool IS_ASYNC = GYRE_CP_ASYNC && Aligned;
    static_assert(ROWS_AT_ONCE % 8 == 0 && (PASSES == 1 || Rows % ROWS_AT_ONCE == 0), "passes must tile the rows");

    const int row = threadIdx.x / Shared::VECTORS;
    const int vector = threadIdx.x % Shared::VECTORS;
    // The thread's vector of the next K tile, and the bytes from there to the end of the row. Where that would lie past
    // the end, the pointer stays within the row. Advancing pointers in place takes fewer registers than adding offsets.
    const i8* sources[PASSES];
    int left;
    uint4 held[PASSES];

    // `source(r)` is where row r of the tile starts. Its K tiles cover the bytes from `start`, and those from `end` on
    // are zero.
    template <class Source>
    GYRE_INLINE TileLoader(int start, int end, Source source) : left(end - start - 16 * vector) {
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) sources[pass] = source(min(row + pass * ROWS_AT_ONCE, Rows - 1)) + (left > 0 ? end - left : 0);
    }

    GYRE_INLINE bool is_idle() const { return Rows < ROWS_AT_ONCE && row >= Rows; }

    // Starts to load the next K tile.
    GYRE_INLINE void fetch(Shared& tile) {
        if (is_idle()) return;
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
            if constexpr (IS_ASYNC) {
#if GYRE_CP_ASYNC
                ptx::cp_async(&tile.at(row, vector, pass * ROWS_AT_ONCE), sources[pass], left > 0 ? 16 : 0);
#endif
            } else if constexpr (Aligned) {
                held[pass] = make_uint4(0, 0, 0, 0);
                if (left > 0) held[pass] = *reinterpret_cast<const uint4*>(sources[pass]);
            } else {
                u32 words[4] = {};
#pragma unroll
                for (int i = 0; i < 16; ++i) {
                    if (i < left) words[i / 4] |= u32(u8(sources[pass][i])) << 8 * (i % 4);
                }
                held[pass] = make_uint4(words[0], words[1], words[2], words[3]);
            }
            sources[pass] += left > Bytes ? u32(Bytes) : 0u;
        }
        left -= Bytes;
    }

    GYRE_INLINE void deposit(Shared& tile) {
        if constexpr (!IS_ASYNC) {
            if (is_idle()) return;
#pragma unroll
            for (int pass = 0; pass < PASSES; ++pass) tile.at(row, vector, pass * ROWS_AT_ONCE) = held[pass];
        }
    }
};

// Runs `k_tiles` K tiles through `Stages` stages. `fetch(k_tile, stage)` and `deposit(stage)` are the two moves of the
// loaders, and `begin(stage)` and `compute(stage)` see what they brought. The next fetch comes between those two, so
// `begin` is for reads that must not queue behind it. K tiles are fetched in order. A few past the last are fetched too,
// and must read nothing out of bounds: with no branch, the loads can be scheduled among the arithmetic.
//
// With `DepositsFirst`, registers hold one more K tile, which is deposited just before the next is fetched. That is for
// deposits with branches, past which AMD's compiler would sink the MMAs, so that they hid no latency.
template <int Stages, bool DepositsFirst = false, class Fetch, class Deposit, class Begin, class Compute>
GYRE_INLINE void run_pipeline(int k_tiles, Fetch fetch, Deposit deposit, Begin begin, Compute compute) {
    const auto start_loading = [&](int k_tile, int stage) {
        fetch(k_tile, stage);
#if GYRE_CP_ASYNC
        ptx::cp_async_commit();
#endif
    };
#pragma unroll
    for (int k_tile = 0; k_tile < Stages - 1; ++k_tile) {
        start_loading(k_tile, k_tile);
        deposit(k_tile);
    }
    int stage = 0, spare = Stages - 1;
    static_assert(!(DepositsFirst && GYRE_CP_ASYNC), "an asynchronous copy would overwrite the stage in use");
    if constexpr (DepositsFirst) fetch(Stages - 1, spare);
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles; ++k_tile) {
#if GYRE_CP_ASYNC
        ptx::cp_async_wait<Stages - 2>();
#endif
        // This stage is now whole, and every thread is done with the spare one.
        __syncthreads();
        begin(stage);
        if constexpr (DepositsFirst) deposit(spare), fetch(k_tile + Stages, stage);
        else start_loading(k_tile + Stages - 1, spare);
        compute(stage);
        if constexpr (!DepositsFirst) deposit(spare);
        spare = stage;
        stage = stage + 1 == Stages ? 0 : stage + 1;
    }
}
