// Convolution as an implicit GEMM on wgmma, for a strip of one image. `tile.cuh` has the scheme and the macros.
//
// A CTA has a consumer warpgroup, and a producer that gives it its registers and starts the bulk copies. An SM holds two
// CTAs, so that one multiplies while the other runs its epilogue.
#include "arch/hopper.cuh"
#include "ops/conv/tile.cuh"

using namespace hopper;
static_assert(THREADS == WARPGROUP, "one warpgroup computes a tile");

struct Shared {
    Stage stages[STAGES];
    MBarrier filled[STAGES], emptied[STAGES];
};
static_assert(sizeof(Sums) <= STAGES * sizeof(Stage), "the epilogue leaves the mbarriers alone");

// A wgmma descriptor for consecutive rows of 16 bytes without a swizzle, whose second half along K is at `second`. Adding
// 1 advances it by a row.
GYRE_INLINE u64 rows_descriptor(const uint4* first, const uint4* second) {
    constexpr u64 EIGHT_ROWS = 8ull << 32;
    return EIGHT_ROWS | u64(second - first) << 16 | (shared_address(first) & 0x3ffff) / 16;
}

GYRE_INLINE void produce(const ConvTileParams& p, const Tile& tile, Shared& shared) {
    KTiles next(p, tile);
    PipelineState<STAGES> at;
#pragma unroll 1
    for (int k_tile = 0; k_tile < p.k_tiles; ++k_tile, at.advance(), next.advance(p)) {
        Stage& stage = shared.stages[at.stage];
        MBarrier& filled = shared.filled[at.stage];
        shared.emptied[at.stage].wait(at.parity ^ 1);
        filled.arrive_expecting(16 * (GROUPS * READ_PIXELS + WEIGHT_VECTORS));
#pragma unroll
        for (int group = 0; group < GROUPS; ++group) bulk_copy(stage.pixels[group], next.pixels(p, group), 16 * READ_PIXELS, filled);
        bulk_copy(stage.weights, next.weights(p), 16 * WEIGHT_VECTORS, filled);
    }
}

GYRE_INLINE void consume(const ConvTileParams& p, const Tile& tile, Shared& shared) {
    Accs acc = {};
    PipelineState<STAGES> at;
    u32 previous = 0;
    int k_tile = 0;
    // If the loop might not run, the compiler would serialize the wgmmas.
#pragma unroll 1
    do {
        const Stage& stage = shared.stages[at.stage];
        const u64 pixels = rows_descriptor(stage.pixel(0, 0, 0), stage.pixel(0, 1, 0)), weights = rows_descriptor(stage.weight(0, 0, 0), stage.weight(0, 1, 0));
        shared.filled[at.stage].wait(at.parity);
        wgmma_fence();
#pragma unroll
        for (int step = 0; step < K_STEPS; ++step) {
#pragma unroll
            for (int i = 0; i < SUBTILES; ++i) {
                wgmma_f16(acc[i], pixels + (stage.pixel(step, 0, i * SUBTILE) - stage.pixel(0, 0, 0)), weights + (stage.weight(step, 0, 0) - stage.weights), k_tile > 0 || step > 0);
            }
        }
        wgmma_commit();
        wgmma_wait<1>();
        if (k_tile > 0 && threadIdx.x % WARP == 0) shared.emptied[previous].arrive();
        previous = at.stage;
        at.advance();
    } while (++k_tile < p.k_tiles);
    wgmma_wait<0>();
#pragma unroll
    for (int i = 0; i < SUBTILES; ++i) pin(acc[i]);
    store_tile(p, tile, acc, [] { sync_named(1, THREADS); });
}

GYRE_KERNEL(2 * WARPGROUP, 2) gyre_conv_wgmma(const ConvTileParams p) {
    Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
    // The shuffle tells the compiler that a warp agrees on its role, which keeps the addresses in uniform registers.
    const int producer = shuffle(threadIdx.x / WARP, 0) - THREADS / WARP;
    const Tile tile(p);
    if (threadIdx.x == 0) {
        for (int stage = 0; stage < STAGES; ++stage) shared.filled[stage].init(1), shared.emptied[stage].init(THREADS / WARP);
        fence_proxy_async();
    }
    __syncthreads();
    begin_kernel();
    if (producer >= 0) {
        shrink_registers<24>();
        if (producer == 0 && is_elected()) produce(p, tile, shared);
    } else {
        grow_registers<232>();
        consume(p, tile, shared);
    }
}
