// The prefill GEMM of GGUF weights on the MMA atom.
//
// Lanes load their weights straight from global memory. The packed activations come through a multistage pipeline, with
// a K subtile in each stage.
//
// FORMATS, TILE_M, PROMOTION_INTERVAL.
#include "ops/matmul/gemm/f16_tiles.cuh"
#if GYRE_HIP
#include "ops/matmul/gemm/strip_atoms.cuh"
#endif

constexpr int THREADS = TILE_WARPS * WARP;
using Subtile = uint4[TILE_M * SUBTILE_VECTORS];
constexpr int PASSES = TILE_M * SUBTILE_VECTORS / THREADS;

#if GYRE_HIP
constexpr int STAGES = 2;
static_assert(STAGES * sizeof(Subtile) >= TILE_WARPS * sizeof(StripBuffer), "the stages serve as the strips' buffers");

// What a stage adds to the packed rows' swizzle. On RDNA3, neighbouring lanes read rows that are eight apart.
GYRE_INLINE u32 lower_swizzle(u32 row) { return row / 8 % 2 * 4; }

// Registers hold a subtile from `fetch` to `deposit`. What lies past the tile repeats its end, so that no load needs a branch.
struct SubtileLoader {
    u32 held[PASSES][4];

    GYRE_INLINE void fetch(Subtile&, const GemmParams& p, const Tile& tile, int k_tile, int subtile) {
        const u8* const first = p.packed.at(min(k_tile, p.k_tiles - 1) * K_SUBTILES + subtile, tile.rows.first);
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) load_wide<4>(held[pass], first + 16 * min(pass * THREADS + threadIdx.x, tile.rows.count * SUBTILE_VECTORS - 1u));
    }

    GYRE_INLINE void deposit(Subtile& stage) const {
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) stage[pass * THREADS + (threadIdx.x ^ lower_swizzle(threadIdx.x / SUBTILE_VECTORS))] = make_uint4(held[pass][0], held[pass][1], held[pass][2], held[pass][3]);
    }
};

// The lane's row `r` is in this half of the tile, and there is this row.
GYRE_INLINE int half_of(int) { return atom_half(); }
GYRE_INLINE int row_in_half(int r) { return 8 * (first_warp_of_wave() + r % WAVE_WARPS) + atom_row(); }

// An MMA takes one vector of a quarter from each of a row's lanes. It skips no rows: the compiler would move MMAs past such
// a branch, and spill their operands.
GYRE_INLINE void multiply(Accumulators& acc, const SubtileFragments& weights, const Subtile& stage, int) {
    using Atom = Mma<Float16<false>, 16 * MmaLayout::ROW_LANES>;
    constexpr int STEPS = SUBTILE_VECTORS / Atom::K_VECTORS, ACROSS = TILE_M / Atom::N, LOADS = STEPS * ACROSS;
    // So many fragments of activations are in flight.
    constexpr int AHEAD = 4;
    u32 a[WAVE_WARPS][Atom::A_WORDS], b[AHEAD][Atom::B_WORDS];
    const auto make_a = [&](int step) {
#pragma unroll
        for (int warp = 0; warp < WAVE_WARPS; ++warp) {
            const int r = warp + step / 2, first = step % 2 * 2;
            const u32 share[] = {weights[first][r], weights[first][2 + r], weights[first + 1][r], weights[first + 1][2 + r]};
            Atom::assemble_a(a[warp], share);
        }
    };
    const auto load_b = [&](int i) {
        const uint4* const rows = stage + i % ACROSS * Atom::N * SUBTILE_VECTORS;
        Atom::load_b(b[i % AHEAD], threadIdx.x % Atom::LANES, [&](u32 row, u32 lane) { return rows + (row * SUBTILE_VECTORS + (STEPS * lane ^ i / ACROSS ^ row % 8 ^ lower_swizzle(row))); });
    };
#pragma unroll
    for (int i = 0; i < AHEAD; ++i) load_b(i);
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
        if (i % ACROSS == 0) make_a(i / ACROSS);
        pin_order();
#pragma unroll
        for (int warp = 0; warp < WAVE_WARPS; ++warp) Atom::multiply(acc + warp * STRIP_ACCS + i % ACROSS * Atom::ACCS, a[warp], b[i % AHEAD]);
        if (i + AHEAD < LOADS) load_b(i + AHEAD);
    }
    pin_order();
}
#else
constexpr int STAGES = K_SUBTILES;
using Atom = Mma<Float16<false>>;

// Rows past the tile's last keep what they held, and their accumulators are dropped.
struct SubtileLoader {
    GYRE_INLINE void fetch(Subtile& stage, const GemmParams& p, const Tile& tile, int k_tile, int subtile) const {
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
            const int vector = pass * THREADS + threadIdx.x;
            if (k_tile >= tile.end_k_tile || vector >= tile.rows.count * SUBTILE_VECTORS) continue;
            const uint4* const from = reinterpret_cast<const uint4*>(p.packed.at(k_tile * K_SUBTILES + subtile, tile.rows.first)) + vector;
#if GYRE_CP_ASYNC
            ptx::cp_async(stage + vector, from, 16);
#else
            stage[vector] = *from;
#endif
        }
#if GYRE_CP_ASYNC
        ptx::cp_async_commit();
#endif
    }

    GYRE_INLINE void deposit(Subtile&) const {}
};

GYRE_INLINE int half_of(int r) { return r; }
GYRE_INLINE int row_in_half(int) { return Strip::first_row(threadIdx.x); }

GYRE_INLINE void multiply(Accumulators& acc, const SubtileFragments& weights, const Subtile& stage, int count) {
    const auto swizzled = [&](u32 row, u32 vector, int i) { return stage + (row * SUBTILE_VECTORS + (vector ^ row) ^ Atom::K_VECTORS * i); };
#pragma unroll
    for (int top = 0; top < TILE_M; top += 32) {
        if (top >= count) break;
#pragma unroll
        for (int i = 0; i < SUBTILE_MMAS; i += Atom::B_ATOMS) {
#pragma unroll
            for (int first = top; first < top + 32; first += Atom::N) {
                u32 b[Atom::B_ATOMS * Atom::B_WORDS];
                Atom::load_b_along_k(b, threadIdx.x % WARP, [&](u32 row, u32 vector) { return swizzled(row, vector, i) + first * SUBTILE_VECTORS; });
#pragma unroll
                for (int j = 0; j < Atom::B_ATOMS; ++j) Atom::multiply(acc + first / Atom::N * Atom::ACCS, weights[i + j], b + j * Atom::B_WORDS);
            }
        }
    }
}
#endif

GYRE_SCALING_KERNEL(THREADS, 2) gyre_gemm_mma(const GYRE_IN_PLACE GemmParams p) {
    __shared__ Subtile stages[STAGES];
    __shared__ RowInfo infos[TILE_M];
    // Here they take no registers.
    __shared__ TileScheduler scheduler;
    __shared__ Tile shared_tile;
    __shared__ bool has_tile;
    begin_kernel();
    if (threadIdx.x == 0) scheduler = TileScheduler::start(p);
#if !GYRE_HIP
    const int own = Strip::first_row(threadIdx.x);
#endif
    while (true) {
        if (threadIdx.x == 0) has_tile = scheduler.take(p, shared_tile);
        __syncthreads();
        if (!has_tile) return;
#if GYRE_HIP
        // AMD has scalar registers for it.
        const Tile tile = shared_tile;
#else
        const Tile& tile = shared_tile;
#endif
        SubtileLoader loader;
#pragma unroll
        for (int subtile = 0; subtile < STAGES - 1; ++subtile) loader.fetch(stages[subtile], p, tile, tile.first_k_tile, subtile), loader.deposit(stages[subtile]);
        if (int(threadIdx.x) < tile.rows.count) infos[threadIdx.x] = p.packed.infos[tile.rows.first + threadIdx.x];
        __syncthreads();

        const auto row = [&](int r, int k_tile) {
            const GemmMatrix& matrix = p.matrices[tile.matrix(p, half_of(r))];
            const int column = min(tile.column(p, half_of(r)) + row_in_half(r), matrix.columns - 1);
            return in_global(matrix.weights) + (tile.rows.expert * matrix.columns + column) * matrix.row_stride + k_tile * matrix.k_tile_bytes;
        };
        int k_tile = tile.first_k_tile;
        do {
            Accumulators acc = {};
            IntervalExponents exponents;
#pragma unroll 1
            while (k_tile < tile.end_k_tile) {
                KTileWeights<ONLY_FORMAT> held;
                held.load<false>(p.matrices[tile.first_matrix].format, {row(0, k_tile), row(1, k_tile)}, p.sub_blocks - k_tile * K_TILE_SUB_BLOCKS, exponents);
#pragma unroll
                for (int subtile = 0; subtile < K_SUBTILES; ++subtile) {
#if GYRE_CP_ASYNC
                    ptx::cp_async_wait<STAGES - 2>();
#endif
                    // This subtile has now arrived, and every thread is done with the one before it.
                    __syncthreads();
                    const int ahead = subtile + STAGES - 1;
                    loader.fetch(stages[ahead % STAGES], p, tile, k_tile + ahead / K_SUBTILES, ahead % K_SUBTILES);
                    SubtileFragments operands;
                    held.unpack(operands, subtile);
                    multiply(acc, operands, stages[subtile % STAGES], tile.rows.count);
                    loader.deposit(stages[ahead % STAGES]);
                }
                ++k_tile;
#ifdef PROMOTION_INTERVAL
                // Keeping the interval's end would take a register.
                if (u32(k_tile - tile.first_k_tile) % PROMOTION_INTERVAL == 0) break;
#endif
            }
            exponents.restore(acc);
#if GYRE_HIP
            Accumulators strip;
            __syncthreads();
            move_to_strip(strip, acc, reinterpret_cast<StripBuffer*>(stages));
            const int own = Strip::first_row(late_thread());
            store_overflows(p, tile, own, infos, tile.finish<true>(p, own, infos, strip));
#else
            store_overflows(p, tile, own, infos, finish_interval(p, tile, k_tile, own, infos, acc));
#endif
        } while (k_tile < tile.end_k_tile);
        __syncthreads();
    }
}
