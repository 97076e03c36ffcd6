// Convolution as an implicit GEMM on wgmma, for a strip of one image. `tile.cuh` has the scheme and the macros.
//
// A CTA is one warpgroup, one of whose threads also starts the bulk copies. An SM holds at least two CTAs, so that one
// multiplies while the other waits or runs its epilogue.
#include "arch/hopper.cuh"
#include "ops/conv/tile.cuh"

using namespace hopper;
static_assert(THREADS == WARPGROUP, "a CTA is one warpgroup");

struct Shared {
    Stage stages[STAGES];
    MBarrier filled[STAGES];
};
static_assert(sizeof(Sums) <= STAGES * sizeof(Stage), "the epilogue leaves the mbarriers alone");

// A wgmma descriptor for consecutive rows of 16 bytes without a swizzle, whose second half along K is at `second`. Adding
// 1 advances it by a row.
GYRE_INLINE u64 rows_descriptor(const uint4* first, const uint4* second) {
    constexpr u64 EIGHT_ROWS = 8ull << 32;
    return EIGHT_ROWS | u64(second - first) << 16 | (shared_address(first) & 0x3ffff) / 16;
}

GYRE_KERNEL(THREADS, 2) gyre_conv_wgmma(const ConvTileParams p) {
    Shared& shared = *reinterpret_cast<Shared*>(ptx::dynamic_shared());
    // The shuffle tells the compiler that a warp agrees, which keeps the addresses in uniform registers.
    const bool loads = __shfl_sync(0xffffffffu, threadIdx.x / WARP, 0) == 0;
    const Tile tile(p);
    KTiles next(p, tile);
    const auto load = [&](int stage) {
        if (loads && is_elected()) {
            Stage& to = shared.stages[stage];
            shared.filled[stage].arrive_expecting(16 * (GROUPS * READ_PIXELS + WEIGHT_VECTORS));
#pragma unroll
            for (int group = 0; group < GROUPS; ++group) bulk_copy(to.pixels[group], next.pixels(p, group), 16 * READ_PIXELS, shared.filled[stage]);
            bulk_copy(to.weights, next.weights(p), 16 * WEIGHT_VECTORS, shared.filled[stage]);
        }
        __syncwarp();
        next.advance(p);
    };
    if (threadIdx.x == 0) {
        for (int stage = 0; stage < STAGES; ++stage) shared.filled[stage].init(1);
        fence_proxy_async();
    }
    __syncthreads();
    begin_kernel();
#pragma unroll 1
    for (int stage = 0; stage < min(STAGES, p.k_tiles); ++stage) load(stage);

    Accs acc = {};
    PipelineState<STAGES> at;
    u32 previous = 0;
#pragma unroll 1
    for (int k_tile = 0; k_tile < p.k_tiles; ++k_tile, at.advance()) {
        const Stage& stage = shared.stages[at.stage];
        const u64 pixels = rows_descriptor(stage.pixel(0, 0, 0), stage.pixel(0, 1, 0)), weights = rows_descriptor(stage.weight(0, 0, 0), stage.weight(0, 1, 0));
        shared.filled[at.stage].wait(at.parity);
        wgmma_fence();
#pragma unroll
        for (int step = 0; step < K_STEPS; ++step) {
#pragma unroll
            for (int i = 0; i < SUBTILES; ++i) {
                wgmma_f16(acc[i], pixels + (stage.pixel(step, 0, i * SUBTILE) - stage.pixel(0, 0, 0)), weights + (stage.weight(step, 0, 0) - stage.weights), 1);
            }
        }
        wgmma_commit();
        wgmma_wait<1>();
        if (k_tile > 0 && k_tile + STAGES <= p.k_tiles) {
            // Every warp is now done with the previous stage.
            __syncthreads();
            load(previous);
        }
        previous = at.stage;
    }
    wgmma_wait<0>();
#pragma unroll
    for (int i = 0; i < SUBTILES; ++i) pin(acc[i]);
    store_tile(p, tile, acc);
}
