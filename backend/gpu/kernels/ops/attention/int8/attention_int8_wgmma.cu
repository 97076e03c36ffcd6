// INT8 attention with wgmma. Three warpgroups have 64 rows each. Each runs its two matmuls and its softmax one after
// another, and so one's matmuls overlap the others' exponentials.
//
// There is no producer warp, whose registers the others need. The first warp refills a stage while its next QK runs.
// STAGES: those of the pipeline.
#include "arch/hopper.cuh"
#include "ops/attention/int8/softmax.cuh"

using namespace hopper;

constexpr int WARPGROUPS = 3, ROWS = 64 * WARPGROUPS, AHEAD = STAGES - 1;
static_assert(ACCS == SCORES, "the products reuse the registers of the scores");

struct Shared {
    PackedTile tiles[STAGES];
    CoreMatrices<ROWS, HEAD> queries;
    MBarrier full[STAGES];
    MBarrier empty[STAGES];
};

GYRE_KERNEL(WARPGROUPS * WARPGROUP, 1) gyre_attention_int8_wgmma(const __grid_constant__ AttentionInt8Params p) {
    Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
    // The shuffle tells the compiler that this is uniform across the warp.
    const u32 warp = shuffle(threadIdx.x / WARP, 0);
    if (threadIdx.x < STAGES) {
        shared.full[threadIdx.x].init(1);
        shared.empty[threadIdx.x].init(ROWS / Atom::M);
        MBarrier::publish();
    }
    __syncthreads();
    begin_kernel();

    // The queries come with the first tile.
    const auto fetch = [&](u32 tile) {
        if (warp > 0 || tile >= p.kv_tiles) return;
        MBarrier& full = shared.full[tile % STAGES];
        shared.empty[tile % STAGES].wait(tile / STAGES % 2 ^ 1);
        if (is_elected()) {
            full.arrive_expecting(sizeof(PackedTile) + (tile == 0 ? sizeof shared.queries : 0));
            bulk_copy(&shared.tiles[tile % STAGES], p.own_tiles() + tile, sizeof(PackedTile), full);
            if (tile == 0) bulk_copy(&shared.queries, &p.own_queries()->at(blockIdx.x * ROWS, 0), sizeof shared.queries, full);
        }
        sync_warp();
    };
#pragma unroll 1
    for (u32 tile = 0; tile < AHEAD; ++tile) fetch(tile);

    const auto first_row = [] { return blockIdx.x * ROWS + threadIdx.x / WARP * Atom::M + Atom::first_row(threadIdx.x % WARP); };
    const u64 queries = core_descriptor(&shared.queries.at(warp / 4 * 64, 0), HEAD);
    const u64 first_keys = core_descriptor(&shared.tiles[0].keys, HEAD), first_values = core_descriptor(&shared.tiles[0].values, TILE_KEYS);
    Int8Softmax softmax(p, first_row());
    shared.full[0].wait(0);
#pragma unroll 1
    for (u32 tile = 0, next = 1; tile < p.kv_tiles; tile = next++) {
        const u32 stage = tile % STAGES * (sizeof(PackedTile) / 16);
        int sums[SCORES];
        wgmma_fence();
#pragma unroll
        for (int k = 0; k < QK_SUBTILES; ++k) wgmma_s8(sums, queries + k * CORE_K_STEP, first_keys + stage + k * CORE_K_STEP, k > 0);
        wgmma_commit();
        const float2 scales = p.own_tile_scales()[tile];
        fetch(tile + AHEAD);
        wgmma_wait<0>();
        pin(sums);

        Probabilities probs;
        softmax.exponentiate(sums, scales.x, p.common.positions - tile * TILE_KEYS, probs);
#pragma unroll
        for (int k = 0; k < PV_SUBTILES; ++k) pin(probs[k]);
        wgmma_fence();
#pragma unroll
        for (int k = 0; k < PV_SUBTILES; ++k) wgmma_u8(sums, probs[k], first_values + stage + k * CORE_K_STEP, k > 0);
        wgmma_commit();
        softmax.weigh(probs, scales.y);
        pin(softmax.weights), pin(softmax.total), pin(softmax.zero_total);
        if (next < p.kv_tiles) shared.full[next % STAGES].wait(next / STAGES % 2);
        wgmma_wait<0>();
        pin(sums);
        if (is_elected()) shared.empty[tile % STAGES].arrive();
        softmax.accumulate(sums, 0);
    }
    softmax.store(p, first_row());
}
