// Reduces the split-K partials of an INT8 GEMM in order, and applies the epilogue. With one split the accumulators may
// lie where the results go, as they do after a BLAS.
//
// A thread takes ROWS rows of one column.
#include "ops/matmul/int8/problem.cuh"

constexpr int THREADS = 256;
constexpr int ROWS = 8;
// How many have their loads in flight together.
constexpr int SPLITS = 2;

GYRE_INLINE void reduce_column(float (&results)[ROWS], const Int8Params& p, int first_row, int layer_column, const Place& at) {
    const ColumnTerms terms = column_terms(p.matrices[at.matrix], at.column);
    // The planner bounds the partials of a split, or of a call to the BLAS, to under 2^31 bytes.
    int acc[ROWS] = {};
#pragma unroll
    for (int r = 0; r < ROWS; ++r) results[r] = row_scale(p, first_row + r);
#pragma unroll 1
    for (int first = 0; first < p.splits; first += SPLITS) {
#pragma unroll
        for (int i = 0; i < SPLITS * ROWS; ++i) {
            const int split = first + i / ROWS, r = i % ROWS;
            if (split < p.splits) acc[r] += (p.partials + i64(split) * p.m * p.n)[u32(min(first_row + r, p.m - 1) * p.n + layer_column)];
        }
    }
#pragma unroll
    for (int r = 0; r < ROWS; ++r) results[r] = dequantize(acc[r], results[r], terms);
}

GYRE_KERNEL(THREADS, 3) gyre_int8_epilogue(const Int8Params p) {
    // The GEMM has waited for whatever its weights depend on, and the next one may start on its own.
    pdl_launch_dependents();
    const int across = divide_up(p.n, THREADS);
    const int first_row = blockIdx.x / across * ROWS, layer_column = blockIdx.x % across * THREADS + threadIdx.x;
    const Place at(p, layer_column, p.strip);
    const Int8Matrix& matrix = p.matrices[at.matrix];
    pdl_wait();
    if (at.column >= matrix.n || (p.has_glu && at.matrix > 0)) return;

    float finished[ROWS];
    reduce_column(finished, p, first_row, layer_column, at);
    if (p.has_glu) {
        float up[ROWS];
        reduce_column(up, p, first_row, layer_column + p.strip, Place(p, layer_column + p.strip, p.strip));
#pragma unroll
        for (int r = 0; r < ROWS; ++r) finished[r] = p.glu.of(finished[r]) * up[r];
    }
#pragma unroll
    for (int r = 0; r < ROWS; ++r) finished[r] = finish(p, min(first_row + r, p.m - 1), at.column, finished[r]);
    // Written as integers, since the same memory may just have been read as such.
    int* const results = reinterpret_cast<int*>(matrix.results);
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
        if (first_row + r < p.m) results[i64(first_row + r) * matrix.n + at.column] = __float_as_int(finished[r]);
    }
}
