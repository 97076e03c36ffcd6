// The INT8 GEMM on the MMA atom.
//
// TILE_M, TILE_N, TILE_K (64 or 128), STAGES. WARP_M, WARP_N: a warp's tile, in multiples of 16 and 32. STRIP: as
// in `problem.cuh`. ALIGNED: every row of both operands is 16-byte aligned.
#include "ops/matmul/int8/fragments.cuh"
#include "ops/matmul/int8/mainloop.cuh"

using Atom = Mma<Int8, MMA_VECTOR_BYTES>;

constexpr int WARPS_ACROSS = TILE_N / WARP_N;
constexpr int THREADS = TILE_M / WARP_M * WARPS_ACROSS * Atom::LANES;
// The atoms in a warp's tile.
constexpr int DOWN = WARP_M / Atom::M;
constexpr int ACROSS = WARP_N / Atom::N;
using Stage = Int8Stage<TILE_M, TILE_N, TILE_K>;

// A warp's operands for one K subtile.
struct Fragments {
    u32 quants[DOWN][Atom::A_WORDS];
    u32 weights[ACROSS / Atom::B_ATOMS][Atom::B_ATOMS * Atom::B_WORDS];

    GYRE_INLINE void load(Stage& stage, int row, int column, int vector) {
        const int lane = threadIdx.x % Atom::LANES;
#pragma unroll
        for (int r = 0; r < DOWN; ++r) Atom::load_a(quants[r], lane, [&](int i, int k) { return &stage.quants.at(row + i, vector + k, Atom::M * r); });
#pragma unroll
        for (int c = 0; c < ACROSS / Atom::B_ATOMS; ++c) {
            Atom::load_b(weights[c], lane, [&](int i, int k) { return &stage.weights.at(column + i, vector + k, Atom::B_ATOMS * Atom::N * c); });
        }
    }

    GYRE_INLINE void multiply(int (&acc)[DOWN][ACROSS][Atom::ACCS]) const {
#pragma unroll
        for (int c = 0; c < ACROSS; ++c) {
#pragma unroll
            for (int r = 0; r < DOWN; ++r) Atom::multiply(acc[r][c], quants[r], weights[c / Atom::B_ATOMS] + c % Atom::B_ATOMS * Atom::B_WORDS);
        }
    }
};

GYRE_KERNEL(THREADS, 1) gyre_int8_mma(const Int8Params p) {
    __shared__ ColumnTerms terms[TILE_N];
    begin_kernel();
    if (p.sorted.tiles && blockIdx.x >= Tile::sorted_count(p, TILE_N)) return;
    const Tile tile(p, blockIdx.x, TILE_M, TILE_N, p.sorted.tiles != nullptr);
    const int warp = threadIdx.x / Atom::LANES, lane = threadIdx.x % Atom::LANES;
    const int warp_row = warp / WARPS_ACROSS * WARP_M, warp_column = warp % WARPS_ACROSS * WARP_N;
    // The main loop has at least one barrier, which publishes these.
    for (int c = threadIdx.x; c < TILE_N; c += THREADS) terms[c] = tile.terms(p, c, STRIP);

    int acc[DOWN][ACROSS][Atom::ACCS] = {};
#if GYRE_HIP
    // Other wavefronts hide the latency of the loads, so the registers go to those.
    for_each_stage<STAGES, THREADS, ALIGNED, STRIP>(p, tile, reinterpret_cast<Stage*>(dynamic_shared()), [](Stage&) {}, [&](Stage& stage) {
#pragma unroll
        for (int subtile = 0; subtile < TILE_K / Atom::K; ++subtile) {
            Fragments fragments;
            fragments.load(stage, warp_row, warp_column, Atom::K_VECTORS * subtile);
            fragments.multiply(acc);
        }
    });
#else
    // A K subtile is loaded while the one before it is multiplied, even across stages, so the tensor cores have work
    // straight after each barrier. The first MMAs are of zeros.
    Fragments fragments[2] = {};
    const auto load = [&](Stage& stage, int subtile) { fragments[subtile % 2].load(stage, warp_row, warp_column, Atom::K_VECTORS * subtile); };
    for_each_stage<STAGES, THREADS, ALIGNED, STRIP>(
        p, tile, reinterpret_cast<Stage*>(dynamic_shared()), [&](Stage& stage) { load(stage, 0); },
        [&](Stage& stage) {
#pragma unroll
            for (int subtile = 0; subtile < TILE_K / Atom::K; ++subtile) {
                if (subtile > 0) load(stage, subtile);
                fragments[1 - subtile % 2].multiply(acc);
            }
        });
    fragments[1].multiply(acc);
#endif

    constexpr int LANE_ROWS = Atom::LANE_ROWS * DOWN;
    const int row = warp_row + Atom::first_row(lane), column = warp_column + Atom::first_column(lane);
    float scales[LANE_ROWS];
    int rows[LANE_ROWS];
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r) scales[r] = tile.row_scale(p, row + Atom::row_offset(r)), rows[r] = tile.result_row(p, row + Atom::row_offset(r));
    store_fragments<ACROSS * ATOM_PAIRS, STRIP, (LANE_ROWS > 4 ? 1 : 2)>(
        p, tile.split, rows, scales, tile.column + column,
        [&](int r, int c) {
            const int* const pair = acc[r / Atom::LANE_ROWS][c / ATOM_PAIRS] + Atom::index(r % Atom::LANE_ROWS, c % ATOM_PAIRS * 2);
            return make_int2(pair[0], pair[1]);
        },
        [&](int offset) { return terms[column + offset]; }, [&](int r, int c) { return residual_pair(p, rows[r], tile.column + column + pair_offset(c)); });
}
