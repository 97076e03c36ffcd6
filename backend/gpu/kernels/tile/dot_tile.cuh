// The inner loop of the DP4A and FMA GEMMs: 16 x 16 threads, each accumulating every 16th row and column of a tile.
#pragma once
#include "formats/floats.cuh"
#include "tile/pipeline.cuh"

constexpr int DOT_SIDE = 16;
constexpr int DOT_THREADS = DOT_SIDE * DOT_SIDE;
constexpr int DOT_K = 64;

// The tile's row and column for a thread's accumulator [r][c].
GYRE_INLINE int dot_row(int r) { return threadIdx.x / DOT_SIDE + DOT_SIDE * r; }
GYRE_INLINE int dot_column(int c) { return threadIdx.x % DOT_SIDE + DOT_SIDE * c; }

// Multiplies one 16-byte vector of K from both tiles, which hold bytes for integer accumulators and otherwise F32.
template <class Acc, int Rows, int Columns>
GYRE_INLINE void dot_vector(Acc (&acc)[Rows][Columns], SharedTile<DOT_SIDE * Rows, DOT_K>& quants,
                           SharedTile<DOT_SIDE * Columns, DOT_K>& weights, int vector) {
    uint4 rows[Rows];
#pragma unroll
    for (int r = 0; r < Rows; ++r) rows[r] = quants.at(dot_row(0), vector, DOT_SIDE * r);
#pragma unroll
    for (int c = 0; c < Columns; ++c) {
        const uint4 column = weights.at(dot_column(0), vector, DOT_SIDE * c);
#pragma unroll
        for (int r = 0; r < Rows; ++r) acc[r][c] = dot16(rows[r], column, acc[r][c]);
    }
#pragma unroll
    for (int i = 0; i < Rows * Columns; ++i) pin_register(acc[i / Columns][i % Columns]);
}
