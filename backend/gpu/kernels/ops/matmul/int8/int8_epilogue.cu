// Reduces the split-K partials of an INT8 GEMM in order, and applies the epilogue. With one split the accumulators may
// lie where the results go, as they do after a BLAS.
#include "ops/matmul/int8/problem.cuh"

constexpr int THREADS = 256;
constexpr int ROWS = 8;

GYRE_KERNEL(THREADS, 4) gyre_int8_epilogue(const Int8Params p) {
    begin_kernel();
    const int across = divide_up(p.n, THREADS);
    const int first_row = blockIdx.x / across * ROWS, column = blockIdx.x % across * THREADS + threadIdx.x;
    if (column >= p.n) return;
    const ColumnTerms terms = column_terms(p, column);

    int acc[ROWS] = {};
    float scales[ROWS];
#pragma unroll
    for (int r = 0; r < ROWS; ++r) scales[r] = row_scale(p, first_row + r);
#pragma unroll 1
    for (int split = 0; split < p.splits; ++split) {
#pragma unroll
        for (int r = 0; r < ROWS; ++r) acc[r] += p.partials[(i64(split) * p.m + min(first_row + r, p.m - 1)) * p.n + column];
    }
    float finished[ROWS];
#pragma unroll
    for (int r = 0; r < ROWS; ++r) finished[r] = finish(p, min(first_row + r, p.m - 1), column, dequantize(acc[r], scales[r], terms));
    // Written as integers, since the same memory may just have been read as such.
    int* const results = reinterpret_cast<int*>(p.results);
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
        if (first_row + r < p.m) results[i64(first_row + r) * p.n + column] = __float_as_int(finished[r]);
    }
}
