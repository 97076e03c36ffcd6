// The main loop of the INT8 products that load their own tiles.
#pragma once
#include "ops/matmul/int8/problem.cuh"
#include "tile/pipeline.cuh"

template <int Rows, int Columns, int Depth>
struct Int8Stage {
    SharedTile<Rows, Depth> quants;
    SharedTile<Columns, Depth> weights;
};

// Calls `begin` and `compute` on each stage of `tile`, in order, as `run_pipeline` does.
template <int Stages, int Threads, bool Aligned, int Rows, int Columns, int Depth, class Begin, class Compute>
GYRE_INLINE void for_each_stage(const Int8Params& p, const Tile& tile, Int8Stage<Rows, Columns, Depth>* ring, Begin begin,
                                Compute compute) {
    TileLoader<Rows, Depth, Threads, Aligned> quants([&](int r) { return p.quants + i64(min(tile.row + r, p.rows - 1)) * p.depth; });
    TileLoader<Columns, Depth, Threads, Aligned> weights(
        [&](int c) { return p.weights + i64(min(tile.column + c, p.columns - 1)) * p.depth; });
    run_pipeline<Stages>(
        divide_up(tile.end - tile.start, Depth),
        [&](int step, int stage) {
            quants.fetch(ring[stage].quants, tile.start + step * Depth, tile.end);
            weights.fetch(ring[stage].weights, tile.start + step * Depth, tile.end);
        },
        [&](int stage) {
            quants.deposit(ring[stage].quants);
            weights.deposit(ring[stage].weights);
        },
        [&](int stage) { begin(ring[stage]); }, [&](int stage) { compute(ring[stage]); });
}
