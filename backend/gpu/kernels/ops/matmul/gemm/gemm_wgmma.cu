// The GEMM of GGUF weights for Hopper, for small batches and for prefill: persistent and warp-specialized, with TMA and wgmma.
//
// One producer warp loads K tiles of weights as they are stored. Another announces output tiles and loads their packed
// activations. Each consumer warpgroup dequantizes its next K subtile of 64 rows of weights while the tensor cores
// multiply the last. Dequantizing takes issue slots from those, so each instruction in that loop counts.
//
// FORMATS, TILE_M, PROMOTION_INTERVAL. STAGE_SUBTILES: the K subtiles in a stage of activations.
#include "ops/matmul/gemm/f16_tiles.cuh"
#include "arch/hopper.cuh"
#include "ops/matmul/gemm/packing.cuh"
#include "ops/matmul/next_weights.cuh"

using namespace hopper;

constexpr int CONSUMER_THREADS = TILE_WARPS * WARP;
constexpr bool MAY_PACK = TILE_M <= 64;
constexpr int MAX_WEIGHT_STAGES = 11;
constexpr int ROW_STAGES = 4;
constexpr int TILE_STAGES = 4;
constexpr int K_TILE_STAGES = K_SUBTILES / STAGE_SUBTILES;
// Small tiles are often far from full, with experts above all. Where the code is short, it also has MMAs for fewer
// rows.
constexpr bool HAS_SHORT_MMAS = !IS_SHORT && TILE_M < 256 && !MIXES_FORMATS;
// A kernel for two formats has a mainloop for each.
constexpr int FIRST_FORMAT = LOWEST_BIT<FORMATS>, SECOND_FORMAT = LOWEST_BIT<FORMATS & FORMATS - 1>;
constexpr bool HAS_TWO_FORMATS = MIXES_FORMATS && FORMATS == (1ull << FIRST_FORMAT | 1ull << SECOND_FORMAT);

// TMA needs rows that start at multiples of 16 bytes. So one row of its tensor map is a group of 1 << shift rows of
// weights, enough to make that true. One box takes the same member of many groups, from the multiple of 16 before the K
// tile.
struct TmaRowGroup {
    int shift;
    // The width of a box.
    int pitch;
};

struct GemmWgmmaParams {
    TensorMap maps[3];
    GemmParams gemm;
    TmaRowGroup groups[3];
    int weight_stages;
    int weight_stage_bytes;
    // Just enough to keep the memory busy. More would only delay every other load and store on the card.
    int stages_in_flight;
    // Whether one tile covers the rows that meet each weight, or nearly so.
    int reads_weights_once;
    NextWeights next_weights;
    Packing packing;
};

// One thread releases a stage for each `Group` of the consumers' threads.
template <int Stages, int Group = WARP>
struct Pipeline {
    MBarrier filled[Stages];
    MBarrier emptied[Stages];

    GYRE_INLINE void init(int stage) {
        if (stage < Stages) filled[stage].init(1), emptied[stage].init(TILE_WARPS * WARP / Group);
    }

    // Each thread of the consumers calls it, once its group is done with the stage.
    GYRE_INLINE void release(u32 stage) {
        if (threadIdx.x % Group == 0) emptied[stage].arrive();
    }
};

// A tile passes through the pipeline once for each promotion interval, as the consumers have no registers left to count
// those.
struct TileStage {
    // One with no rows ends the work.
    Tile tile;
    int first_k_tile;
    int end_k_tile;
    alignas(16) RowInfo infos[TILE_M];
};

struct alignas(128) Shared {
    u8 rows[ROW_STAGES][STAGE_SUBTILES][TILE_M * SUBTILE_BYTES];
    TileStage tiles[TILE_STAGES];
    Pipeline<ROW_STAGES> row_pipeline;
    // Each reader releases a tile for itself, or racecheck sees no order between its reads and the next tile's writes.
    Pipeline<TILE_STAGES, 1> tile_pipeline;
    Pipeline<MAX_WEIGHT_STAGES> weight_pipeline;
    // When the first consumer warp has.
    MBarrier ended;
    float2 row_stats[TILE_WARPS];

    // Their size depends on the formats.
    GYRE_INLINE u8* weights() { return reinterpret_cast<u8*>(this + 1); }
};

static_assert(sizeof(Shared) == ROW_STAGES * STAGE_SUBTILES * TILE_M * SUBTILE_BYTES + 32 * TILE_M + 640, "the planner has this size");

struct WeightCursor {
    u32 stage = 0;
    u32 parity = 0;

    GYRE_INLINE void advance(const GemmWgmmaParams& p) {
        if (++stage == p.weight_stages) stage = 0, parity ^= 1;
    }
};

GYRE_INLINE void feed_weights(const GemmWgmmaParams& p, Shared& shared) {
    auto& stages = shared.weight_pipeline;
    WeightCursor at, oldest;
    int room = p.stages_in_flight;
    TileScheduler scheduler = TileScheduler::start(p.gemm);
    for (Tile tile; scheduler.take(p.gemm, tile);) {
        const GemmMatrix& matrix = p.gemm.matrices[tile.first_matrix];
        const TmaRowGroup group = p.groups[tile.first_matrix];
        // A lane copies one box.
        const int lane = threadIdx.x % WARP, half = lane % 2, member = lane / 2;
        const TensorMap& map = p.maps[tile.matrix(p.gemm, half)];
        const int group_index = (tile.rows.expert * matrix.columns + tile.column(p.gemm, half)) >> group.shift;
        u8* const box = shared.weights() + (half * HALF_N + member * (HALF_N >> group.shift)) * group.pitch;
#pragma unroll 1
        for (int k_tile = tile.first_k_tile; k_tile < tile.end_k_tile; ++k_tile, at.advance(p)) {
            if (--room < 0) stages.filled[oldest.stage].wait(oldest.parity), oldest.advance(p);
            stages.emptied[at.stage].wait(at.parity ^ 1);
            sync_warp();
            if (lane == 0) stages.filled[at.stage].arrive_expecting(2 * HALF_N * group.pitch);
            sync_warp();
            const int byte = (member * int(matrix.row_stride) + k_tile * matrix.k_tile_bytes) & ~15;
            if (member >> group.shift == 0) tma_stream(box + at.stage * p.weight_stage_bytes, map, byte / 2, group_index, stages.filled[at.stage], p.reads_weights_once);
        }
    }
    sync_warp();
    if (threadIdx.x % WARP != 0 || p.next_weights.bytes == 0) return;
    // Prefetches take the place of the loads in flight as those arrive.
    if (room <= 0) stages.filled[oldest.stage].wait(oldest.parity);
    p.next_weights.prefetch_until([&] { return shared.ended.has_ended(0); });
}

GYRE_INLINE void feed_rows(const GemmWgmmaParams& p, Shared& shared) {
    PipelineState<TILE_STAGES> tile_at;
    PipelineState<ROW_STAGES> at;
    TileScheduler scheduler = TileScheduler::start(p.gemm);
    Tile tile = {};
    bool is_first = true;
    for (int end = 0;; tile_at.advance()) {
        const bool goes_on = end < tile.end_k_tile;
        if (!goes_on && !scheduler.take(p.gemm, tile)) tile.rows.count = 0;
        const int first = goes_on ? end : tile.first_k_tile;
        end = interval_end(tile, first);
        TileStage& stage = shared.tiles[tile_at.stage];
        MBarrier& announced = shared.tile_pipeline.filled[tile_at.stage];
        shared.tile_pipeline.emptied[tile_at.stage].wait(tile_at.parity ^ 1);
        stage.tile = tile, stage.first_k_tile = first, stage.end_k_tile = end;
        // As late as it can be.
        if (is_first) pdl_wait();
        if (is_first && MAY_PACK && p.packing.counter) p.packing.await_rows(), fence_global_proxy_async();
        is_first = false;
        announced.arrive_expecting(tile.padded_count() * sizeof(RowInfo));
        if (tile.rows.count == 0) return;
        bulk_copy(stage.infos, p.gemm.packed.infos + tile.rows.first, tile.padded_count() * sizeof(RowInfo), announced);

        const int bytes = tile.padded_count() * SUBTILE_BYTES;
#pragma unroll 1
        for (int subtile = first * K_SUBTILES; subtile < end * K_SUBTILES; subtile += STAGE_SUBTILES, at.advance()) {
            MBarrier& filled = shared.row_pipeline.filled[at.stage];
            shared.row_pipeline.emptied[at.stage].wait(at.parity ^ 1);
            filled.arrive_expecting(STAGE_SUBTILES * bytes);
#pragma unroll
            for (int i = 0; i < STAGE_SUBTILES; ++i) bulk_copy(shared.rows[at.stage][i], p.gemm.packed.at(subtile + i, tile.rows.first), bytes, filled);
        }
    }
}

// Tells the compiler that a warp agrees on `value`, which keeps what depends on it in uniform registers.
GYRE_INLINE int warp_uniform(int value) { return shuffle(value, 0); }

struct Consumer {
    const GemmWgmmaParams& p;
    Shared& shared;
    // The lane's row within each half.
    const int own = Strip::first_row(threadIdx.x);
    // Counted over all tiles. It gives the stage of the activations' pipeline.
    u32 k_tiles_done = 0;
    WeightCursor weights_at;

    // Accumulates one promotion interval, of at least one K tile, for the tile's first `Rows` rows.
    template <int Rows, int Only = ONLY_FORMAT>
    GYRE_INLINE void multiply(const Tile& tile, int first_k_tile, int end_k_tile, Accumulators& all_acc) {
        auto& acc = reinterpret_cast<float(&)[Rows / 2]>(all_acc);
        const GemmMatrix& matrix = p.gemm.matrices[tile.first_matrix];
        const TmaRowGroup group = p.groups[tile.first_matrix];
        const int member = own & ((1 << group.shift) - 1), format = warp_uniform(matrix.format), k_tile_bytes = warp_uniform(matrix.k_tile_bytes);
        const u8* const own_row = shared.weights() + (member * (HALF_N >> group.shift) + (own >> group.shift)) * group.pitch;
        u32 start = member * u32(matrix.row_stride) + first_k_tile * k_tile_bytes;
        IntervalExponents exponents;
#pragma unroll 1
        for (int k_tile = first_k_tile; k_tile < end_k_tile; ++k_tile, ++k_tiles_done, start += k_tile_bytes) {
            const u32 stages_done = warp_uniform(k_tiles_done) * K_TILE_STAGES;
            const auto await_rows = [&](u32 count) { shared.row_pipeline.filled[count % ROW_STAGES].wait(count / ROW_STAGES % 2); };
            const u8* const upper = own_row + weights_at.stage * p.weight_stage_bytes + (KTileWeights<Only>::KEEPS_NIBBLES ? 0 : start % 16);
            KTileWeights<Only> held;
            shared.weight_pipeline.filled[weights_at.stage].wait(weights_at.parity);
            if (K_TILE_STAGES == 1) await_rows(stages_done);
            held.template load<true>(format, {upper, upper + HALF_N * group.pitch}, p.gemm.sub_blocks - k_tile * K_TILE_SUB_BLOCKS, exponents);
#pragma unroll
            for (int subtile = 0; subtile < K_SUBTILES; ++subtile) {
                const u32 stage = stages_done + subtile / STAGE_SUBTILES;
                const bool begins_stage = subtile % STAGE_SUBTILES == 0;
                SubtileFragments operands;
                held.unpack(operands, subtile);
#pragma unroll
                for (int i = 0; i < SUBTILE_MMAS; ++i) pin(operands[i]);
                if (K_TILE_STAGES > 1 && begins_stage) await_rows(stage);
                const u64 rows = smem_descriptor(shared.rows[stage % ROW_STAGES]) + subtile % STAGE_SUBTILES * (TILE_M * SUBTILE_BYTES / 16);
                wgmma_fence();
#pragma unroll
                for (int i = 0; i < SUBTILE_MMAS; ++i) wgmma_f16<false>(acc, operands[i], rows + 2 * i, true);
                wgmma_commit();
                if (subtile == 0) {
                    sync_warp();
                    shared.weight_pipeline.release(weights_at.stage);
                    weights_at.advance(p);
                }
                wgmma_wait<1>();
                if (begins_stage && (subtile > 0 || k_tile > first_k_tile)) shared.row_pipeline.release((stage - 1) % ROW_STAGES);
            }
        }
        wgmma_wait<0>();
        pin(acc);
        shared.row_pipeline.release((k_tiles_done * K_TILE_STAGES - 1) % ROW_STAGES);
        exponents.restore(acc);
    }

    GYRE_INLINE void run() {
        for (PipelineState<TILE_STAGES> at;; at.advance()) {
            const TileStage& stage = shared.tiles[at.stage];
            shared.tile_pipeline.filled[at.stage].wait(at.parity);
            const int count = warp_uniform(stage.tile.rows.count), first = warp_uniform(stage.first_k_tile), end = warp_uniform(stage.end_k_tile);
            if (count == 0) return;
            Accumulators acc = {};
            if constexpr (HAS_TWO_FORMATS) {
                const bool is_first = warp_uniform(p.gemm.matrices[stage.tile.first_matrix].format) == FIRST_FORMAT;
                if (first < end && is_first) multiply<TILE_M, FIRST_FORMAT>(stage.tile, first, end, acc);
                else if (first < end) multiply<TILE_M, SECOND_FORMAT>(stage.tile, first, end, acc);
            } else if (first < end) {
                if (!HAS_SHORT_MMAS || count > TILE_M / 2) multiply<TILE_M>(stage.tile, first, end, acc);
                else if (count > TILE_M / 4) multiply<HAS_SHORT_MMAS ? TILE_M / 2 : TILE_M>(stage.tile, first, end, acc);
                else multiply<HAS_SHORT_MMAS ? TILE_M / 4 : TILE_M>(stage.tile, first, end, acc);
            }
            const Overflows left = finish_interval(p.gemm, stage.tile, stage.end_k_tile, own, stage.infos, acc);
            store_overflows(p.gemm, stage.tile, own, stage.infos, left);
            shared.tile_pipeline.release(at.stage);
        }
    }
};

GYRE_KERNEL(CONSUMER_THREADS + WARPGROUP, 1) gyre_gemm_wgmma(const __grid_constant__ GemmWgmmaParams p) {
    Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
    const int warp = warp_uniform(threadIdx.x / WARP);
    if (threadIdx.x == 0) prefetch_map(p.maps[0]);
    if (MAY_PACK && p.packing.unpacked.norm_weights && blockIdx.x == 0 && threadIdx.x == 4 * WARP) prefetch(p.packing.unpacked.norm_weights, 4 * p.packing.unpacked.k);
    if (warp == 1) shared.row_pipeline.init(threadIdx.x % WARP);
    if (warp == 2) shared.tile_pipeline.init(threadIdx.x % WARP);
    if (warp == 3) shared.weight_pipeline.init(threadIdx.x % WARP);
    if (threadIdx.x == 0) shared.ended.init(1);
    MBarrier::publish();
    __syncthreads();

    if (warp >= TILE_WARPS) {
        shrink_registers<56>();
        // `gemm_prologue` lets this kernel start only when the weights and the row tiles are written.
        if (MAY_PACK && p.packing.counter && !p.packing.is_hazard_free) pdl_wait();
        if (warp == TILE_WARPS) feed_weights(p, shared);
        if (threadIdx.x == CONSUMER_THREADS + WARP) feed_rows(p, shared);
    } else {
        grow_registers<224>();
        begin_kernel();
        // The first CTAs take the rows without claiming them, which would cost a trip to memory.
        if (MAY_PACK && p.packing.counter && blockIdx.x < p.packing.rows) {
            p.packing.pack<F16Vector, CONSUMER_THREADS>(blockIdx.x, p.gemm.packed, shared.row_stats, [] { sync_named(1, CONSUMER_THREADS); });
        }
        Consumer{p, shared}.run();
        if (threadIdx.x == 0) shared.ended.arrive();
    }
}
