// The INT8 product on mma.sync, for the matrix cores of Turing and later.
//
// TILE_ROWS, TILE_COLUMNS, TILE_DEPTH (64 or 128), STAGES; WARP_ROWS, WARP_COLUMNS: a warp's share, multiples
// of 16. ALIGNED: every row of both operands is 16-byte aligned.
#include "ops/matmul/int8/mainloop.cuh"

constexpr int WARPS_ACROSS = TILE_COLUMNS / WARP_COLUMNS;
constexpr int THREADS = TILE_ROWS / WARP_ROWS * WARPS_ACROSS * WARP;
// A warp's products of 16 rows by 8 columns.
constexpr int DOWN = WARP_ROWS / 16;
constexpr int ACROSS = WARP_COLUMNS / 8;
using Stage = Int8Stage<TILE_ROWS, TILE_COLUMNS, TILE_DEPTH>;

// A warp's operands over 32 inputs.
struct Slice {
    u32 quants[DOWN][4];
    u32 weights[ACROSS / 2][4];

    GYRE_INLINE void load(Stage& stage, int row, int column, int chunk) {
        const int lane = threadIdx.x % WARP;
#pragma unroll
        for (int r = 0; r < DOWN; ++r) ptx::ldmatrix(quants[r], &stage.quants.at(row + lane % 16, chunk + lane / 16, 16 * r));
#pragma unroll
        for (int c = 0; c < ACROSS / 2; ++c) {
            ptx::ldmatrix(weights[c], &stage.weights.at(column + lane / 16 * 8 + lane % 8, chunk + lane / 8 % 2, 16 * c));
        }
    }

    GYRE_INLINE void multiply(int (&sums)[DOWN][ACROSS][4]) const {
#pragma unroll
        for (int c = 0; c < ACROSS; ++c) {
#pragma unroll
            for (int r = 0; r < DOWN; ++r) mma_16x8x32(sums[r][c], quants[r], weights[c / 2][c % 2 * 2], weights[c / 2][c % 2 * 2 + 1]);
        }
    }
};

GYRE_KERNEL(THREADS, 1) gyre_int8_mma(const Int8Params p) {
    __shared__ ColumnTerms terms[TILE_COLUMNS];
    begin_kernel();
    const Tile tile(p, blockIdx.x, TILE_ROWS, TILE_COLUMNS);
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    const int warp_row = warp / WARPS_ACROSS * WARP_ROWS, warp_column = warp % WARPS_ACROSS * WARP_COLUMNS;
    // The main loop has at least one barrier, which publishes these.
    for (int c = threadIdx.x; c < TILE_COLUMNS; c += THREADS) terms[c] = column_terms(p, tile.column + c);

    // A slice is loaded while the one before it is multiplied, even across stages, so the matrix cores have work
    // straight after each barrier. The first product is of zeros.
    int sums[DOWN][ACROSS][4] = {};
    Slice slices[2] = {};
    const auto load = [&](Stage& stage, int slice) { slices[slice % 2].load(stage, warp_row, warp_column, 2 * slice); };
    for_each_stage<STAGES, THREADS, ALIGNED>(
        p, tile, reinterpret_cast<Stage*>(ptx::dynamic_shared()), [&](Stage& stage) { load(stage, 0); },
        [&](Stage& stage) {
#pragma unroll
            for (int slice = 0; slice < TILE_DEPTH / 32; ++slice) {
                if (slice > 0) load(stage, slice);
                slices[1 - slice % 2].multiply(sums);
            }
        });
    slices[1].multiply(sums);

    const int row = tile.row + warp_row + lane / 4, column = warp_column + lane % 4 * 2;
    float scales[2 * DOWN];
#pragma unroll
    for (int r = 0; r < 2 * DOWN; ++r) scales[r] = row_scale(p, row + 8 * r);
    store_fragments<2 * DOWN, ACROSS>(
        p, tile.split, row, tile.column + column, scales,
        [&](int r, int c) { return make_int2(sums[r / 2][c][r % 2 * 2], sums[r / 2][c][r % 2 * 2 + 1]); },
        [](int r) { return 8 * r; }, [&](int offset) { return terms[column + offset]; });
}
