// The INT8 GEMM for Hopper: persistent and warp-specialized, with TMA and wgmma.
//
// One producer thread feeds a multistage pipeline. Two consumer warpgroups take the CTA's tiles in ping-pong, so that
// one multiplies while the other runs its F32 epilogue, which would otherwise idle the tensor cores. The CTAs of a
// cluster have neighbouring tiles along M, and each multicasts a part of their common weights.
//
// TILE_M, TILE_N, STAGES, CLUSTER. Rows of both operands are 16-byte aligned.
#include "arch/hopper.cuh"
#include "ops/matmul/int8/problem.cuh"

using namespace hopper;

struct Int8WgmmaParams {
    TensorMap quants;
    TensorMap weights;
    Int8Params gemm;
    // Tiles of a whole cluster, over all splits.
    int tiles;
};

constexpr int TILE_K = 128;
constexpr int CONSUMERS = 2;
constexpr int M_SUBTILES = TILE_M / 64;
constexpr int OWN_COLUMNS = TILE_N / CLUSTER;
// Named barriers, one of each kind for each consumer.
constexpr int TURN = 1, TERMS = TURN + CONSUMERS;

struct Stage {
    i8 quants[TILE_M][TILE_K];
    i8 weights[TILE_N][TILE_K];
};

struct Shared {
    Stage stages[STAGES];
    ColumnTerms terms[CONSUMERS][TILE_N];
    MBarrier filled[STAGES];
    MBarrier emptied[STAGES];
};

GYRE_INLINE Tile block_tile(const Int8Params& p, int index) {
    Tile tile(p, index, CLUSTER * TILE_M, TILE_N);
    tile.row += cluster_rank() * TILE_M;
    return tile;
}

GYRE_INLINE void produce(const Int8WgmmaParams& p, Shared& shared) {
    const int own_start = cluster_rank() * OWN_COLUMNS;
    PipelineState<STAGES> at;
    for (int index = blockIdx.x / CLUSTER; index < p.tiles; index += gridDim.x / CLUSTER) {
        const Tile tile = block_tile(p.gemm, index);
        for (int start = tile.start; start < tile.end; start += TILE_K, at.advance()) {
            Stage& stage = shared.stages[at.stage];
            MBarrier& filled = shared.filled[at.stage];
            shared.emptied[at.stage].wait(at.parity ^ 1);
            filled.arrive_expecting(sizeof(Stage));
            tma_load<1>(stage.quants, p.quants, start, tile.row, filled);
            tma_load<CLUSTER>(stage.weights[own_start], p.weights, start, tile.column + own_start, filled);
        }
    }
}

GYRE_INLINE void consume(const Int8Params& p, int tiles, Shared& shared, int consumer) {
    const int thread = threadIdx.x % WARPGROUP, lane = thread % WARP;
    const int first = blockIdx.x / CLUSTER, stride = gridDim.x / CLUSTER;
    const auto release = [&](u32 stage) {
        if (lane < CLUSTER) shared.emptied[stage].arrive_in(lane);
    };

    PipelineState<STAGES> at;
    for (int index = first, owner = 0; index < tiles; index += stride, owner ^= 1) {
        const Tile tile = block_tile(p, index);
        const int k_tiles = divide_up(tile.end - tile.start, TILE_K);
        if (owner != consumer) {
            at.skip(k_tiles);
            continue;
        }

        const int row = tile.row + thread / WARP * 16 + lane / 4, column = lane % 4 * 2;
        const auto row_of = [](int r) { return r / 2 * 64 + r % 2 * 8; };
        float scales[2 * M_SUBTILES];
#pragma unroll
        for (int r = 0; r < 2 * M_SUBTILES; ++r) scales[r] = row_scale(p, row + row_of(r));
        ColumnTerms* const terms = shared.terms[consumer];
        constexpr int TERM_PASSES = (TILE_N + WARPGROUP - 1) / WARPGROUP;
        ColumnTerms held[TERM_PASSES];
#pragma unroll
        for (int i = 0; i < TERM_PASSES; ++i) held[i] = column_terms(p, tile.column + thread + i * WARPGROUP);

        // A phase bit tells only two passes apart, so a consumer may not look at the pipeline before its turn.
        if (index != first) sync_named(TURN + consumer, CONSUMERS * WARPGROUP);
        if (p.residual && p.splits == 1 && thread < min(TILE_M, p.m - tile.row)) {
            prefetch(p.residual + i64(tile.row + thread) * p.n + tile.column, 4 * min(TILE_N, p.n - tile.column));
        }
        int acc[M_SUBTILES][TILE_N / 2] = {};
        u32 previous = 0;
#pragma unroll 1
        for (int k_tile = 0; k_tile < k_tiles; ++k_tile, at.advance()) {
            const Stage& stage = shared.stages[at.stage];
            const u64 quants = smem_descriptor(stage.quants), weights = smem_descriptor(stage.weights);
            shared.filled[at.stage].wait(at.parity);
            wgmma_fence();
#pragma unroll
            for (int byte = 0; byte < TILE_K; byte += 32) {
#pragma unroll
                for (int subtile = 0; subtile < M_SUBTILES; ++subtile) {
                    wgmma_s8(acc[subtile], quants + (subtile * 64 * TILE_K + byte) / 16, weights + byte / 16, k_tile > 0 || byte > 0);
                }
            }
            wgmma_commit();
            wgmma_wait<1>();
            if (k_tile > 0) release(previous);
            previous = at.stage;
        }
        if (index + stride < tiles) arrive_named(TURN + (consumer ^ 1), CONSUMERS * WARPGROUP);

        sync_named(TERMS + consumer, WARPGROUP);
#pragma unroll
        for (int i = 0; i < TERM_PASSES; ++i) {
            if (thread + i * WARPGROUP < TILE_N) terms[thread + i * WARPGROUP] = held[i];
        }
        sync_named(TERMS + consumer, WARPGROUP);
        wgmma_wait<0>();
#pragma unroll
        for (int subtile = 0; subtile < M_SUBTILES; ++subtile) pin(acc[subtile]);
        release(previous);

        store_fragments<2 * M_SUBTILES, TILE_N / 8>(
            p, tile.split, row, tile.column + column, scales,
            [&](int r, int c) { return make_int2(acc[r / 2][4 * c + r % 2 * 2], acc[r / 2][4 * c + r % 2 * 2 + 1]); }, row_of,
            [&](int offset) { return terms[column + offset]; });
    }
}

GYRE_KERNEL((1 + CONSUMERS) * WARPGROUP, 1) __cluster_dims__(CLUSTER, 1, 1) gyre_int8_wgmma(const __grid_constant__ Int8WgmmaParams p) {
    Shared& shared = *reinterpret_cast<Shared*>(ptx::dynamic_shared());
    // The shuffle tells the compiler that a warp agrees on its role, which keeps operand descriptions in uniform registers.
    const int role = __shfl_sync(0xffffffffu, threadIdx.x / WARPGROUP, 0);
    if (threadIdx.x == 0) {
        prefetch_map(p.quants);
        prefetch_map(p.weights);
        for (int stage = 0; stage < STAGES; ++stage) {
            shared.filled[stage].init(1);
            shared.emptied[stage].init(CLUSTER * WARPGROUP / WARP);
        }
        MBarrier::publish();
    }
    sync_cluster();
    begin_kernel();

    // No block may end while another can still write to its barriers, hence the last cluster barrier.
    if (role == 0) {
        shrink_registers<40>();
        if (threadIdx.x == 0) produce(p, shared);
        __syncwarp();
        sync_cluster();
    } else {
        grow_registers<232>();
        consume(p.gemm, p.tiles, shared, role - 1);
        sync_cluster();
    }
}
