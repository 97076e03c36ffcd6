// Merges the partials of split-KV attention, in a fixed order. A group of `lanes` lanes takes four columns of a row for
// each, and the grid's y numbers those column ranges. With many splits, a CTA's groups share one row, so that all loads are
// issued at once.
#include "ops/attention/problem.cuh"

constexpr int WARPS = 8;
// Splits whose loads are in flight together.
constexpr int BATCH = 4;

struct AttentionMergeParams {
    const float* acc;
    const float2* statistics;
    // The output row of each row here, or -1. If this is null, the rows are the output rows.
    const i64* targets;
    float* results;
    u32 rows;
    int splits;
    int width;
    int is_cta_per_row;
    // A power of two. Only with a CTA for each row may it be less than WARP.
    u32 lanes;
};

GYRE_KERNEL(WARPS * WARP, 4) gyre_attention_merge(const AttentionMergeParams p) {
    __shared__ Partial warp_partials[WARPS][WARP];
    const u32 warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, row = p.is_cta_per_row ? blockIdx.x : blockIdx.x * WARPS + warp;
    const int column = blockIdx.y * 4 * p.lanes + lane % p.lanes, groups = p.is_cta_per_row ? WARPS * WARP / p.lanes : 1;
    const int group = p.is_cta_per_row ? threadIdx.x / p.lanes : 0;
    begin_kernel();
    if (row >= p.rows) return;
    const i64 target = p.targets ? p.targets[row] : row;
    Partial parts[1 + BATCH] = {Partial::none()};
#pragma unroll 1
    for (int first = group * BATCH; first < p.splits; first += groups * BATCH) {
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
            const i64 index = i64(row) * p.splits + min(first + i, p.splits - 1);
            const auto sum = [&](int k) { return p.acc[index * p.width + min(column + k * int(p.lanes), p.width - 1)]; };
            parts[1 + i] = {make_float4(sum(0), sum(1), sum(2), sum(3)), p.statistics[index]};
            // A repeat of the last split gets no weight.
            if (first + i >= p.splits) parts[1 + i].statistics.x = minus_infinity();
        }
        parts[0] = Partial::merge(parts);
    }
    Partial merged = parts[0];
    if (p.is_cta_per_row) {
        warp_partials[warp][lane] = merged;
        __syncthreads();
        if (warp > 0) return;
        Partial partials[WARPS];
#pragma unroll
        for (int i = 0; i < WARPS; ++i) partials[i] = warp_partials[i][lane];
        merged = Partial::merge(partials);
#pragma unroll 1
        for (int mask = p.lanes; mask < WARP; mask *= 2) {
            const auto other = [&](float own) { return shuffle_xor(own, mask); };
            const float4 acc = make_float4(other(merged.acc.x), other(merged.acc.y), other(merged.acc.z), other(merged.acc.w));
            const Partial pair[] = {merged, {acc, make_float2(other(merged.statistics.x), other(merged.statistics.y))}};
            merged = Partial::merge(pair);
        }
        if (lane >= p.lanes) return;
    }
    const float4 vector = merged.scaled(merged.statistics.y == 0.0f ? 0.0f : 1.0f / merged.statistics.y);
    const float results[4] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
    for (int k = 0; k < 4; ++k) {
        const int at = column + k * p.lanes;
        if (target >= 0 && at < p.width) p.results[target * p.width + at] = results[k];
    }
}
