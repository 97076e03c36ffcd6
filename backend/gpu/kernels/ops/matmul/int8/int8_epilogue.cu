// Adds up the splits of an INT8 product in order, and turns the sums into results. With one split the sums may
// lie where the results go, as they do after a BLAS.
#include "ops/matmul/int8/problem.cuh"

constexpr int THREADS = 256;
constexpr int ROWS = 8;

GYRE_KERNEL(THREADS, 4) gyre_int8_epilogue(const Int8Params p) {
    begin_kernel();
    const int across = divide_up(p.columns, THREADS);
    const int first_row = blockIdx.x / across * ROWS, column = blockIdx.x % across * THREADS + threadIdx.x;
    if (column >= p.columns) return;
    const ColumnTerms terms = column_terms(p, column);

    int sums[ROWS] = {};
    float scales[ROWS];
#pragma unroll
    for (int r = 0; r < ROWS; ++r) scales[r] = row_scale(p, first_row + r);
#pragma unroll 1
    for (int split = 0; split < p.splits; ++split) {
#pragma unroll
        for (int r = 0; r < ROWS; ++r) sums[r] += p.sums[(i64(split) * p.rows + min(first_row + r, p.rows - 1)) * p.columns + column];
    }
    float finished[ROWS];
#pragma unroll
    for (int r = 0; r < ROWS; ++r) finished[r] = finish(p, min(first_row + r, p.rows - 1), column, dequantize(sums[r], scales[r], terms));
    // Written as integers, since the same memory may just have been read as such.
    int* const results = reinterpret_cast<int*>(p.results);
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
        if (first_row + r < p.rows) results[i64(first_row + r) * p.columns + column] = __float_as_int(finished[r]);
    }
}
