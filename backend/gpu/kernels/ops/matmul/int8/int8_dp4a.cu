// The INT8 GEMM on DP4A, for every card.
//
// TILE_M, TILE_N: multiples of 16. ALIGNED: every row of both operands is 16-byte aligned.
#include "tile/dot_tile.cuh"
#include "ops/matmul/int8/mainloop.cuh"

constexpr int ROWS = TILE_M / DOT_SIDE;
constexpr int COLUMNS = TILE_N / DOT_SIDE;
constexpr int STAGES = 2;
using Stage = Int8Stage<TILE_M, TILE_N, DOT_K>;

GYRE_KERNEL(DOT_THREADS, 2) gyre_int8_dp4a(const Int8Params p) {
    __shared__ Stage stages[STAGES];
    begin_kernel();
    const Tile tile(p, blockIdx.x, TILE_M, TILE_N);

    int acc[ROWS][COLUMNS] = {};
    for_each_stage<STAGES, DOT_THREADS, ALIGNED, 0>(p, tile, stages, [](Stage&) {}, [&](Stage& stage) {
#pragma unroll 1
        for (int vector = 0; vector < DOT_K / 16; ++vector) dot_vector(acc, stage.quants, stage.weights, vector);
    });

    ColumnTerms terms[COLUMNS];
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) terms[c] = column_terms(p.matrices[0], tile.column + dot_column(c));
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
        const int row = tile.row + dot_row(r);
        const float scale = row_scale(p, row);
#pragma unroll
        for (int c = 0; c < COLUMNS; ++c) store_acc(p, tile.split, row, tile.column + dot_column(c), acc[r][c], scale, terms[c]);
    }
}
