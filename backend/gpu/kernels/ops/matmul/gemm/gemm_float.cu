// The tiled product of floating-point weights, dense or by expert. Both operands become F32 on their way into
// shared memory.
#include "ops/matmul/float_params.cuh"
#include "ops/matmul/gemm/simt_tile.cuh"

constexpr int STEP_QUADS = DOT_DEPTH / 16;
// Each thread fetches four values of one row of activations a step, and of a few rows of weights.
constexpr int LINES = DOT_THREADS / STEP_QUADS;
constexpr int WEIGHT_PASSES = TILE_COLUMNS / LINES;
constexpr int STAGES = 2;
static_assert(TILE_ROWS <= LINES, "one pass fetches the activations");

struct Stage {
    SharedTile<TILE_ROWS, DOT_DEPTH> activations;
    SharedTile<TILE_COLUMNS, DOT_DEPTH> weights;
};

GYRE_KERNEL(DOT_THREADS, 1) gyre_gemm_float(const FloatMatmulParams p) {
    __shared__ Stage ring[STAGES];
    begin_kernel();
    const TileShare share(p.product);
    if (share.expert < 0) return;
    const Matrix matrix(p.product, share.expert);

    const int line = threadIdx.x / STEP_QUADS, own_quad = threadIdx.x % STEP_QUADS, depth = p.product.depth;
    const u8* const activation_row = p.activations.row(input_row(p.product, share.row(p.product, line % TILE_ROWS)));
    const u8* weight_rows[WEIGHT_PASSES];
#pragma unroll
    for (int pass = 0; pass < WEIGHT_PASSES; ++pass) weight_rows[pass] = matrix.row(p.product, share.column(p.product, line + pass * LINES));
    uint4 activations, weights[WEIGHT_PASSES];

    float totals[ROWS][COLUMNS] = {};
    run_pipeline<STAGES>(
        matrix.exists ? divide_up(depth, 4 * STEP_QUADS) : 0,
        [&](int step, int) {
            const int quad = step * STEP_QUADS + own_quad;
            activations = p.activations.values.quad(activation_row, quad, depth);
#pragma unroll
            for (int pass = 0; pass < WEIGHT_PASSES; ++pass) weights[pass] = p.weights.quad(weight_rows[pass], quad, depth);
        },
        [&](int stage) {
            if (line < TILE_ROWS) ring[stage].activations.at(line, own_quad) = widen_vec4(p.activations.values.format, activations);
#pragma unroll
            for (int pass = 0; pass < WEIGHT_PASSES; ++pass) ring[stage].weights.at(line, own_quad, pass * LINES) = widen_vec4(p.weights.format, weights[pass]);
        },
        [](int) {},
        [&](int stage) {
#pragma unroll 2
            for (int quad = 0; quad < STEP_QUADS; ++quad) dot_chunk(totals, ring[stage].activations, ring[stage].weights, quad);
        });
    share.store(p.product, totals, [](int) { return 0.0f; });
}
