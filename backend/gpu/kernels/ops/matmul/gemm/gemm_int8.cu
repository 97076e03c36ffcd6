// The GEMM of GGUF weights by INT8 activations, for small batches and for prefill on cards without wgmma. It is
// persistent, with one or two CTAs on each SM. Weights reach shared memory as they are stored, and are decoded into registers.
//
// FORMATS: each has a mainloop of its own. TILE_M, STAGES. WEIGHT_PITCH: the bytes of a row of weights in a stage.
// USES_MMA: whether it multiplies on tensor cores, or by DP4A. W4A8_GROUP: defined for W4A8, which has no FORMATS.
#include "ops/matmul/gemm/int8_w4a8.cuh"
#include "ops/matmul/gemm/packing.cuh"
#if USES_MMA && GYRE_HIP
#include "ops/matmul/gemm/int8_mainloop_amd.cuh"
#elif USES_MMA
#include "ops/matmul/gemm/int8_mainloop_mma.cuh"
#else
#include "ops/matmul/gemm/int8_mainloop_dp4a.cuh"
#endif

struct GemmInt8Params {
    GemmParams gemm;
    Packing packing;
    GroupTensors group_tensors;
};

#if GYRE_BLOCKS_WAIT
constexpr bool MAY_PACK = IS_SHORT;

// Returns once all the rows are packed. The second warp's first thread brings its first claim.
GYRE_INLINE void pack_rows(const GemmInt8Params& params, u32 claim) {
    __shared__ u32 row;
    __shared__ float2 row_stats[TILE_WARPS];
    while (true) {
        if (threadIdx.x == WARP) row = claim;
        __syncthreads();
        if (row >= params.packing.rows) break;
        params.packing.pack<Int8Vector<USES_MMA>, THREADS>(row, params.gemm.packed, row_stats, [&] { __syncthreads(); });
        if (threadIdx.x == WARP) claim = params.packing.claim_row();
    }
    if (threadIdx.x == 0) params.packing.await_rows();
    __syncthreads();
}
#endif

// Without cp.async, a K tile's weights wait in registers. Where there are enough, they are fetched half a K tile sooner.
constexpr bool FETCHES_EARLY = !GYRE_CP_ASYNC && TILE_M <= (USES_MMA ? 32 : 16);
// AMD's tallest tile on DP4A has no registers for them to wait in. Its K tile takes so long that the delay costs little.
constexpr bool DEPOSITS_EARLY = GYRE_HIP && !USES_MMA && !IS_SHORT;

class Cta {
    const GemmParams& p;
    const WorkQueue& queue;
    Loader loader;
    u32 stage = 0;

    static GYRE_INLINE Stage& stage_at(u32 index) { return reinterpret_cast<Stage*>(dynamic_shared())[STAGES == 1 ? 0 : index]; }
    GYRE_INLINE Stage& last_stage() const { return stage_at((stage == 0 ? STAGES : stage) - 1); }

    static GYRE_INLINE void deposit(const WeightCopies& weights, u32 thread = late_thread()) { weights.deposit(stage_at(0).weights[k_half(thread)], thread % (THREADS / 2)); }
    static GYRE_INLINE void deposit_first_part(const RowCopies<0>& rows) { rows.deposit(stage_at(0).first_part, late_thread()); }

public:
    // Fills the pipeline, but for the last stage's second part. `await_rows()` returns once the activations can be
    // read.
    template <class AwaitRows>
    GYRE_INLINE Cta(const GemmParams& p, const WorkQueue& queue, AwaitRows await_rows) : p(p), queue(queue), loader(p, queue) {
        WeightCopies weights;
        RowCopies<0> first_part;
        RowCopies<1> second_part;
        Loader ahead = loader;
#pragma unroll 1
        for (int index = 0; index < STAGES; ++index, ahead.advance(p, queue)) ahead.fetch_weights(p, stage_at(index), weights);
        await_rows();
#pragma unroll 1
        for (int index = 0;; ++index, loader.advance(p, queue)) {
            loader.fetch_rows(p, stage_at(index).first_part, first_part), commit_part();
            if (index == STAGES - 1) break;
            loader.fetch_rows(p, stage_at(index).second_part, second_part), commit_part();
        }
        deposit(weights), deposit_first_part(first_part);
    }

    template <class Format>
    GYRE_INLINE void multiply(const Work& work, const GroupTensors& tensors, Accumulators (&strips)[STRIPS]) {
        constexpr bool OVERLAPS = WarpMainloop<Format>::OVERLAPS_COPIES;
        WarpMainloop<Format> mainloop;
        int k_tile = work.first_k_tile;
#if W4A8_GROUP
        // Each K tile's are fetched during the last one's second part.
        GroupTerms terms;
        terms.fetch(p, tensors, work, k_tile);
        const auto read_first_part = [&](const StagedWeights& staged) { mainloop.template read_weights<0>(staged, terms, tensors); };
        const auto read_second_part = [&](const StagedWeights& staged) { mainloop.template read_weights<1>(staged, terms, tensors), terms.fetch(p, tensors, work, k_tile + 1); };
#else
        const auto read_first_part = [&](const StagedWeights& staged) { mainloop.template read_weights<0>(staged); };
        const auto read_second_part = [&](const StagedWeights& staged) { mainloop.template read_weights<1>(staged); };
#endif
#pragma unroll 1
        do {
            Stage& current = stage_at(stage);
            WeightCopies weights;
            RowCopies<0> first_part;
            RowCopies<1> second_part;
            const auto fetch_second_part = [&] { loader.fetch_rows(p, last_stage().second_part, second_part), commit_part(); };
            const auto fetch_first_part = [&] {
                if (!FETCHES_EARLY) loader.fetch_weights(p, current, weights);
                if (DEPOSITS_EARLY) deposit(weights);
                loader.fetch_rows(p, current.first_part, first_part), commit_part();
            };
            await_part();
            if (!OVERLAPS) fetch_second_part(), loader.advance(p, queue);
            if (FETCHES_EARLY) loader.fetch_weights(p, current, weights);
            const u32 address = u32(reinterpret_cast<u64>(p.matrices[0].weights) + work.weights[0]) + k_tile * work.k_tile_bytes;
            const StagedWeights staged{reinterpret_cast<const u8*>(current.weights), address, u32(work.row_stride), p.sub_blocks - k_tile * K_TILE_SUB_BLOCKS};
            read_first_part(staged);
            mainloop.multiply(current.first_part, work.row_count, fetch_second_part);
            read_second_part(staged);
            if (OVERLAPS) loader.advance(p, queue);
            second_part.deposit(current.second_part, late_thread());

            await_part();
            if (!OVERLAPS) fetch_first_part();
            mainloop.multiply(current.second_part, work.row_count, fetch_first_part);
            if (!DEPOSITS_EARLY) deposit(weights);
            deposit_first_part(first_part);
            if (++stage == STAGES) stage = 0;
        } while (++k_tile < work.end_k_tile);
        mainloop.collect(strips);
        // For rows that name no expert, the stage held what was there before.
        if (work.columns[0] == 0) {
#pragma unroll
            for (int i = 0; i < STRIPS * TILE_M / 2; ++i) strips[i % STRIPS][i / STRIPS] = 0.0f;
        }
    }

    // Adds the other half of K to the first strip, through the part of a stage that is free. It is a barrier.
    GYRE_INLINE void add_halves(Accumulators (&strips)[STRIPS]) const {
        constexpr int PAIRS = TILE_M / 16;
        static_assert(PAIRS * THREADS * sizeof(float2) <= sizeof(Stage::second_part), "a round fits");
        float2* const traded = reinterpret_cast<float2*>(last_stage().second_part);
        const u32 thread = late_thread();
#pragma unroll
        for (int first = 0; first < TILE_M / 2; first += 2 * PAIRS) {
            __syncthreads();
#pragma unroll
            for (int i = 0; i < PAIRS; ++i) traded[i * THREADS + thread] = make_float2(strips[1][first + 2 * i], strips[1][first + 2 * i + 1]);
            __syncthreads();
#pragma unroll
            for (int i = 0; i < PAIRS; ++i) {
                const float2 pair = traded[i * THREADS + (thread ^ THREADS / 2)];
                strips[0][first + 2 * i] += pair.x, strips[0][first + 2 * i + 1] += pair.y;
            }
        }
    }
};

GYRE_SCALING_KERNEL(THREADS, 1) gyre_gemm_int8(const GYRE_IN_PLACE GemmInt8Params params) {
    __shared__ WorkQueue queue;
    __shared__ RowInfo infos[TILE_M];
    const GemmParams& p = params.gemm;
#if GYRE_BLOCKS_WAIT
    const bool packs = MAY_PACK && params.packing.counter;
    // `gemm_prologue` lets this kernel start only when the weights and the row tiles are written.
    if (packs && !params.packing.is_hazard_free) pdl_wait();
    const auto claim_row = [&] { return packs && threadIdx.x == WARP ? params.packing.claim_row() : 0; };
    const u32 early_claim = GYRE_PDL ? 0 : claim_row();
#endif
    if (threadIdx.x < WARP) queue.plan_batch(p, 0);
    __syncthreads();
    Cta cta(p, queue, [&] {
        begin_kernel();
#if GYRE_BLOCKS_WAIT
        if (packs) pack_rows(params, GYRE_PDL ? claim_row() : early_claim);
#endif
    });
#pragma unroll 1
    for (const Work* next = &queue[0]; next->end_k_tile > 0; next = &queue[next->number + 1]) {
        const Work& work = *next;
        Accumulators strips[STRIPS];
#if W4A8_GROUP
        cta.multiply<W4A8>(work, params.group_tensors, strips);
#else
#define GYRE_CASE(Format) \
    case FORMAT_##Format: cta.multiply<Format>(work, params.group_tensors, strips); break;
        switch (known_format(p.matrices[work.tile.first_matrix].format)) {
            GYRE_BLOCK_FORMATS(GYRE_CASE)
        default: __builtin_unreachable();
        }
#undef GYRE_CASE
#endif
        const u32 number = work.number;
        RowInfo info = {};
        if (int(threadIdx.x) < work.tile.rows.count) info = p.packed.infos[work.first_row + late_thread()];
        cta.add_halves(strips);
        if (threadIdx.x < TILE_M) infos[late_thread()] = info;
        __syncthreads();
        work.tile.finish<false>(p, first_row_of(0, late_thread()) + Strip::first_row(late_thread() % WARP), infos, strips[0]);
        if (number % WorkQueue::BATCH == 0 && threadIdx.x < WARP && queue[number + WorkQueue::BATCH - 1].end_k_tile > 0) queue.plan_batch(p, number + WorkQueue::BATCH);
    }
}
