// The mainloop of the INT8 GEMMs that load their tiles without TMA.
#pragma once
#include "ops/matmul/int8/problem.cuh"
#include "tile/pipeline.cuh"

template <int Rows, int Columns, int K>
struct Int8Stage {
    SharedTile<Rows, K> quants;
    SharedTile<Columns, K> weights;
};

// Calls `begin` and `compute` on each stage of `tile`, in order, as `run_pipeline` does.
template <int Stages, int Threads, bool Aligned, int Rows, int Columns, int K, class Begin, class Compute>
GYRE_INLINE void for_each_stage(const Int8Params& p, const Tile& tile, Int8Stage<Rows, Columns, K>* stages, Begin begin,
                                Compute compute) {
    TileLoader<Rows, K, Threads, Aligned> quants([&](int r) { return p.quants + i64(min(tile.row + r, p.m - 1)) * p.k; });
    TileLoader<Columns, K, Threads, Aligned> weights(
        [&](int c) { return p.weights + i64(min(tile.column + c, p.n - 1)) * p.k; });
    run_pipeline<Stages>(
        divide_up(tile.end - tile.start, K),
        [&](int k_tile, int stage) {
            quants.fetch(stages[stage].quants, tile.start + k_tile * K, tile.end);
            weights.fetch(stages[stage].weights, tile.start + k_tile * K, tile.end);
        },
        [&](int stage) {
            quants.deposit(stages[stage].quants);
            weights.deposit(stages[stage].weights);
        },
        [&](int stage) { begin(stages[stage]); }, [&](int stage) { compute(stages[stage]); });
}
