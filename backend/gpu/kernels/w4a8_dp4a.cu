// Tiled W4A8, dense or by expert. Weights become signed bytes on their way into shared memory, once for all the
// rows of a tile, and then meet the core of the INT8 product.
//
// TILE_ROWS: a multiple of 16. FOLD_RUNS: runs summed as integers before they are scaled, 1 or 2.
#include "common/dot_tiles.cuh"
#include "common/w4a8.cuh"

constexpr int STEP_RUNS = DOT_DEPTH / RUN;
// Each thread fetches one run of weights a step.
constexpr int TILE_COLUMNS = DOT_THREADS / STEP_RUNS;
constexpr int ROWS = TILE_ROWS / DOT_SIDE;
constexpr int COLUMNS = TILE_COLUMNS / DOT_SIDE;
constexpr int STAGES = 2;

struct Stage {
    SharedTile<TILE_ROWS, DOT_DEPTH> codes;
    SharedTile<TILE_COLUMNS, DOT_DEPTH> weights;
    float row_scales[TILE_ROWS][STEP_RUNS];
    float column_scales[TILE_COLUMNS][STEP_RUNS];
};

GYRE_INLINE void accumulate(float (&totals)[ROWS][COLUMNS], Stage& stage, int run) {
    int sums[ROWS][COLUMNS];
#pragma unroll
    for (int i = 0; i < ROWS * COLUMNS; ++i) sums[i / COLUMNS][i % COLUMNS] = FLOAT_ORIGIN;
#pragma unroll
    for (int chunk = 0; chunk < 2 * FOLD_RUNS; ++chunk) dot_chunk(sums, stage.codes, stage.weights, 2 * run + chunk);

    float row_scales[ROWS];
#pragma unroll
    for (int r = 0; r < ROWS; ++r) row_scales[r] = stage.row_scales[dot_row(r)][run];
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) {
        const float column_scale = stage.column_scales[dot_column(c)][run];
#pragma unroll
        for (int r = 0; r < ROWS; ++r) totals[r][c] = fmaf(from_origin(sums[r][c]), row_scales[r] * column_scale, totals[r][c]);
    }
}

GYRE_KERNEL(DOT_THREADS, 1) gyre_w4a8_dp4a(const W4a8Gemm p) {
    __shared__ Stage ring[STAGES];
    begin_kernel();
    const int across = divide_up(p.columns, TILE_COLUMNS);
    const int tile = blockIdx.x / across, first_column = blockIdx.x % across * TILE_COLUMNS;
    const int expert = p.expert_ids ? p.tile_experts[tile] : 0;
    if (expert < 0) return;
    const bool is_expert = expert < p.experts;
    const i64 first_weight_row = is_expert ? i64(expert) * p.columns : 0;
    // The row of results that row `r` of the tile is, or `p.rows` and more for none.
    const auto result_row = [&](int r) { return p.expert_ids ? p.tile_rows[tile * TILE_ROWS + r] : tile * TILE_ROWS + r; };
    const auto first_run = [&](int r) { return min(result_row(r), p.rows - 1) / p.rows_per_input * p.runs; };

    TileLoader<TILE_ROWS, DOT_DEPTH, DOT_THREADS, true> codes([&](int r) { return p.codes + i64(first_run(r)) * RUN; });
    const int own_line = threadIdx.x / STEP_RUNS, own_run = threadIdx.x % STEP_RUNS;
    const WeightRow own_weights(p, first_weight_row + min(first_column + own_line, p.columns - 1));
    const RunTerms* const own_terms = p.terms + first_run(own_line % TILE_ROWS);
    WeightRun weights;
    float row_scale;

    float totals[ROWS][COLUMNS] = {};
    run_pipeline<STAGES>(
        is_expert ? divide_up(p.runs, STEP_RUNS) : 0,
        [&](int step, int stage) {
            // A run past the end meets activations of zero.
            const int run = min(step * STEP_RUNS + own_run, p.runs - 1);
            codes.fetch(ring[stage].codes, step * DOT_DEPTH, p.runs * RUN);
            weights = own_weights.load<false>(p, run);
            row_scale = own_terms[run].scale;
        },
        [&](int stage) {
            codes.deposit(ring[stage].codes);
            ring[stage].weights.at(own_line, 2 * own_run) = weights.signed_half(0);
            ring[stage].weights.at(own_line, 2 * own_run + 1) = weights.signed_half(1);
            ring[stage].column_scales[own_line][own_run] = weights.scale(p.has_half_scales);
            if (own_line < TILE_ROWS) ring[stage].row_scales[own_line][own_run] = row_scale;
        },
        [](int) {},
        [&](int stage) {
#pragma unroll 1
            for (int run = 0; run < STEP_RUNS; run += FOLD_RUNS) accumulate(totals, ring[stage], run);
        });

    float biases[COLUMNS];
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) biases[c] = is_expert ? p.bias_of(first_weight_row + min(first_column + dot_column(c), p.columns - 1)) : 0.0f;
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
        const int row = result_row(dot_row(r));
#pragma unroll
        for (int c = 0; c < COLUMNS; ++c) {
            const int column = first_column + dot_column(c);
            if (row < p.rows && column < p.columns) p.results[i64(row) * p.columns + column] = totals[r][c] + biases[c];
        }
    }
}
