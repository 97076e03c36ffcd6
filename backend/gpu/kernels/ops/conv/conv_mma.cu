// Convolution as an implicit GEMM on the MMA atom, for a strip of one image. `tile.cuh` has the scheme and the macros.
#include "tile/pipeline.cuh"
#include "tile/vector_loader.cuh"
#include "ops/conv/subnormals.cuh"
#include "ops/conv/tile.cuh"

// For one step along K, and for as many as make each lane load whole vectors, which have no bank conflicts.
using StepAtom = Mma<Float16<false>>;
constexpr int DEEP_STEPS = MMA_VECTOR_BYTES > 32 ? MMA_VECTOR_BYTES / 32 : 1;
using DeepAtom = Mma<Float16<false>, 32 * DEEP_STEPS>;
static_assert(StepAtom::K_VECTORS == 2 && K_STEPS % DEEP_STEPS <= 1, "the atoms must cover a K tile");

// Beside many accumulators, AMD's compiler would load more than so many words of B ahead, and spill.
constexpr int MAX_B_WORDS = 32;

template <class Atom>
GYRE_INLINE void multiply_steps(Accs& acc, const Stage& stage, int first_step, int lane, int first_row) {
    constexpr bool IS_DEEP = Atom::K_VECTORS > 2;
    const auto step = [&](int vector) { return IS_DEEP ? first_step + vector / 2 : first_step; };
    const auto half = [](int vector) { return IS_DEEP ? vector % 2 : vector; };
    u32 a[SUBTILES][Atom::A_WORDS];
#pragma unroll
    for (int i = 0; i < SUBTILES; ++i) Atom::load_a(a[i], lane, [&](int r, int v) { return stage.pixel(step(v), half(v), i * SUBTILE + first_row + r); });
#pragma unroll
    for (int atom = 0; atom < TILE_FILTERS / Atom::N; atom += Atom::B_ATOMS) {
        u32 b[Atom::B_ATOMS * Atom::B_WORDS];
        Atom::load_b(b, lane, [&](int r, int v) { return stage.weight(step(v), half(v), atom * Atom::N + r); });
#pragma unroll
        for (int i = 0; i < SUBTILES * Atom::B_ATOMS; ++i) {
            const int subtile = i / Atom::B_ATOMS, j = i % Atom::B_ATOMS;
            Atom::multiply(acc[subtile] + (atom + j) * Atom::ACCS, a[subtile], b + j * Atom::B_WORDS);
        }
        if ((atom + Atom::B_ATOMS) * Atom::B_WORDS % MAX_B_WORDS == 0 && SUBTILES * SUBTILE_ACCS > 64) pin_order();
    }
}

template <class Loader>
GYRE_INLINE void deposit(Loader& loader, uint4* shared, u32 excess) {
    if constexpr (MMA_FLUSHES_SUBNORMALS) scale_up(loader.held, excess);
    loader.deposit(shared);
}

GYRE_SCALING_KERNEL(THREADS, 2) gyre_conv_mma(const ConvTileParams p) {
    Stage* const stages = reinterpret_cast<Stage*>(dynamic_shared());
    const int lane = threadIdx.x % MmaLayout::LANES, first_row = threadIdx.x / MmaLayout::LANES * MmaLayout::M;
    const Tile tile(p);
    KTiles next(p, tile);
    VectorLoader<READ_PIXELS, THREADS> pixels[GROUPS] = {};
    VectorLoader<WEIGHT_VECTORS, THREADS> weights = {};
    Accs acc = {};

    begin_kernel();
    const Excess excess = MMA_FLUSHES_SUBNORMALS ? Excess::before(p.weights) : Excess{};
    run_pipeline<STAGES, GYRE_HIP>(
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
            for (int group = 0; group < GROUPS; ++group) deposit(pixels[group], stages[stage].pixels[group], excess.pixels);
            deposit(weights, stages[stage].weights, excess.filters);
        },
        [](int) {},
        [&](int stage) {
#pragma unroll
            for (int step = 0; step + DEEP_STEPS <= K_STEPS; step += DEEP_STEPS) multiply_steps<DeepAtom>(acc, stages[stage], step, lane, first_row);
            if constexpr (K_STEPS % DEEP_STEPS > 0) multiply_steps<StepAtom>(acc, stages[stage], K_STEPS - 1, lane, first_row);
        });
    if constexpr (MMA_FLUSHES_SUBNORMALS) {
#pragma unroll
        for (int i = 0; i < SUBTILES * SUBTILE_ACCS; ++i) acc[i / SUBTILE_ACCS][i % SUBTILE_ACCS] *= inverse_scale(excess);
    }
    store_tile(p, tile, acc, [] { __syncthreads(); });
}
