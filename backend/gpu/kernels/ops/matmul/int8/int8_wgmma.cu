// The INT8 GEMM for Hopper: persistent and warp-specialized, with TMA and wgmma.
//
// Two producer threads feed a multistage pipeline. That of the weights starts before the previous kernel ends. Two
// consumer warpgroups take the CTA's tiles in ping-pong, so that one multiplies while the other runs its F32 epilogue,
// which would otherwise idle the tensor cores. The CTAs of a cluster have neighbouring tiles along M, and each
// multicasts a part of their common weights.
//
// TILE_M, TILE_N, STAGES, CLUSTER. COOPERATIVE: the consumers instead take half of each tile, which ends sooner if a CTA
// has only one. STRIP: as in `problem.cuh`. Rows of both operands are 16-byte aligned. Experts need a cluster of one.
#include "arch/hopper.cuh"
#include "ops/matmul/int8/fragments.cuh"
#include "ops/matmul/next_weights.cuh"

using namespace hopper;

struct Int8WgmmaParams {
    TensorMap quants;
    TensorMap weights[3];
    Int8Params gemm;
    NextWeights next_weights;
    // Tiles of a whole cluster, over all splits. Unused with experts.
    int tiles;
    // Whether a box of weights is one strip, and not all that a CTA loads of a stage.
    int has_strips;
    // Whether the weights may be read before the previous kernel ends.
    int is_hazard_free;
    // Whether all the tiles that read the same weights run together. The L2 cache then drops those first, and keeps the
    // activations.
    int reads_weights_once;
};

constexpr int TILE_K = 128;
constexpr int CONSUMERS = 2;
// The consumers that share a tile.
constexpr int SHARERS = COOPERATIVE ? CONSUMERS : 1;
constexpr int M_SUBTILES = TILE_M / SHARERS / 64;
constexpr int OWN_COLUMNS = TILE_N / CLUSTER;
// A tile for few rows leaves half the registers to the small kernels between two GEMMs, so that the second can start
// beside them. Otherwise the producers are a warpgroup, which gives its registers to the consumers.
constexpr bool IS_SMALL = TILE_M == 64;
constexpr int THREADS = CONSUMERS * WARPGROUP + (IS_SMALL ? 2 * WARP : WARPGROUP);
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

GYRE_INLINE bool has_experts(const Int8Params& p) { return CLUSTER == 1 && p.sorted.tiles; }

// The whole warp must call it.
GYRE_INLINE int tile_count(const Int8WgmmaParams& p) {
    return has_experts(p.gemm) ? shuffle(Tile::sorted_count(p.gemm, TILE_N), 0) : p.tiles;
}

GYRE_INLINE Tile block_tile(const Int8Params& p, int index) {
    Tile tile(p, index, CLUSTER * TILE_M, TILE_N, has_experts(p));
    tile.row += cluster_rank() * TILE_M;
    return tile;
}

// Calls `load(start of the K tile, stage, its barrier)` for each K tile, once a stage is free for its `bytes`.
template <class Load>
GYRE_INLINE void produce(const Tile& tile, Shared& shared, PipelineState<STAGES>& at, int bytes, Load load) {
#pragma unroll 1
    for (int start = tile.start; start < tile.end; start += TILE_K, at.advance()) {
        shared.emptied[at.stage].wait(at.parity ^ 1);
        shared.filled[at.stage].arrive_expecting(bytes);
        load(start, shared.stages[at.stage], shared.filled[at.stage]);
    }
}

GYRE_INLINE void load_weights(const Int8WgmmaParams& p, Shared& shared) {
    constexpr int STRIPS = OWN_COLUMNS / STRIP;
    const int own_start = cluster_rank() * OWN_COLUMNS, tiles = tile_count(p);
    if (!is_elected()) return;
    PipelineState<STAGES> at;
    for (int index = blockIdx.x / CLUSTER; index < tiles; index += gridDim.x / CLUSTER) {
        const Tile tile = block_tile(p.gemm, index);
        // Each strip's first row, and in the lowest two bits its matrix. The producer has few registers.
        u32 strips[STRIPS];
#pragma unroll
        for (int i = 0; i < STRIPS; ++i) {
            const Place place(p.gemm, tile.column + own_start + i * STRIP, STRIP);
            strips[i] = 4 * u32(tile.expert * p.gemm.matrices[0].n + place.column) + place.matrix;
        }
        produce(tile, shared, at, TILE_N * TILE_K, [&](int start, Stage& stage, MBarrier& filled) {
            pin(strips);
#pragma unroll
            for (int i = 0; i < STRIPS; ++i) {
                if (i > 0 && !p.has_strips) break;
                tma_stream<CLUSTER>(stage.weights[own_start + i * STRIP], p.weights[strips[i] % 4], start, strips[i] / 4, filled, p.reads_weights_once);
            }
        });
    }
    if constexpr (IS_SMALL) {
        // Steps back to the last stage that was filled.
        at.skip(2 * STAGES - 1);
        p.next_weights.prefetch_until([&] { return shared.emptied[at.stage].has_ended(at.parity); });
    }
}

GYRE_INLINE void load_quants(const Int8WgmmaParams& p, Shared& shared) {
    pdl_wait();
    const int tiles = tile_count(p);
    if (!is_elected()) return;
    PipelineState<STAGES> at;
    for (int index = blockIdx.x / CLUSTER; index < tiles; index += gridDim.x / CLUSTER) {
        const Tile tile = block_tile(p.gemm, index);
        produce(tile, shared, at, TILE_M * TILE_K, [&](int start, Stage& stage, MBarrier& filled) { tma_load<1>(stage.quants, p.quants, start, tile.row, filled); });
    }
}

GYRE_INLINE void consume(const Int8Params& p, int tiles, Shared& shared, int consumer) {
    const int thread = threadIdx.x % WARPGROUP, lane = thread % WARP;
    const int first = blockIdx.x / CLUSTER, stride = gridDim.x / CLUSTER;
    const int first_row = COOPERATIVE ? consumer * 64 * M_SUBTILES : 0;
    const auto release = [&](u32 stage) {
        if (lane < CLUSTER) shared.emptied[stage].arrive_in(lane);
    };

    PipelineState<STAGES> at;
    for (int index = first, owner = 0; index < tiles; index += stride, owner ^= 1) {
        const Tile tile = block_tile(p, index);
        const int k_tiles = divide_up(tile.end - tile.start, TILE_K);
        if (!COOPERATIVE && owner != consumer) {
            at.skip(k_tiles);
            continue;
        }

        const int row = first_row + thread / WARP * 16 + lane / 4, column = lane % 4 * 2;
        const auto row_of = [](int r) { return r / 2 * 64 + r % 2 * 8; };
        float scales[2 * M_SUBTILES];
#pragma unroll
        for (int r = 0; r < 2 * M_SUBTILES; ++r) scales[r] = tile.row_scale(p, row + row_of(r));
        ColumnTerms* const terms = shared.terms[consumer];
        constexpr int TERM_PASSES = (TILE_N + WARPGROUP - 1) / WARPGROUP;
        ColumnTerms held[TERM_PASSES];
#pragma unroll
        for (int i = 0; i < TERM_PASSES; ++i) held[i] = tile.terms(p, thread + i * WARPGROUP, STRIP);

        // A phase bit tells only two passes apart, so a consumer may not look at the pipeline before its turn.
        if (!COOPERATIVE && index != first) sync_named(TURN + consumer, CONSUMERS * WARPGROUP);
        // Half a tile leaves the registers to hold its residual.
        float2 residuals[2 * M_SUBTILES][COOPERATIVE ? TILE_N / 8 : 1];
        if constexpr (COOPERATIVE) {
#pragma unroll
            for (int i = 0; i < 2 * M_SUBTILES * TILE_N / 8; ++i) {
                const int r = i / (TILE_N / 8), c = i % (TILE_N / 8);
                residuals[r][c] = residual_pair(p, tile.result_row(p, row + row_of(r)), tile.column + column + 8 * c);
            }
        } else if (p.residual && tile.split == 0 && thread < min(TILE_M, p.m - tile.row)) {
            const int n = p.matrices[0].n;
            prefetch(p.residual + i64(tile.row + thread) * n + tile.column, 4 * min(TILE_N, n - tile.column));
        }
        int acc[M_SUBTILES][TILE_N / 2] = {};
        u32 previous = 0;
#pragma unroll 1
        for (int k_tile = 0; k_tile < k_tiles; ++k_tile, at.advance()) {
            const Stage& stage = shared.stages[at.stage];
            const u64 quants = smem_descriptor(stage.quants[first_row]), weights = smem_descriptor(stage.weights);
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
        if (!COOPERATIVE && index + stride < tiles) arrive_named(TURN + (consumer ^ 1), CONSUMERS * WARPGROUP);

        sync_named(TERMS + consumer, WARPGROUP);
#pragma unroll
        for (int i = 0; i < TERM_PASSES; ++i) {
            if (thread + i * WARPGROUP < TILE_N) terms[thread + i * WARPGROUP] = held[i];
        }
        int rows[2 * M_SUBTILES];
#pragma unroll
        for (int r = 0; r < 2 * M_SUBTILES; ++r) rows[r] = tile.result_row(p, row + row_of(r));
        sync_named(TERMS + consumer, WARPGROUP);
        wgmma_wait<0>();
#pragma unroll
        for (int subtile = 0; subtile < M_SUBTILES; ++subtile) pin(acc[subtile]);
        release(previous);

        constexpr int BATCH = IS_SMALL || TILE_N > 128 ? 1 : 4;
        store_fragments<TILE_N / 8, STRIP, BATCH>(
            p, tile.split, rows, scales, tile.column + column,
            [&](int r, int c) { return make_int2(acc[r / 2][4 * c + r % 2 * 2], acc[r / 2][4 * c + r % 2 * 2 + 1]); },
            [&](int offset) { return terms[column + offset]; },
            [&](int r, int c) { return COOPERATIVE ? residuals[r][COOPERATIVE * c] : residual_pair(p, rows[r], tile.column + column + 8 * c); });
    }
}

GYRE_KERNEL(THREADS, IS_SMALL ? 2 : 1) __cluster_dims__(CLUSTER, 1, 1) gyre_int8_wgmma(const __grid_constant__ Int8WgmmaParams p) {
    Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
    // The shuffle tells the compiler that a warp agrees on its role, which keeps operand descriptions in uniform registers.
    const int warp = shuffle(threadIdx.x / WARP, 0), producer = warp - CONSUMERS * WARPGROUP / WARP;
    if (threadIdx.x == 0) {
        prefetch_map(p.quants);
        prefetch_map(p.weights[0]);
        for (int stage = 0; stage < STAGES; ++stage) {
            shared.filled[stage].init(2);
            shared.emptied[stage].init(CLUSTER * SHARERS * WARPGROUP / WARP);
        }
        MBarrier::publish();
    }
    sync_cluster();
    if (!p.is_hazard_free) pdl_wait();
    pdl_launch_dependents();

    // No block may end while another can still write to its barriers, hence the last cluster barrier.
    if (producer >= 0) {
        if constexpr (!IS_SMALL) shrink_registers<24>();
        if (producer == 0) load_weights(p, shared);
        if (producer == 1) load_quants(p, shared);
        sync_warp();
        sync_cluster();
    } else {
        if constexpr (!IS_SMALL) grow_registers<240>();
        pdl_wait();
        consume(p.gemm, tile_count(p), shared, warp / (WARPGROUP / WARP));
        sync_cluster();
    }
}
