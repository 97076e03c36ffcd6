// Argsort of F32 rows, by rank sort: each thread counts the values that sort before its own. That needs no barrier, and
// suits rows as short as a model's list of experts.
#include "tile/indexer.cuh"
#include "tile/sort_key.cuh"

constexpr int THREADS = 128;

struct ArgsortParams {
    const u8* x;
    int* results;
    Indexer x_rows;
    Divisor by_width;
    i64 values;
    u32 width;
    // Indices to write per row.
    u32 count;
    // All ones for descending order, zero for ascending.
    u32 flip;
};

GYRE_KERNEL(THREADS, 4) gyre_argsort(const ArgsortParams p) {
    begin_kernel();
    for (i64 index = i64(blockIdx.x) * THREADS + threadIdx.x; index < p.values; index += i64(gridDim.x) * THREADS) {
        const i64 row = p.by_width.quotient(index);
        const u32 column = u32(index - row * p.width);
        const float* x = reinterpret_cast<const float*>(p.x + p.x_rows.offset(row));
        const u32 own = sort_key(x[column], p.flip);
        u32 rank = 0;
#pragma unroll 8
        for (u32 other = 0; other < p.width; ++other) {
            const u32 key = sort_key(x[other], p.flip);
            rank += other < column ? key <= own : key < own;
        }
        if (rank < p.count) p.results[row * p.count + rank] = int(column);
    }
}
