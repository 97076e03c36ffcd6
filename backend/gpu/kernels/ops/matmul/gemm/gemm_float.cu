// The GEMM of floating-point weights on FMA, dense or by expert. Both operands become F32 on their way into shared
// memory.
#include "ops/matmul/float_params.cuh"
#include "ops/matmul/gemm/simt_tile.cuh"

constexpr int K_TILE_VECTORS = DOT_K / 16;
// For each K tile, a thread fetches four values of one row of activations and of a few rows of weights.
constexpr int LINES = DOT_THREADS / K_TILE_VECTORS;
constexpr int WEIGHT_PASSES = TILE_N / LINES;
constexpr int STAGES = 2;
static_assert(TILE_M <= LINES, "one pass fetches the activations");

struct Stage {
    SharedTile<TILE_M, DOT_K> activations;
    SharedTile<TILE_N, DOT_K> weights;
};

GYRE_KERNEL(DOT_THREADS, 1) gyre_gemm_float(const FloatMatmulParams p) {
    __shared__ Stage stages[STAGES];
    begin_kernel();
    const CtaTile cta(p.matmul);
    if (cta.rows.count == 0) return;
    const Matrix matrix(p.matmul, cta.rows.expert);

    const int line = threadIdx.x / K_TILE_VECTORS, own_vector = threadIdx.x % K_TILE_VECTORS, k = p.matmul.k;
    const u8* const activation_row = p.activations.row(input_row(p.matmul, cta.row(p.matmul, line % TILE_M)));
    const u8* weight_rows[WEIGHT_PASSES];
#pragma unroll
    for (int pass = 0; pass < WEIGHT_PASSES; ++pass) weight_rows[pass] = matrix.row(p.matmul, cta.column(p.matmul, line + pass * LINES));
    uint4 activations, weights[WEIGHT_PASSES];

    float acc[ROWS][COLUMNS] = {};
    run_pipeline<STAGES>(
        matrix.exists ? divide_up(k, 4 * K_TILE_VECTORS) : 0,
        [&](int k_tile, int) {
            const int vector = k_tile * K_TILE_VECTORS + own_vector;
            activations = p.activations.values.vec4(activation_row, vector, k);
#pragma unroll
            for (int pass = 0; pass < WEIGHT_PASSES; ++pass) weights[pass] = p.weights.vec4<true>(weight_rows[pass], vector, k);
        },
        [&](int stage) {
            if (line < TILE_M) stages[stage].activations.at(line, own_vector) = widen_vec4(p.activations.values.format, activations);
#pragma unroll
            for (int pass = 0; pass < WEIGHT_PASSES; ++pass) stages[stage].weights.at(line, own_vector, pass * LINES) = widen_vec4<true>(p.weights.format, weights[pass]);
        },
        [](int) {},
        [&](int stage) {
#pragma unroll 2
            for (int vector = 0; vector < K_TILE_VECTORS; ++vector) dot_vector(acc, stages[stage].activations, stages[stage].weights, vector);
        });
    cta.store(p.matmul, acc, [](int) { return 0.0f; });
}
