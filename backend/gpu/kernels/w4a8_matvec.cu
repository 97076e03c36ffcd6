// W4A8 for a few rows, or for experts that each have few: bound by reading the weights. A lane takes a run at a
// time, multiplies the raw nibbles, and takes the zero point out through the sum of the activations.
//
// ROWS: rows that share the weights, 1 with experts. COLUMNS: a team's share. RUNS: runs that a lane has in
// flight for each column.
#include "common/matvec.cuh"
#include "common/w4a8.cuh"

static_assert(ROWS * COLUMNS <= TEAM, "each sum is stored by a lane of its own");

GYRE_KERNEL(MATVEC_THREADS, 4) gyre_w4a8_matvec(const W4a8Gemm p) {
    const int lane = threadIdx.x % TEAM;
    const int first_row = blockIdx.y * ROWS;
    const int first_column = (blockIdx.x * MATVEC_TEAMS + threadIdx.x / TEAM) * COLUMNS;
    begin_kernel();
    const int expert = p.expert_ids ? p.expert_ids[first_row] : 0;
    const bool is_expert = expert >= 0 && expert < p.experts;
    const i64 first_weight_row = is_expert ? i64(expert) * p.columns : 0;
    WeightRow weight_rows[COLUMNS];
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) weight_rows[c] = WeightRow(p, first_weight_row + min(first_column + c, p.columns - 1));
    u32 first_runs[ROWS];
#pragma unroll
    for (int r = 0; r < ROWS; ++r) first_runs[r] = min(first_row + r, p.rows - 1) / p.rows_per_input * p.runs;

    float totals[ROWS][COLUMNS] = {};
#pragma unroll 1
    for (int start = lane; start < (is_expert ? p.runs : 0); start += TEAM * RUNS) {
        WeightRun loaded[RUNS][COLUMNS];
#pragma unroll
        for (int n = 0; n < RUNS; ++n) {
#pragma unroll
            for (int c = 0; c < COLUMNS; ++c) loaded[n][c] = weight_rows[c].load<true>(p, min(start + n * TEAM, p.runs - 1));
        }
#pragma unroll
        for (int n = 0; n < RUNS; ++n) {
            const bool is_inside = start + n * TEAM < p.runs;
#pragma unroll
            for (int r = 0; r < ROWS; ++r) {
                const u32 run = first_runs[r] + min(start + n * TEAM, p.runs - 1);
                const uint4* const codes = reinterpret_cast<const uint4*>(p.codes) + 2 * run;
                const uint4 low = codes[0], high = codes[1];
                const RunTerms terms = p.terms[run];
                const float row_scale = is_inside ? terms.scale : 0.0f;
#pragma unroll
                for (int c = 0; c < COLUMNS; ++c) {
                    const WeightRun& weights = loaded[n][c];
                    const int origin = FLOAT_ORIGIN - weights.zero_point() * terms.code_sum;
                    const int sum = dot16(high, weights.half(1), dot16(low, weights.half(0), origin));
                    totals[r][c] = fmaf(from_origin(sum), row_scale * weights.scale(p.has_half_scales), totals[r][c]);
                }
            }
        }
    }

    float mine = 0.0f;
#pragma unroll
    for (int i = 0; i < ROWS * COLUMNS; ++i) {
        const float total = lane_sum(totals[i / COLUMNS][i % COLUMNS]);
        if (lane == i) mine = total;
    }
    const int row = first_row + lane / COLUMNS, column = first_column + lane % COLUMNS;
    if (lane < ROWS * COLUMNS && row < p.rows && column < p.columns) {
        p.results[i64(row) * p.columns + column] = is_expert ? mine + p.bias_of(first_weight_row + column) : 0.0f;
    }
}
