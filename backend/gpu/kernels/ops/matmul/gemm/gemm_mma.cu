// The prefill GEMM of GGUF weights on the MMA atom, for Turing and later.
//
// Lanes load their weights straight from global memory. The packed activations come through a multistage pipeline, with
// a stage for each K subtile.
//
// FORMATS, TILE_M, PROMOTION_INTERVAL.
#include "ops/matmul/gemm/f16_tiles.cuh"

constexpr int THREADS = TILE_WARPS * WARP;
using Subtile = uint4[TILE_M * SUBTILE_VECTORS];

// Rows past the tile's last keep what they held, and their accumulators are dropped.
GYRE_INLINE void fetch(Subtile& stage, const GemmParams& p, const Tile& tile, int k_tile, int subtile) {
#pragma unroll
    for (int pass = 0; pass < TILE_M * SUBTILE_VECTORS / THREADS; ++pass) {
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

GYRE_KERNEL(THREADS, 2) gyre_gemm_mma(const GYRE_IN_PLACE GemmParams p) {
    __shared__ Subtile stages[K_SUBTILES];
    __shared__ RowInfo infos[TILE_M];
    // Here they take no registers.
    __shared__ TileScheduler scheduler;
    __shared__ Tile tile;
    __shared__ bool has_tile;
    begin_kernel();
    if (threadIdx.x == 0) scheduler = TileScheduler::start(p);
    const int own = Atom::first_row(threadIdx.x);
    while (true) {
        if (threadIdx.x == 0) has_tile = scheduler.take(p, tile);
        __syncthreads();
        if (!has_tile) return;
#pragma unroll
        for (int subtile = 0; subtile < K_SUBTILES - 1; ++subtile) fetch(stages[subtile], p, tile, tile.first_k_tile, subtile);
        if (int(threadIdx.x) < tile.rows.count) infos[threadIdx.x] = p.packed.infos[tile.rows.first + threadIdx.x];
        __syncthreads();

        const auto row = [&](int half, int k_tile) {
            const GemmMatrix& matrix = p.matrices[tile.matrix(p, half)];
            const int column = min(tile.column(p, half) + own, matrix.columns - 1);
            return matrix.weights + (tile.rows.expert * matrix.columns + column) * matrix.row_stride + k_tile * matrix.k_tile_bytes;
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
                    ptx::cp_async_wait<K_SUBTILES - 2>();
#endif
                    // This subtile has now arrived, and every thread is done with the one before it.
                    __syncthreads();
                    const int ahead = subtile + K_SUBTILES - 1;
                    fetch(stages[ahead % K_SUBTILES], p, tile, k_tile + ahead / K_SUBTILES, ahead % K_SUBTILES);
                    SubtileFragments operands;
                    held.unpack(operands, subtile);
                    multiply(acc, operands, stages[subtile], tile.rows.count);
                }
                // Keeping the interval's end would take a register.
                if (u32(++k_tile - tile.first_k_tile) % PROMOTION_INTERVAL == 0) break;
            }
            exponents.restore(acc);
            store_overflows(p, tile, own, infos, finish_interval(p, tile, k_tile, own, infos, acc));
        } while (k_tile < tile.end_k_tile);
        __syncthreads();
    }
}
