// Floating-point weights times a few rows, or experts that each have few: bound by reading the weights.
//
// ROWS: rows that share the weights, 1 with experts. COLUMNS: a warp's share. QUADS: loads of four values that a
// lane has in flight for each column.
#include "ops/matmul/float_params.cuh"
#include "ops/matmul/gemv_warps.cuh"

struct Operands {
    const u8* weights[COLUMNS];
    const u8* activations[ROWS];
};

// Adds the first `quads` times four products, for F32 activations.
template <int Format>
GYRE_INLINE void add_quads(float (&totals)[ROWS][COLUMNS], const Operands& rows, int lane, int quads) {
#pragma unroll 1
    for (int start = lane; start < quads; start += WARP * QUADS) {
        uint4 stored[QUADS][COLUMNS];
#pragma unroll
        for (int i = 0; i < QUADS * COLUMNS; ++i) {
            stored[i / COLUMNS][i % COLUMNS] = load_vec4(Format, rows.weights[i % COLUMNS], min(start + i / COLUMNS * WARP, quads - 1));
        }
#pragma unroll
        for (int n = 0; n < QUADS; ++n) {
#pragma unroll
            for (int r = 0; r < ROWS; ++r) {
                const uint4 values = load_vec4(FORMAT_F32, rows.activations[r], min(start + n * WARP, quads - 1));
#pragma unroll
                for (int c = 0; c < COLUMNS; ++c) {
                    const float total = dot16(values, widen_vec4(Format, stored[n][c]), totals[r][c]);
                    totals[r][c] = start + n * WARP < quads ? total : totals[r][c];
                }
            }
        }
    }
}

GYRE_KERNEL(GEMV_THREADS, 4) gyre_gemv_float(const FloatMatmulParams p) {
    const WarpShare<ROWS, COLUMNS, GEMV_WARPS> share;
    Operands rows;
#pragma unroll
    for (int r = 0; r < ROWS; ++r) rows.activations[r] = p.activations.row(input_row(p.product, share.first_row + r));
    begin_kernel();
    const Matrix matrix = share.matrix(p.product);
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) rows.weights[c] = matrix.row(p.product, share.column(p.product, c));

    const RowFormat& inputs = p.activations.values;
    const int depth = matrix.exists ? p.product.depth : 0;
    const int quads = p.weights.has_vec4 && inputs.has_vec4 && inputs.format == FORMAT_F32 ? depth / 4 : 0;
    float totals[ROWS][COLUMNS] = {};
    if (p.weights.format == FORMAT_F32) add_quads<FORMAT_F32>(totals, rows, share.lane, quads);
    if (p.weights.format == FORMAT_F16) add_quads<FORMAT_F16>(totals, rows, share.lane, quads);
    if (p.weights.format == FORMAT_BF16) add_quads<FORMAT_BF16>(totals, rows, share.lane, quads);
#pragma unroll 1
    for (int at = 4 * quads + share.lane; at < depth; at += WARP) {
#pragma unroll
        for (int i = 0; i < ROWS * COLUMNS; ++i) {
            float& total = totals[i / COLUMNS][i % COLUMNS];
            total = fmaf(inputs.value(rows.activations[i / COLUMNS], at), p.weights.value(rows.weights[i % COLUMNS], at), total);
        }
    }
    share.store(p.product, totals, [](int) { return 0.0f; });
}
