// Joins the splits of attention, in a fixed order. A warp takes 4 * WARP columns of a row, and the grid's y counts
// those parts of a row. Where the splits are many, a block's warps share one row, so that all loads start at once.
#include "ops/attention/problem.cuh"

constexpr int WARPS = 8;
// Splits whose loads are in flight together.
constexpr int BATCH = 4;

struct AttentionMergeParams {
    const float* sums;
    const float2* statistics;
    // The row of the result that each row belongs to, or -1. If this is null, they are the result's.
    const i64* targets;
    float* results;
    u32 rows;
    int splits;
    int width;
    int shares_rows;
};

GYRE_KERNEL(WARPS * WARP, 4) gyre_attention_merge(const AttentionMergeParams p) {
    __shared__ Partial found[WARPS][WARP];
    const u32 warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, row = p.shares_rows ? blockIdx.x : blockIdx.x * WARPS + warp;
    const int column = blockIdx.y * 4 * WARP + lane;
    begin_kernel();
    if (row >= p.rows) return;
    const i64 target = p.targets ? p.targets[row] : row;
    Partial parts[1 + BATCH] = {Partial::none()};
#pragma unroll 1
    for (int first = p.shares_rows ? warp * BATCH : 0; first < p.splits; first += p.shares_rows ? WARPS * BATCH : BATCH) {
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
            const i64 index = i64(row) * p.splits + min(first + i, p.splits - 1);
            const auto sum = [&](int k) { return p.sums[index * p.width + min(column + k * WARP, p.width - 1)]; };
            parts[1 + i] = {make_float4(sum(0), sum(1), sum(2), sum(3)), p.statistics[index]};
            // A repeat of the last split gets no weight.
            if (first + i >= p.splits) parts[1 + i].statistics.x = minus_infinity();
        }
        parts[0] = Partial::join(parts);
    }
    Partial whole = parts[0];
    if (p.shares_rows) {
        found[warp][lane] = whole;
        __syncthreads();
        if (warp > 0) return;
        Partial shares[WARPS];
#pragma unroll
        for (int i = 0; i < WARPS; ++i) shares[i] = found[i][lane];
        whole = Partial::join(shares);
    }
    const float4 quad = whole.scaled(whole.statistics.y == 0.0f ? 0.0f : 1.0f / whole.statistics.y);
    const float results[4] = {quad.x, quad.y, quad.z, quad.w};
#pragma unroll
    for (int k = 0; k < 4; ++k) {
        if (target >= 0 && column + k * WARP < p.width) p.results[target * p.width + column + k * WARP] = results[k];
    }
}
