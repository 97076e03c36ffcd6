// The decode GEMV of floating-point weights on FMA, dense or by expert, for every card.
//
// ROWS: rows of activations that share the weights, 1 with experts. COLUMNS: a warp's outputs. VECTORS: loads of four
// values that a lane has in flight for each column.
#include "ops/matmul/float_params.cuh"
#include "ops/matmul/gemv_warps.cuh"

struct Operands {
    const u8* weights[COLUMNS];
    const u8* activations[ROWS];
};

// Accumulates the first `vectors` times four values of K, for F32 activations.
template <int Format>
GYRE_INLINE void add_vectors(float (&acc)[ROWS][COLUMNS], const Operands& rows, int lane, int vectors) {
#pragma unroll 1
    for (int start = lane; start < vectors; start += WARP * VECTORS) {
        uint4 stored[VECTORS][COLUMNS];
#pragma unroll
        for (int i = 0; i < VECTORS * COLUMNS; ++i) {
            stored[i / COLUMNS][i % COLUMNS] = load_vec4<true>(Format, rows.weights[i % COLUMNS], min(start + i / COLUMNS * WARP, vectors - 1));
        }
#pragma unroll
        for (int n = 0; n < VECTORS; ++n) {
#pragma unroll
            for (int r = 0; r < ROWS; ++r) {
                const uint4 values = load_vec4(FORMAT_F32, rows.activations[r], min(start + n * WARP, vectors - 1));
#pragma unroll
                for (int c = 0; c < COLUMNS; ++c) {
                    const float total = dot16(values, widen_vec4<true>(Format, stored[n][c]), acc[r][c]);
                    acc[r][c] = start + n * WARP < vectors ? total : acc[r][c];
                }
            }
        }
    }
}

GYRE_KERNEL(GEMV_THREADS, 4) gyre_gemv_float(const FloatMatmulParams p) {
    const WarpTile<ROWS, COLUMNS, GEMV_WARPS> warp_tile;
    Operands rows;
#pragma unroll
    for (int r = 0; r < ROWS; ++r) rows.activations[r] = p.activations.row(input_row(p.matmul, warp_tile.first_row + r));
    begin_kernel();
    const Matrix matrix = warp_tile.matrix(p.matmul);
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) rows.weights[c] = matrix.row(p.matmul, warp_tile.column(p.matmul, c));

    const RowFormat& inputs = p.activations.values;
    const int k = matrix.exists ? p.matmul.k : 0;
    const int vectors = p.weights.has_vec4 && inputs.has_vec4 && inputs.format == FORMAT_F32 ? k / 4 : 0;
    float acc[ROWS][COLUMNS] = {};
    if (p.weights.format == FORMAT_F32) add_vectors<FORMAT_F32>(acc, rows, warp_tile.lane, vectors);
    if (p.weights.format == FORMAT_F16) add_vectors<FORMAT_F16>(acc, rows, warp_tile.lane, vectors);
    if (p.weights.format == FORMAT_BF16) add_vectors<FORMAT_BF16>(acc, rows, warp_tile.lane, vectors);
    if (p.weights.format == FORMAT_F8_E4M3) add_vectors<FORMAT_F8_E4M3>(acc, rows, warp_tile.lane, vectors);
    if (p.weights.format == FORMAT_F8_E5M2) add_vectors<FORMAT_F8_E5M2>(acc, rows, warp_tile.lane, vectors);
#pragma unroll 1
    for (int at = 4 * vectors + warp_tile.lane; at < k; at += WARP) {
#pragma unroll
        for (int i = 0; i < ROWS * COLUMNS; ++i) {
            float& total = acc[i / COLUMNS][i % COLUMNS];
            total = fmaf(inputs.value(rows.activations[i / COLUMNS], at), p.weights.value<true>(rows.weights[i % COLUMNS], at), total);
        }
    }
    warp_tile.store(p.matmul, acc, [](int) { return 0.0f; });
}
