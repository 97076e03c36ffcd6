// GGUF weights times staged rows for Hopper: persistent blocks, bulk copies and warpgroup products.
//
// One warp feeds a ring with steps of weights as they are stored. Another feeds one ring with tiles and one with
// their slices of staged rows. Each consumer unpacks its next slice of 64 rows of weights while the matrix cores
// multiply the last. Unpacking takes time from those, so each instruction in that loop counts.
//
// FORMAT, TILE_ROWS, CHAIN_STEPS.
#include "ops/matmul/gemm/stream_k.cuh"
#include "arch/hopper.cuh"

using namespace hopper;

constexpr int CONSUMERS = TILE_WARPS * WARP / WARPGROUP;
constexpr int MOST_WEIGHT_STAGES = 8;
constexpr int ROW_STAGES = 4;
constexpr int TILE_STAGES = 4;
constexpr int STAGE_SLICES = 256 / TILE_ROWS;
constexpr int STEP_STAGES = STEP_SLICES / STAGE_SLICES;
// Short tiles are often far from full, with experts above all. Where the code is short, it has narrower products too.
constexpr bool NARROWS = TILE_ROWS < 256 && FORMAT != 255;

// The copy engine moves rows that start at multiples of 16 bytes. So a row of its map is a bundle of as many rows of
// weights as make that true, and one box has the same member of many bundles, from the multiple before the step.
struct Bundling {
    int shift;
    // The width of a box.
    int pitch;
};

struct GemmWgmmaParams {
    TensorMap maps[3];
    GemmParams gemm;
    Bundling bundlings[3];
    int weight_stages;
    int weight_stage_bytes;
};

// One thread releases a stage for each `Group` of the consumers' threads.
template <int Stages, int Group = WARP>
struct Ring {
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

// A tile passes through the ring once for each chain, as the consumers have no registers left to count those.
struct TileStage {
    // One with no rows ends the work.
    Tile tile;
    int first_step;
    int end_step;
    alignas(16) Place places[TILE_ROWS];
};

struct alignas(128) Shared {
    u8 rows[ROW_STAGES][STAGE_SLICES][TILE_ROWS * SLICE_BYTES];
    TileStage tiles[TILE_STAGES];
    Ring<ROW_STAGES> row_ring;
    // Each reader releases a tile for itself, or racecheck sees no order between its reads and the next tile's writes.
    Ring<TILE_STAGES, 1> tile_ring;
    Ring<MOST_WEIGHT_STAGES> weight_ring;

    // Their size depends on the formats.
    GYRE_INLINE u8* weights() { return reinterpret_cast<u8*>(this + 1); }
};

static_assert(sizeof(Shared) == (128 << 10) + 32 * TILE_ROWS + 512, "plan/product/many/hopper.rs has this size");

struct WeightCursor {
    u32 stage = 0;
    u32 parity = 0;

    GYRE_INLINE void advance(const GemmWgmmaParams& p) {
        if (++stage == p.weight_stages) stage = 0, parity ^= 1;
    }
};

GYRE_INLINE void feed_weights(const GemmWgmmaParams& p, Shared& shared) {
    auto& ring = shared.weight_ring;
    WeightCursor at;
    Schedule schedule = Schedule::start(p.gemm);
    for (Tile tile; schedule.take(p.gemm, tile);) {
        const GemmMatrix& matrix = p.gemm.matrices[tile.first_matrix];
        const Bundling bundling = p.bundlings[tile.first_matrix];
        // A lane copies one box.
        const int lane = threadIdx.x % WARP, half = lane % 2, member = lane / 2;
        const TensorMap& map = p.maps[tile.matrix(p.gemm, half)];
        const int bundle = (tile.rows.expert * matrix.columns + tile.column(p.gemm, half)) >> bundling.shift;
        u8* const box = shared.weights() + (half * HALF + member * (HALF >> bundling.shift)) * bundling.pitch;
#pragma unroll 1
        for (int step = tile.first_step; step < tile.end_step; ++step, at.advance(p)) {
            ring.emptied[at.stage].wait(at.parity ^ 1);
            if (lane == 0) ring.filled[at.stage].arrive_expecting(2 * HALF * bundling.pitch);
            __syncwarp();
            const int byte = (member * int(matrix.row_stride) + step * matrix.step_bytes) & ~15;
            if (member >> bundling.shift == 0) tma_load<1>(box + at.stage * p.weight_stage_bytes, map, byte / 2, bundle, ring.filled[at.stage]);
        }
    }
}

GYRE_INLINE void feed_rows(const GemmWgmmaParams& p, Shared& shared) {
    PipelineState<TILE_STAGES> tile_at;
    PipelineState<ROW_STAGES> at;
    Schedule schedule = Schedule::start(p.gemm);
    Tile tile = {};
    for (int end = 0;; tile_at.advance()) {
        const bool goes_on = end < tile.end_step;
        if (!goes_on && !schedule.take(p.gemm, tile)) tile.rows.count = 0;
        const int first = goes_on ? end : tile.first_step;
        end = tile.chain_end(first);
        TileStage& stage = shared.tiles[tile_at.stage];
        MBarrier& announced = shared.tile_ring.filled[tile_at.stage];
        shared.tile_ring.emptied[tile_at.stage].wait(tile_at.parity ^ 1);
        stage.tile = tile, stage.first_step = first, stage.end_step = end;
        announced.arrive_expecting(tile.padded_count() * sizeof(Place));
        if (tile.rows.count == 0) return;
        bulk_copy(stage.places, p.gemm.staged.places + tile.rows.first, tile.padded_count() * sizeof(Place), announced);

        const int bytes = tile.padded_count() * SLICE_BYTES;
#pragma unroll 1
        for (int slice = first * STEP_SLICES; slice < end * STEP_SLICES; slice += STAGE_SLICES, at.advance()) {
            MBarrier& filled = shared.row_ring.filled[at.stage];
            shared.row_ring.emptied[at.stage].wait(at.parity ^ 1);
            filled.arrive_expecting(STAGE_SLICES * bytes);
#pragma unroll
            for (int i = 0; i < STAGE_SLICES; ++i) bulk_copy(shared.rows[at.stage][i], p.gemm.staged.at(slice + i, tile.rows.first), bytes, filled);
        }
    }
}

// Tells the compiler that a warp agrees on `value`, which keeps what depends on it in uniform registers.
GYRE_INLINE int agreed(int value) { return __shfl_sync(0xffffffffu, value, 0); }

struct Consumer {
    const GemmWgmmaParams& p;
    Shared& shared;
    // The lane's row within each half.
    const int own = (threadIdx.x - WARPGROUP) / 4;
    // Over all tiles. It gives the place in the ring of rows.
    u32 steps_done = 0;
    WeightCursor weights_at;

    // Sums a chain's steps, of which there is at least one, for its first `Rows` rows.
    template <int Rows>
    GYRE_INLINE void multiply(const Tile& tile, int first_step, int end_step, Sums& all_sums) {
        auto& sums = reinterpret_cast<float(&)[Rows / 2]>(all_sums);
        const GemmMatrix& matrix = p.gemm.matrices[tile.first_matrix];
        const Bundling bundling = p.bundlings[tile.first_matrix];
        const int member = own & ((1 << bundling.shift) - 1), format = agreed(matrix.format), step_bytes = agreed(matrix.step_bytes);
        const u8* const own_row = shared.weights() + (member * (HALF >> bundling.shift) + (own >> bundling.shift)) * bundling.pitch;
        u32 start = member * u32(matrix.row_stride) + first_step * step_bytes;
        ChainExponents exponents;
#pragma unroll 1
        for (int step = first_step; step < end_step; ++step, ++steps_done, start += step_bytes) {
            const u32 stages_done = agreed(steps_done) * STEP_STAGES;
            const auto await_rows = [&](u32 count) { shared.row_ring.filled[count % ROW_STAGES].wait(count / ROW_STAGES % 2); };
            const u8* const upper = own_row + weights_at.stage * p.weight_stage_bytes + (StepWeights::KEEPS_NIBBLES ? 0 : start % 16);
            StepWeights held;
            shared.weight_ring.filled[weights_at.stage].wait(weights_at.parity);
            if (STEP_STAGES == 1) await_rows(stages_done);
            held.load<true>(format, {upper, upper + HALF * bundling.pitch}, p.gemm.runs - step * STEP_RUNS, exponents);
#pragma unroll
            for (int slice = 0; slice < STEP_SLICES; ++slice) {
                const u32 stage = stages_done + slice / STAGE_SLICES;
                const bool begins_stage = slice % STAGE_SLICES == 0;
                SliceOperands operands;
                held.unpack(operands, slice);
#pragma unroll
                for (int i = 0; i < SLICE_PRODUCTS; ++i) pin(operands[i]);
                if (STEP_STAGES > 1 && begins_stage) await_rows(stage);
                const u64 rows = smem_descriptor(shared.rows[stage % ROW_STAGES]) + slice % STAGE_SLICES * (TILE_ROWS * SLICE_BYTES / 16);
                wgmma_fence();
#pragma unroll
                for (int i = 0; i < SLICE_PRODUCTS; ++i) wgmma_f16<false>(sums, operands[i], rows + 2 * i, true);
                wgmma_commit();
                if (slice == 0) {
                    __syncwarp();
                    shared.weight_ring.release(weights_at.stage);
                    weights_at.advance(p);
                }
                wgmma_wait<1>();
                if (begins_stage && (slice > 0 || step > first_step)) shared.row_ring.release((stage - 1) % ROW_STAGES);
            }
        }
        wgmma_wait<0>();
        pin(sums);
        shared.row_ring.release((steps_done * STEP_STAGES - 1) % ROW_STAGES);
        exponents.restore(sums);
    }

    GYRE_INLINE void run() {
        for (PipelineState<TILE_STAGES> at;; at.advance()) {
            const TileStage& stage = shared.tiles[at.stage];
            shared.tile_ring.filled[at.stage].wait(at.parity);
            const int count = agreed(stage.tile.rows.count), first = agreed(stage.first_step), end = agreed(stage.end_step);
            if (count == 0) return;
            Sums sums = {};
            if (first < end) {
                if (!NARROWS || count > TILE_ROWS / 2) multiply<TILE_ROWS>(stage.tile, first, end, sums);
                else if (count > TILE_ROWS / 4) multiply<NARROWS ? TILE_ROWS / 2 : TILE_ROWS>(stage.tile, first, end, sums);
                else multiply<NARROWS ? TILE_ROWS / 4 : TILE_ROWS>(stage.tile, first, end, sums);
            }
            const Overflows left = Tile(stage.tile).finish(p.gemm, stage.end_step, own, stage.places, sums);
            stage.tile.store_overflows(p.gemm, own, stage.places, left);
            shared.tile_ring.release(at.stage);
        }
    }
};

GYRE_KERNEL((1 + CONSUMERS) * WARPGROUP, 1) gyre_gemm_wgmma(const __grid_constant__ GemmWgmmaParams p) {
    Shared& shared = *reinterpret_cast<Shared*>(ptx::dynamic_shared());
    const int warp = agreed(threadIdx.x / WARP);
    if (threadIdx.x == 0) prefetch_map(p.maps[0]);
    if (warp == 1) shared.row_ring.init(threadIdx.x % WARP);
    if (warp == 2) shared.tile_ring.init(threadIdx.x % WARP);
    if (warp == 3) shared.weight_ring.init(threadIdx.x % WARP);
    MBarrier::publish();
    __syncthreads();

    if (warp < WARPGROUP / WARP) {
        shrink_registers<56>();
        // `gemm_prologue` comes just before this kernel, and lets it start only when all earlier work has ended.
        if (warp != 0 || p.gemm.row_tiles) pdl_wait();
        if (warp == 0) feed_weights(p, shared);
        if (threadIdx.x == WARP) feed_rows(p, shared);
    } else {
        grow_registers<224>();
        begin_kernel();
        Consumer{p, shared}.run();
    }
}
