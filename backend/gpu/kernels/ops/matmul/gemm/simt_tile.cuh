// A CTA's output tile in the GEMMs that use no tensor cores, dense or by expert.
//
// TILE_M: a multiple of 16.
#pragma once
#include "tile/dot_tile.cuh"
#include "ops/matmul/problem.cuh"

constexpr int TILE_N = 128;
// A thread's accumulators.
constexpr int ROWS = TILE_M / DOT_SIDE;
constexpr int COLUMNS = TILE_N / DOT_SIDE;

struct CtaTile {
    // Its count is zero for a tile that the experts do not need.
    RowTile rows;
    int first_column;

    GYRE_INLINE explicit CtaTile(const Matmul& p) {
        const int across = divide_up(p.n, TILE_N), tile = blockIdx.x / across;
        first_column = blockIdx.x % across * TILE_N;
        rows = {tile * TILE_M, p.expert_ids.ids ? 0 : TILE_M, 0, 0};
        if (p.expert_ids.ids && tile < *p.sorted.tile_count) rows = p.sorted.tiles[tile];
    }

    // The row of results that row `r` of the tile is, or `p.m` and more for none.
    GYRE_INLINE int row(const Matmul& p, int r) const { return !p.expert_ids.ids ? rows.first + r : r < rows.count ? p.sorted.rows[rows.first + r] : p.m; }
    GYRE_INLINE int column(const Matmul& p, int c) const { return min(first_column + c, p.n - 1); }

    template <class Bias>
    GYRE_INLINE void store(const Matmul& p, const float (&acc)[ROWS][COLUMNS], Bias bias) const {
        float biases[COLUMNS];
#pragma unroll
        for (int c = 0; c < COLUMNS; ++c) biases[c] = bias(column(p, dot_column(c)));
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
            const int result_row = row(p, dot_row(r));
#pragma unroll
            for (int c = 0; c < COLUMNS; ++c) {
                const int result_column = first_column + dot_column(c);
                if (result_row < p.m && result_column < p.n) result_at(p, result_row, result_column) = acc[r][c] + biases[c];
            }
        }
    }
};
