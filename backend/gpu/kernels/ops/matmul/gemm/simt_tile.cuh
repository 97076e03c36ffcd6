// A block's share of a tiled product, dense or by expert.
//
// TILE_ROWS: a multiple of 16.
#pragma once
#include "tile/dot_tile.cuh"
#include "ops/matmul/problem.cuh"

constexpr int TILE_COLUMNS = 128;
// A thread's sums.
constexpr int ROWS = TILE_ROWS / DOT_SIDE;
constexpr int COLUMNS = TILE_COLUMNS / DOT_SIDE;

struct TileShare {
    int tile;
    int first_column;
    // Negative for a tile that the routing does not need.
    int expert;

    GYRE_INLINE explicit TileShare(const Matmul& p) {
        const int across = divide_up(p.columns, TILE_COLUMNS);
        tile = blockIdx.x / across;
        first_column = blockIdx.x % across * TILE_COLUMNS;
        expert = p.routing.ids ? p.tile_experts[tile] : 0;
    }

    // The row of results that row `r` of the tile is, or `p.rows` and more for none.
    GYRE_INLINE int row(const Matmul& p, int r) const { return p.routing.ids ? p.tile_rows[tile * TILE_ROWS + r] : tile * TILE_ROWS + r; }
    GYRE_INLINE int column(const Matmul& p, int c) const { return min(first_column + c, p.columns - 1); }

    template <class Bias>
    GYRE_INLINE void store(const Matmul& p, const float (&totals)[ROWS][COLUMNS], Bias bias) const {
        float biases[COLUMNS];
#pragma unroll
        for (int c = 0; c < COLUMNS; ++c) biases[c] = bias(column(p, dot_column(c)));
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
            const int result_row = row(p, dot_row(r));
#pragma unroll
            for (int c = 0; c < COLUMNS; ++c) {
                const int result_column = first_column + dot_column(c);
                if (result_row < p.rows && result_column < p.columns) result_at(p, result_row, result_column) = totals[r][c] + biases[c];
            }
        }
    }
};
