// The mainloop of the INT8 GEMMs that load their tiles without TMA.
#pragma once
#include "ops/matmul/int8/problem.cuh"
#include "tile/pipeline.cuh"

template <int Rows, int Columns, int K>
struct Int8Stage {
    SharedTile<Rows, K> quants;
    SharedTile<Columns, K> weights;
};

// Calls `begin` and `compute` on each stage of `tile`, in order, as `run_pipeline` does. `Strip` is 0 in a kernel that
// takes one matrix.
template <int Stages, int Threads, bool Aligned, int Strip, int Rows, int Columns, int K, class Begin, class Compute>
GYRE_INLINE void for_each_stage(const Int8Params& p, const Tile& tile, Int8Stage<Rows, Columns, K>* stages, Begin begin,
                                Compute compute) {
    TileLoader<Rows, K, Threads, Aligned> quants(tile.start, tile.end, [&](int r) { return in_global(p.quants) + i64(tile.input_row(r)) * p.k; });
    TileLoader<Columns, K, Threads, Aligned> weights(tile.start, tile.end, [&](int c) {
        const auto row_of = [&](const Int8Matrix& matrix, int column) { return in_global(matrix.weights) + (i64(tile.expert) * matrix.n + min(column, matrix.n - 1)) * p.k; };
        if constexpr (Strip == 0) {
            return row_of(p.matrices[0], tile.column + c);
        } else {
            const Place at(p, tile.column + c, Strip);
            return row_of(p.matrices[at.matrix], at.column);
        }
    });
    run_pipeline<Stages>(
        divide_up(tile.end - tile.start, K),
        [&](int, int stage) {
            quants.fetch(stages[stage].quants);
            weights.fetch(stages[stage].weights);
        },
        [&](int stage) {
            quants.deposit(stages[stage].quants);
            weights.deposit(stages[stage].weights);
        },
        [&](int stage) { begin(stages[stage]); }, [&](int stage) { compute(stages[stage]); });
}
