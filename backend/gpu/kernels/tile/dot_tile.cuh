// The core of the tiled DP4A and FMA products: 16 x 16 threads, each summing every 16th row and column of a tile.
#pragma once
#include "formats/floats.cuh"
#include "tile/pipeline.cuh"

constexpr int DOT_SIDE = 16;
constexpr int DOT_THREADS = DOT_SIDE * DOT_SIDE;
constexpr int DOT_DEPTH = 64;

// The tile's row and column for a thread's sum [r][c].
GYRE_INLINE int dot_row(int r) { return threadIdx.x / DOT_SIDE + DOT_SIDE * r; }
GYRE_INLINE int dot_column(int c) { return threadIdx.x % DOT_SIDE + DOT_SIDE * c; }

// Adds the products of one 16-byte chunk of both tiles, which hold bytes for integer sums and else F32.
template <class Sum, int Rows, int Columns>
GYRE_INLINE void dot_chunk(Sum (&sums)[Rows][Columns], SharedTile<DOT_SIDE * Rows, DOT_DEPTH>& quants,
                           SharedTile<DOT_SIDE * Columns, DOT_DEPTH>& weights, int chunk) {
    uint4 rows[Rows];
#pragma unroll
    for (int r = 0; r < Rows; ++r) rows[r] = quants.at(dot_row(0), chunk, DOT_SIDE * r);
#pragma unroll
    for (int c = 0; c < Columns; ++c) {
        const uint4 column = weights.at(dot_column(0), chunk, DOT_SIDE * c);
#pragma unroll
        for (int r = 0; r < Rows; ++r) sums[r][c] = dot16(rows[r], column, sums[r][c]);
    }
#pragma unroll
    for (int i = 0; i < Rows * Columns; ++i) pin_register(sums[i / Columns][i % Columns]);
}
