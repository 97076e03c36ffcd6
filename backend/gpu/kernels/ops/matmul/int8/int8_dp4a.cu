// The INT8 product on four-way byte dot products, for every card.
//
// TILE_ROWS, TILE_COLUMNS: multiples of 16. ALIGNED: every row of both operands is 16-byte aligned.
#include "tile/dot_tile.cuh"
#include "ops/matmul/int8/mainloop.cuh"

constexpr int ROWS = TILE_ROWS / DOT_SIDE;
constexpr int COLUMNS = TILE_COLUMNS / DOT_SIDE;
constexpr int STAGES = 2;
using Stage = Int8Stage<TILE_ROWS, TILE_COLUMNS, DOT_DEPTH>;

GYRE_KERNEL(DOT_THREADS, 2) gyre_int8_dp4a(const Int8Params p) {
    __shared__ Stage ring[STAGES];
    begin_kernel();
    const Tile tile(p, blockIdx.x, TILE_ROWS, TILE_COLUMNS);

    int sums[ROWS][COLUMNS] = {};
    for_each_stage<STAGES, DOT_THREADS, ALIGNED>(p, tile, ring, [](Stage&) {}, [&](Stage& stage) {
#pragma unroll 1
        for (int chunk = 0; chunk < DOT_DEPTH / 16; ++chunk) dot_chunk(sums, stage.quants, stage.weights, chunk);
    });

    ColumnTerms terms[COLUMNS];
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) terms[c] = column_terms(p, tile.column + dot_column(c));
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
        const int row = tile.row + dot_row(r);
        const float scale = row_scale(p, row);
#pragma unroll
        for (int c = 0; c < COLUMNS; ++c) store_sum(p, tile.split, row, tile.column + dot_column(c), sums[r][c], scale, terms[c]);
    }
}
