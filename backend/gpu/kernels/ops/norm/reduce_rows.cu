// Norms, sums and softmax of F32 rows. A row takes one warp or the whole CTA.
//
// Each pass reads the row again, from the cache. A value is written only by the thread that reads it, so the kernel may
// run in place.
#include "formats/elements.cuh"
#include "tile/indexer.cuh"

enum : u32 { RMS_NORM, LAYER_NORM, SUM, SOFTMAX, L2_NORM };
constexpr int MAX_THREADS = 1024;

struct ReduceRowsParams {
    const u8* x;
    u8* results;
    // Either may be null.
    const u8* mask;
    const float* sinks;
    // Each maps a row index to a byte offset, except `heads`, which maps it to the row's head.
    Indexer x_rows, result_rows, mask_rows, heads;
    i64 rows;
    u32 width;
    // Threads per row.
    u32 lanes;
    u32 reduction;
    u32 mask_type;
    float epsilon;
    float scale;
    // ALiBi: log2 of the ratio of neighbouring slopes, and the number of heads rounded down to a power of two.
    float slope_step;
    u32 heads_pow2;
};

// The sum or maximum over a row's threads, in a fixed order.
template <bool IsMax>
GYRE_INLINE float all_reduce(const ReduceRowsParams& p, float value, float* partials) {
    value = IsMax ? lane_max(value) : lane_sum(value);
    if (p.lanes == WARP) return value;
    const u32 lane = threadIdx.x % WARP;
    if (lane == 0) partials[threadIdx.x / WARP] = value;
    __syncthreads();
    value = lane < p.lanes / WARP ? partials[lane] : IsMax ? partials[0] : 0.0f;
    __syncthreads();
    return IsMax ? lane_max(value) : lane_sum(value);
}

#define FOR_EACH_COLUMN _Pragma("unroll 4") for (int column = lane; column < width; column += int(p.lanes))

struct Logits {
    const float* x;
    const u8* mask;
    float slope;

    GYRE_INLINE float at(const ReduceRowsParams& p, int column) const {
        const float scaled = x[column] * p.scale;
        if (!p.mask) return scaled;
        const bool is_half = p.mask_type == element::F16;
        return scaled + slope * (is_half ? half_to_float(reinterpret_cast<const u16*>(mask)[column]) : reinterpret_cast<const float*>(mask)[column]);
    }
};

GYRE_KERNEL(MAX_THREADS, 1) gyre_reduce_rows(const ReduceRowsParams p) {
    __shared__ float partials[MAX_THREADS / WARP];
    begin_kernel();
    const bool is_warp_per_row = p.lanes == WARP;
    const int lane = is_warp_per_row ? threadIdx.x % WARP : threadIdx.x, block_rows = is_warp_per_row ? blockDim.x / WARP : 1;
    for (i64 first = i64(blockIdx.x) * block_rows; first < p.rows; first += i64(gridDim.x) * block_rows) {
        // Warps past the last row still take part in the shuffles, with an empty row.
        const i64 row = first + (is_warp_per_row ? threadIdx.x / WARP : 0);
        const int width = row < p.rows ? p.width : 0;
        const float* x = reinterpret_cast<const float*>(p.x + p.x_rows.offset(row));
        float* y = reinterpret_cast<float*>(p.results + p.result_rows.offset(row));

        if (p.reduction == SOFTMAX) {
            const u32 head = u32(p.heads.offset(row));
            const float slope_index = head < p.heads_pow2 ? float(head) + 1.0f : float(head - p.heads_pow2) + 0.5f;
            const Logits logits = {x, p.mask + p.mask_rows.offset(row), exp2f(p.slope_step * slope_index)};
            const float sink = p.sinks ? p.sinks[head] : __uint_as_float(0xff800000u);
            // A finite initial maximum keeps a fully masked row from producing NaN.
            float largest = fmaxf(sink, -3.4028234e38f), total = 0.0f;
            FOR_EACH_COLUMN largest = fmaxf(largest, logits.at(p, column));
            largest = all_reduce<true>(p, largest, partials);
            FOR_EACH_COLUMN total += expf(logits.at(p, column) - largest);
            total = all_reduce<false>(p, total, partials) + expf(sink - largest);
            const float factor = total == 0.0f ? 0.0f : 1.0f / total;
            FOR_EACH_COLUMN y[column] = expf(logits.at(p, column) - largest) * factor;
            continue;
        }

        float total = 0.0f, squares = 0.0f;
        if (p.reduction == LAYER_NORM || p.reduction == SUM) {
            FOR_EACH_COLUMN total += x[column];
            total = all_reduce<false>(p, total, partials);
        }
        if (p.reduction == SUM) {
            if (lane == 0 && row < p.rows) y[0] = total;
            continue;
        }
        const float mean = total / float(p.width);
        FOR_EACH_COLUMN squares = fmaf(x[column] - mean, x[column] - mean, squares);
        squares = all_reduce<false>(p, squares, partials);
        const float factor = 1.0f / (p.reduction == L2_NORM ? fmaxf(sqrtf(squares), p.epsilon) : sqrtf(squares / float(p.width) + p.epsilon));
        FOR_EACH_COLUMN y[column] = (x[column] - mean) * factor;
    }
}
