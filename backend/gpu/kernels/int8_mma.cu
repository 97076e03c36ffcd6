// The INT8 product on mma.sync, for the matrix cores of Turing and later.
//
// TILE_ROWS, TILE_COLUMNS, TILE_DEPTH (64 or 128), STAGES; WARP_ROWS, WARP_COLUMNS: a warp's share, multiples
// of 16. ALIGNED: every row of both operands is 16-byte aligned.
#include "common/int8_tiles.cuh"

constexpr int WARPS_ACROSS = TILE_COLUMNS / WARP_COLUMNS;
constexpr int THREADS = TILE_ROWS / WARP_ROWS * WARPS_ACROSS * TEAM;
// A warp's products of 16 rows by 8 columns.
constexpr int DOWN = WARP_ROWS / 16;
constexpr int ACROSS = WARP_COLUMNS / 8;
using Stage = Int8Stage<TILE_ROWS, TILE_COLUMNS, TILE_DEPTH>;

GYRE_KERNEL(THREADS, 1) gyre_int8_mma(const Int8Gemm p) {
    __shared__ ColumnTerms terms[TILE_COLUMNS];
    begin_kernel();
    const Tile tile(p, blockIdx.x, TILE_ROWS, TILE_COLUMNS);
    const int warp = threadIdx.x / TEAM, lane = threadIdx.x % TEAM;
    const int warp_row = warp / WARPS_ACROSS * WARP_ROWS, warp_column = warp % WARPS_ACROSS * WARP_COLUMNS;
    // The main loop has at least one barrier, which publishes these.
    for (int c = threadIdx.x; c < TILE_COLUMNS; c += THREADS) terms[c] = column_terms(p, tile.column + c);

    int sums[DOWN][ACROSS][4] = {};
    for_each_stage<STAGES, THREADS, ALIGNED>(p, tile, reinterpret_cast<Stage*>(ptx::dynamic_shared()), [&](Stage& stage) {
#pragma unroll
        for (int chunk = 0; chunk < TILE_DEPTH / 16; chunk += 2) {
            u32 a[DOWN][4];
#pragma unroll
            for (int r = 0; r < DOWN; ++r) ptx::load_matrices(a[r], &stage.codes.at(warp_row + lane % 16, chunk + lane / 16, 16 * r));
#pragma unroll
            for (int c = 0; c < ACROSS; c += 2) {
                u32 b[4];
                ptx::load_matrices(b, &stage.weights.at(warp_column + lane / 16 * 8 + lane % 8, chunk + lane / 8 % 2, 8 * c));
#pragma unroll
                for (int r = 0; r < DOWN; ++r) {
                    mma_16x8x32(sums[r][c], a[r], b[0], b[1]);
                    mma_16x8x32(sums[r][c + 1], a[r], b[2], b[3]);
                }
            }
        }
    });

    const int row = tile.row + warp_row + lane / 4, column = warp_column + lane % 4 * 2;
    float scales[2 * DOWN];
#pragma unroll
    for (int r = 0; r < 2 * DOWN; ++r) scales[r] = row_scale(p, row + 8 * r);
    store_fragments<2 * DOWN, ACROSS>(
        p, tile.split, row, tile.column + column, scales,
        [&](int r, int c) { return make_int2(sums[r / 2][c][r % 2 * 2], sums[r / 2][c][r % 2 * 2 + 1]); },
        [](int r) { return 8 * r; }, [&](int offset) { return terms[column + offset]; });
}
