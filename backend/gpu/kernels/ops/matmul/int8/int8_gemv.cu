// The INT8 GEMV, which is bound by reading the weights. Rows are 16-byte aligned.
//
// ROWS: at least M. COLUMNS: a warp's outputs. VECTORS: loads of 16 weights that a lane has in flight for each column.
// FOUR_BITS: defined if the weights have four bits, and rows that are aligned to 8 bytes.
#include "ops/matmul/int8/problem.cuh"
#include "ops/matmul/gemv_warps.cuh"

static_assert(ROWS * COLUMNS <= WARP, "each sum is stored by a lane of its own");

// The start of each column is asked for early, so that memory is busy while the activations are still being
// quantized. Much more than this holds up the quantizer's own loads.
constexpr int PREFETCHED_BYTES = 512;

#ifdef FOUR_BITS
constexpr int PER_BYTE = 2;

// Sixteen weights as they are stored.
struct Stored {
    uint2 nibbles;
    u32 relative_scale;

    static GYRE_INLINE LevelTable& table() {
        __shared__ LevelTable shared;
        return shared;
    }
    static GYRE_INLINE void prepare(const Int8Params& p) { table().fill<GEMV_THREADS>(p.codebook); }
    static GYRE_INLINE Stored load(const Int8Params& p, const i8* from) {
        return {*reinterpret_cast<const uint2*>(from), p.codebook.relative_scale(u64(from - p.matrices[0].weights) / sizeof(uint2))};
    }
    // Those of `Stored{}` are zeros, since so is its relative scale.
    GYRE_INLINE uint4 weights() const { return table().expand(nibbles, relative_scale); }
};
#else
constexpr int PER_BYTE = 1;

struct Stored {
    uint4 bytes;

    static GYRE_INLINE void prepare(const Int8Params&) {}
    static GYRE_INLINE Stored load(const Int8Params&, const i8* from) { return {load_once(from)}; }
    GYRE_INLINE uint4 weights() const { return bytes; }
};
#endif

GYRE_KERNEL(GEMV_THREADS, 4) gyre_int8_gemv(const Int8Params p) {
    const int lane = threadIdx.x % WARP;
    const int first_column = (blockIdx.x * GEMV_WARPS + threadIdx.x / WARP) * COLUMNS;
    const Int8Matrix& matrix = p.matrices[0];
    const i8* weights[COLUMNS];
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) {
        weights[c] = matrix.weights + i64(min(first_column + c, matrix.n - 1)) * (p.k / PER_BYTE);
        if (lane == 0) prefetch(weights[c], min(p.k / PER_BYTE, PREFETCHED_BYTES));
    }
    begin_kernel();
    const int row = lane / COLUMNS, column = first_column + lane % COLUMNS;
    const float scale = row_scale(p, row);
    const ColumnTerms terms = column_terms(matrix, column);
    Stored::prepare(p);

    int acc[ROWS][COLUMNS] = {};
#pragma unroll 1
    for (int start = 16 * lane; start < p.k; start += 16 * WARP * VECTORS) {
        Stored loaded[VECTORS][COLUMNS];
#pragma unroll
        for (int vector = 0; vector < VECTORS; ++vector) {
            const int at = start + 16 * WARP * vector;
#pragma unroll
            for (int c = 0; c < COLUMNS; ++c) loaded[vector][c] = at < p.k ? Stored::load(p, weights[c] + at / PER_BYTE) : Stored{};
        }
#pragma unroll
        for (int vector = 0; vector < VECTORS; ++vector) {
            const int at = min(start + 16 * WARP * vector, p.k - 16);
            uint4 expanded[COLUMNS];
#pragma unroll
            for (int c = 0; c < COLUMNS; ++c) expanded[c] = loaded[vector][c].weights();
#pragma unroll
            for (int r = 0; r < ROWS; ++r) {
                const uint4 quants = *reinterpret_cast<const uint4*>(p.quants + min(r, p.m - 1) * p.k + at);
#pragma unroll
                for (int c = 0; c < COLUMNS; ++c) acc[r][c] = dot16(quants, expanded[c], acc[r][c]);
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
