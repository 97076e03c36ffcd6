// Norms, sums and softmax of F32 rows. A row takes one warp or the whole block.
//
// Each pass reads the row again, from the cache. A value is written only by the thread that reads it, so the
// result may be an input.
#include "formats/elements.cuh"
#include "tile/indexer.cuh"

enum : u32 { RMS_NORM, LAYER_NORM, SUM, SOFTMAX };
constexpr int MAX_THREADS = 1024;

struct ReduceRowsParams {
    const u8* x;
    u8* results;
    // Either may be null.
    const u8* mask;
    const float* sinks;
    // From a row's number to its first byte, and to its head.
    Indexer x_rows, result_rows, mask_rows, heads;
    i64 rows;
    u32 width;
    // Threads for each row.
    u32 lanes;
    u32 reduction;
    u32 mask_type;
    float epsilon;
    float scale;
    // ALiBi: log2 of the ratio of neighbouring slopes, and the largest power of two among the heads.
    float slope_step;
    u32 whole_heads;
};

// Gives each thread of a row the sum or the largest of their values, in a fixed order.
template <bool LARGEST>
GYRE_INLINE float combine(const ReduceRowsParams& p, float value, float* partials) {
    value = LARGEST ? lane_max(value) : lane_sum(value);
    if (p.lanes == WARP) return value;
    const u32 lane = threadIdx.x % WARP;
    if (lane == 0) partials[threadIdx.x / WARP] = value;
    __syncthreads();
    value = lane < p.lanes / WARP ? partials[lane] : LARGEST ? partials[0] : 0.0f;
    __syncthreads();
    return LARGEST ? lane_max(value) : lane_sum(value);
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
    const bool by_warps = p.lanes == WARP;
    const int lane = by_warps ? threadIdx.x % WARP : threadIdx.x, block_rows = by_warps ? blockDim.x / WARP : 1;
    for (i64 first = i64(blockIdx.x) * block_rows; first < p.rows; first += i64(gridDim.x) * block_rows) {
        // Warps past the end stay for the shuffles, with a row of no values.
        const i64 row = first + (by_warps ? threadIdx.x / WARP : 0);
        const int width = row < p.rows ? p.width : 0;
        const float* x = reinterpret_cast<const float*>(p.x + p.x_rows.offset(row));
        float* y = reinterpret_cast<float*>(p.results + p.result_rows.offset(row));

        if (p.reduction == SOFTMAX) {
            const u32 head = u32(p.heads.offset(row));
            const float steps = head < p.whole_heads ? float(head) + 1.0f : float(head - p.whole_heads) + 0.5f;
            const Logits logits = {x, p.mask + p.mask_rows.offset(row), exp2f(p.slope_step * steps)};
            const float sink = p.sinks ? p.sinks[head] : __uint_as_float(0xff800000u);
            // A finite floor keeps a wholly masked row from making NaN.
            float largest = fmaxf(sink, -3.4028234e38f), total = 0.0f;
            FOR_EACH_COLUMN largest = fmaxf(largest, logits.at(p, column));
            largest = combine<true>(p, largest, partials);
            FOR_EACH_COLUMN total += expf(logits.at(p, column) - largest);
            total = combine<false>(p, total, partials) + expf(sink - largest);
            const float factor = total == 0.0f ? 0.0f : 1.0f / total;
            FOR_EACH_COLUMN y[column] = expf(logits.at(p, column) - largest) * factor;
            continue;
        }

        float total = 0.0f, squares = 0.0f;
        if (p.reduction != RMS_NORM) {
            FOR_EACH_COLUMN total += x[column];
            total = combine<false>(p, total, partials);
        }
        if (p.reduction == SUM) {
            if (lane == 0 && row < p.rows) y[0] = total;
            continue;
        }
        const float centre = total / float(p.width);
        FOR_EACH_COLUMN squares = fmaf(x[column] - centre, x[column] - centre, squares);
        const float factor = 1.0f / sqrtf(combine<false>(p, squares, partials) / float(p.width) + p.epsilon);
        FOR_EACH_COLUMN y[column] = (x[column] - centre) * factor;
    }
}
