// Quantized weights times a few rows, or experts that each have few: bound by reading the weights. A lane takes a
// run at a time, multiplies the raw quants, and takes zero points and offsets out through the sum of the activations.
//
// ROWS: rows that share the weights, 1 with experts. COLUMNS: a warp's share. RUNS: runs that a lane has in
// flight for each column.
#include "ops/matmul/dp4a_params.cuh"
#include "ops/matmul/gemv_warps.cuh"

// As many as fit the registers with no spill, which is most on Hopper.
constexpr bool IS_HOPPER = GYRE_SM == 90;
constexpr int RESIDENT_BLOCKS = ROWS > 1 ? (IS_HOPPER && !IS_W4A8 ? 4 : 3) : IS_HOPPER && IS_W4A8 && RUNS == 1 ? 7 : 4;
// Of each column, asked for while the activations are still being quantized. More holds up the quantizer's loads.
constexpr int PREFETCHED_BYTES = 256;

GYRE_INLINE float add_run(float total, const SubBlock& weights, const uint4 (&quants)[2], const SubBlockTerms& terms) {
    constexpr u32 FEATURES = block_features(FORMAT);
    constexpr int PARTS = FEATURES & HAS_HALF_SCALES ? 2 : 1;
#pragma unroll
    for (int part = 0; part < PARTS; ++part) {
        const int code_sum = PARTS == 2 ? terms.half_sum(part) : terms.sum();
        int sum = dot16(quants[part], weights.half(part), FLOAT_ORIGIN - weights.zero_point * code_sum);
        if (PARTS == 1) sum = dot16(quants[1], weights.half(1), sum);
        total = fmaf(from_origin(sum), terms.scale * weights.scales[part], total);
        if (FEATURES & HAS_OFFSETS) total = fmaf(terms.scale * float(code_sum), weights.offsets[part], total);
    }
    return total;
}

GYRE_KERNEL(GEMV_THREADS, RESIDENT_BLOCKS) gyre_gemv_dp4a(const Dp4aParams p) {
    const WarpShare<ROWS, COLUMNS, GEMV_WARPS> share;
    if (share.lane < COLUMNS && !p.product.routing.ids && blockIdx.y + blockIdx.z + p.product.first_group == 0) {
        // No format takes fewer than 8 bytes a run.
        prefetch(p.product.weights + share.column(p.product, share.lane) * p.product.strides[0], min(8 * p.runs, PREFETCHED_BYTES));
    }
    u32 first_runs[ROWS];
#pragma unroll
    for (int r = 0; r < ROWS; ++r) first_runs[r] = input_row(p.product, share.first_row + r) * p.runs;
    // Only an expert's number has to be waited for. Other blocks work out their addresses first.
    if (p.product.routing.ids) pdl_wait();
    const Matrix matrix = share.matrix(p.product);
    WeightRow weight_rows[COLUMNS];
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) weight_rows[c] = WeightRow(p, matrix, share.column(p.product, c));
    begin_kernel();

    float totals[ROWS][COLUMNS] = {};
#pragma unroll 1
    for (int start = share.lane; start < (matrix.exists ? p.runs : 0); start += WARP * RUNS) {
        StoredSubBlock stored[RUNS][COLUMNS];
#pragma unroll
        for (int n = 0; n < RUNS; ++n) {
#pragma unroll
            for (int c = 0; c < COLUMNS; ++c) weight_rows[c].load<true>(stored[n][c], p, min(start + n * WARP, p.runs - 1));
        }
#pragma unroll
        for (int n = 0; n < RUNS; ++n) {
            const u32 run = min(start + n * WARP, p.runs - 1);
            SubBlock weights[COLUMNS];
#pragma unroll
            for (int c = 0; c < COLUMNS; ++c) weights[c] = p.decode(stored[n][c], run);
#pragma unroll
            for (int r = 0; r < ROWS; ++r) {
                const uint4* const source = reinterpret_cast<const uint4*>(p.quants) + 2 * (first_runs[r] + run);
                const uint4 quants[2] = {source[0], source[1]};
                SubBlockTerms terms = p.terms[first_runs[r] + run];
                if (start + n * WARP >= p.runs) terms.scale = 0.0f;
#pragma unroll
                for (int c = 0; c < COLUMNS; ++c) totals[r][c] = add_run(totals[r][c], weights[c], quants, terms);
            }
        }
    }
    share.store(p.product, totals, [&](int column) { return p.bias_of(matrix, column); });
}
