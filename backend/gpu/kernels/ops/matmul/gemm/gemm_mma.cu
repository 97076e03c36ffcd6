// GGUF weights times staged rows on mma.sync, for the matrix cores of Turing and later.
//
// Lanes load their weights straight from global memory, and the block's ring has a stage for each slice of a step.
//
// FORMAT, TILE_ROWS, CHAIN_STEPS.
#include "ops/matmul/gemm/stream_k.cuh"

constexpr int THREADS = TILE_WARPS * WARP;
using Slice = uint4[TILE_ROWS * SLICE_PIECES];

// The rows past the tile's last keep what they held, and their sums are dropped.
GYRE_INLINE void fetch(Slice& stage, const GemmParams& p, const Tile& tile, int step, int slice) {
#pragma unroll
    for (int pass = 0; pass < TILE_ROWS * SLICE_PIECES / THREADS; ++pass) {
        const int piece = pass * THREADS + threadIdx.x;
        if (step >= tile.end_step || piece >= tile.rows.count * SLICE_PIECES) continue;
        const uint4* const from = reinterpret_cast<const uint4*>(p.staged.at(step * STEP_SLICES + slice, tile.rows.first)) + piece;
#if GYRE_CP_ASYNC
        ptx::cp_async(stage + piece, from, 16);
#else
        stage[piece] = *from;
#endif
    }
#if GYRE_CP_ASYNC
    ptx::cp_async_commit();
#endif
}

GYRE_INLINE void multiply(Sums& sums, const SliceOperands& weights, const Slice& stage, int count) {
    const u32 lane = threadIdx.x % WARP, piece = lane % 8 * SLICE_PIECES + (lane / 8 ^ lane % 8);
    const uint4* const own_pieces[] = {stage + piece, stage + (piece ^ 4)};
#pragma unroll
    for (int top = 0; top < TILE_ROWS; top += 32) {
        if (top >= count) break;
#pragma unroll
        for (int i = 0; i < SLICE_PRODUCTS; i += 2) {
#pragma unroll
            for (int row = top; row < top + 32; row += 8) {
                u32 words[4];
                ptx::ldmatrix(words, own_pieces[i / 2] + row * SLICE_PIECES);
                mma_16x8x16<false>(sums + row / 2, weights[i], words[0], words[1]);
                mma_16x8x16<false>(sums + row / 2, weights[i + 1], words[2], words[3]);
            }
        }
    }
}

GYRE_KERNEL(THREADS, 2) gyre_gemm_mma(const __grid_constant__ GemmParams p) {
    __shared__ Slice ring[STEP_SLICES];
    __shared__ Place places[TILE_ROWS];
    // Here they take no registers.
    __shared__ Schedule schedule;
    __shared__ Tile tile;
    __shared__ bool has_tile;
    begin_kernel();
    if (threadIdx.x == 0) schedule = Schedule::start(p);
    const int own = threadIdx.x / 4;
    while (true) {
        if (threadIdx.x == 0) has_tile = schedule.take(p, tile);
        __syncthreads();
        if (!has_tile) return;
#pragma unroll
        for (int slice = 0; slice < STEP_SLICES - 1; ++slice) fetch(ring[slice], p, tile, tile.first_step, slice);
        if (int(threadIdx.x) < tile.rows.count) places[threadIdx.x] = p.staged.places[tile.rows.first + threadIdx.x];
        __syncthreads();

        const auto row = [&](int half, int step) {
            const GemmMatrix& matrix = p.matrices[tile.matrix(p, half)];
            const int column = min(tile.column(p, half) + own, matrix.columns - 1);
            return matrix.weights + (tile.rows.expert * matrix.columns + column) * matrix.row_stride + step * matrix.step_bytes;
        };
        int step = tile.first_step;
        do {
            Sums sums = {};
            ChainExponents exponents;
#pragma unroll 1
            for (const int end = tile.chain_end(step); step < end; ++step) {
                StepWeights held;
                held.load<false>(p.matrices[tile.first_matrix].format, {row(0, step), row(1, step)}, p.runs - step * STEP_RUNS, exponents);
#pragma unroll
                for (int slice = 0; slice < STEP_SLICES; ++slice) {
#if GYRE_CP_ASYNC
                    ptx::cp_async_wait<STEP_SLICES - 2>();
#endif
                    // This slice is now whole, and every thread is done with the one before it.
                    __syncthreads();
                    const int ahead = slice + STEP_SLICES - 1;
                    fetch(ring[ahead % STEP_SLICES], p, tile, step + ahead / STEP_SLICES, ahead % STEP_SLICES);
                    SliceOperands operands;
                    held.unpack(operands, slice);
                    multiply(sums, operands, ring[slice], tile.rows.count);
                }
            }
            exponents.restore(sums);
            tile.store_overflows(p, own, places, tile.finish(p, step, own, places, sums));
        } while (step < tile.end_step);
        __syncthreads();
    }
}
