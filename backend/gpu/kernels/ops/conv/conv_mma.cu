// Convolution as an implicit GEMM on mma.sync, for a strip of one image. `tile.cuh` has the scheme and the macros.
#include "tile/pipeline.cuh"
#include "ops/conv/tile.cuh"

using Atom = Mma<Float16<false>>;
static_assert(Atom::LANES == WARP && Atom::M * THREADS / WARP == SUBTILE && Atom::K_VECTORS == 2, "the warps share a subtile as those of a wgmma do");

// Copies `Count` consecutive vectors to shared memory in two moves, as a TileLoader does.
template <int Count>
struct VectorLoader {
    static constexpr int PASSES = (Count + THREADS - 1) / THREADS;

    uint4 held[PASSES];

    static GYRE_INLINE bool has(int pass) { return (pass + 1) * THREADS <= Count || pass * THREADS + threadIdx.x < Count; }

    GYRE_INLINE void fetch(uint4* shared, const uint4* global) {
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
#if GYRE_CP_ASYNC
            if (has(pass)) ptx::cp_async(shared + threadIdx.x + pass * THREADS, global + threadIdx.x + pass * THREADS, 16);
#else
            if (has(pass)) held[pass] = global[threadIdx.x + pass * THREADS];
#endif
        }
    }

    GYRE_INLINE void deposit(uint4* shared) {
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
            if (!GYRE_CP_ASYNC && has(pass)) shared[threadIdx.x + pass * THREADS] = held[pass];
        }
    }
};

GYRE_KERNEL(THREADS, 2) gyre_conv_mma(const ConvTileParams p) {
    Stage* const stages = reinterpret_cast<Stage*>(dynamic_shared());
    const int lane = threadIdx.x % WARP, first_row = threadIdx.x / WARP * Atom::M;
    const Tile tile(p);
    KTiles next(p, tile);
    VectorLoader<READ_PIXELS> pixels[GROUPS] = {};
    VectorLoader<WEIGHT_VECTORS> weights = {};
    Accs acc = {};

    begin_kernel();
    run_pipeline<STAGES>(
        p.k_tiles,
        [&](int k_tile, int stage) {
            if (k_tile >= p.k_tiles) return;
#pragma unroll
            for (int group = 0; group < GROUPS; ++group) pixels[group].fetch(stages[stage].pixels[group], next.pixels(p, group));
            weights.fetch(stages[stage].weights, next.weights(p));
            next.advance(p);
        },
        [&](int stage) {
#pragma unroll
            for (int group = 0; group < GROUPS; ++group) pixels[group].deposit(stages[stage].pixels[group]);
            weights.deposit(stages[stage].weights);
        },
        [](int) {},
        [&](int stage) {
#pragma unroll
            for (int step = 0; step < K_STEPS; ++step) {
                u32 a[SUBTILES][Atom::A_WORDS];
#pragma unroll
                for (int i = 0; i < SUBTILES; ++i) Atom::load_a(a[i], lane, [&](int r, int v) { return stages[stage].pixel(step, v, i * SUBTILE + first_row + r); });
#pragma unroll
                for (int atom = 0; atom < TILE_FILTERS / Atom::N; atom += Atom::B_ATOMS) {
                    u32 b[Atom::B_ATOMS * Atom::B_WORDS];
                    Atom::load_b(b, lane, [&](int r, int v) { return stages[stage].weight(step, v, atom * Atom::N + r); });
#pragma unroll
                    for (int i = 0; i < SUBTILES * Atom::B_ATOMS; ++i) {
                        const int subtile = i / Atom::B_ATOMS, j = i % Atom::B_ATOMS;
                        Atom::multiply(acc[subtile] + (atom + j) * Atom::ACCS, a[subtile], b + j * Atom::B_WORDS);
                    }
                }
            }
        });
    store_tile(p, tile, acc, [] { __syncthreads(); });
}
