// The INT8 GEMV, which is bound by reading the weights. Rows are 16-byte aligned.
//
// ROWS: at least M. COLUMNS: a warp's outputs. VECTORS: 16-byte loads that a lane has in flight for each column.
#include "ops/matmul/int8/problem.cuh"
#include "ops/matmul/gemv_warps.cuh"

static_assert(ROWS * COLUMNS <= WARP, "each sum is stored by a lane of its own");

// The start of each column is asked for early, so that memory is busy while the activations are still being
// quantized. Much more than this holds up the quantizer's own loads.
constexpr int PREFETCHED_BYTES = 512;

GYRE_KERNEL(GEMV_THREADS, 4) gyre_int8_gemv(const Int8Params p) {
    const int lane = threadIdx.x % WARP;
    const int first_column = (blockIdx.x * GEMV_WARPS + threadIdx.x / WARP) * COLUMNS;
    const Int8Matrix& matrix = p.matrices[0];
    const i8* weights[COLUMNS];
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) {
        weights[c] = matrix.weights + i64(min(first_column + c, matrix.n - 1)) * p.k;
        if (lane == 0) prefetch(weights[c], min(p.k, PREFETCHED_BYTES));
    }
    begin_kernel();
    const int row = lane / COLUMNS, column = first_column + lane % COLUMNS;
    const float scale = row_scale(p, row);
    const ColumnTerms terms = column_terms(matrix, column);

    int acc[ROWS][COLUMNS] = {};
#pragma unroll 1
    for (int start = 16 * lane; start < p.k; start += 16 * WARP * VECTORS) {
        uint4 loaded[VECTORS][COLUMNS];
#pragma unroll
        for (int vector = 0; vector < VECTORS; ++vector) {
            const int at = start + 16 * WARP * vector;
#pragma unroll
            for (int c = 0; c < COLUMNS; ++c) loaded[vector][c] = at < p.k ? load_once(weights[c] + at) : make_uint4(0, 0, 0, 0);
        }
#pragma unroll
        for (int vector = 0; vector < VECTORS; ++vector) {
            const int at = min(start + 16 * WARP * vector, p.k - 16);
#pragma unroll
            for (int r = 0; r < ROWS; ++r) {
                const uint4 quants = *reinterpret_cast<const uint4*>(p.quants + min(r, p.m - 1) * p.k + at);
#pragma unroll
                for (int c = 0; c < COLUMNS; ++c) acc[r][c] = dot16(quants, loaded[vector][c], acc[r][c]);
            }
        }
    }

    int mine = 0;
#pragma unroll
    for (int i = 0; i < ROWS * COLUMNS; ++i) {
        const int sum = lane_sum(acc[i / COLUMNS][i % COLUMNS]);
        if (lane == i) mine = sum;
    }
    store_acc(p, 0, row, column, mine, scale, terms);
}
