// Norms, sums, running sums and softmax of rows. A row takes one warp, the whole CTA or, except for a norm, several CTAs.
//
// Each pass reads the row again, from the cache. A value is written only by the thread that last reads it, so the kernel
// may run in place.
#include "formats/elements.cuh"
#include "tile/reduce.cuh"
#include "tile/row_parts.cuh"

enum : u32 { RMS_NORM, LAYER_NORM, L2_NORM, SUM, CUMSUM, SOFTMAX };
constexpr int MAX_THREADS = 1024;

struct ReduceRowsParams {
    const u8* x;
    u8* results;
    // Either may be null.
    const u8* mask;
    const float* sinks;
    // For each part of a split row: its sum, or for a softmax a `float2` of its largest logit and the sum relative to that.
    double* partials;
    // Each maps a row index to a byte offset, except `heads`, which maps it to the row's head.
    Indexer x_rows, result_rows, mask_rows, heads;
    RowParts split;
    // Threads per row, or per part.
    u32 lanes;
    u32 reduction;
    // Only a norm takes any but F32.
    u32 dtype;
    u32 mask_type;
    float epsilon;
    // Multiplies the logits of a softmax, and divides a sum.
    float scale;
    // ALiBi: log2 of the ratio of neighbouring slopes, and the number of heads rounded down to a power of two.
    float slope_step;
    u32 heads_pow2;
};

// The threads that share a row or a part of one. Their results do not depend on timing.
struct Lanes : RowPart {
    int lane, lanes;
    CtaScan<double>& shared;

    template <class T, class OverWarp>
    GYRE_INLINE T all_reduce(T value, T neutral, OverWarp over_warp) const {
        value = over_warp(value);
        if (lanes == WARP) return value;
        T* const of_warp = reinterpret_cast<T*>(shared.of_warp);
        if (lane % WARP == 0) of_warp[lane / WARP] = value;
        __syncthreads();
        value = lane % WARP < lanes / WARP ? of_warp[lane % WARP] : neutral;
        __syncthreads();
        return over_warp(value);
    }

    template <class T>
    GYRE_INLINE T sum(T value) const {
        return all_reduce(value, T(0), [](T own) { return lane_sum(own); });
    }

    GYRE_INLINE float maximum(float value) const {
        return all_reduce(value, __uint_as_float(0xff800000u), [](float own) { return lane_max(own); });
    }

    GYRE_INLINE double scan(double value, double& total) const {
        if (lanes == WARP) return lane_scan(value, total);
        value = shared.exclusive(value, total);
        __syncthreads();
        return value;
    }
};

#define FOR_EACH_COLUMN _Pragma("unroll 4") for (int column = row.start + row.lane; column < row.end; column += row.lanes)
#define FOR_EACH_PARTIAL(parts) for (int part = row.lane; part < (parts); part += row.lanes)

template <class T>
GYRE_INLINE void normalize(const ReduceRowsParams& p, const Lanes& row, const T* x, T* y) {
    const auto value = [&](int column) {
        if constexpr (IS_SAME<T, float>) return x[column];
        else return element::upcast(p.dtype, x[column]);
    };
    float mean = 0.0f, squares = 0.0f;
    if (p.reduction == LAYER_NORM) {
        FOR_EACH_COLUMN mean += value(column);
        mean = row.sum(mean) / float(p.split.width);
    }
    FOR_EACH_COLUMN squares = fmaf(value(column) - mean, value(column) - mean, squares);
    squares = row.sum(squares);
    const float factor = 1.0f / (p.reduction == L2_NORM ? fmaxf(sqrtf(squares), p.epsilon) : sqrtf(squares / float(p.split.width) + p.epsilon));
    FOR_EACH_COLUMN {
        if constexpr (IS_SAME<T, float>) y[column] = (value(column) - mean) * factor;
        else y[column] = element::downcast(p.dtype, (value(column) - mean) * factor);
    }
}

// Sums are in F64. In F32, a running sum of probabilities would step at tokens that have none, where the order of its
// additions changes, and a sampler could draw those.
GYRE_INLINE void add_up(const ReduceRowsParams& p, const Lanes& row, const float* x, float* y, bool writes) {
    double* const partials = p.partials + row.row * p.split.parts;
    if (p.reduction == SUM && !p.split.is_partial && row.part > 0) return;
    double total = 0.0;
    if (p.split.is_partial || (p.reduction == SUM && p.split.parts == 1)) {
        FOR_EACH_COLUMN total += double(x[column]);
    } else {
        FOR_EACH_PARTIAL(p.reduction == SUM ? p.split.parts : row.part) total += partials[part];
    }
    if (p.reduction == SUM || p.split.parts > 1) total = row.sum(total);
    if (p.split.is_partial) {
        if (writes) partials[row.part] = total;
    } else if (p.reduction == SUM) {
        if (writes) y[0] = float(total) / p.scale;
    } else {
        // Four would spill on gfx906, where so large a CTA leaves a thread 64 registers.
        constexpr int RUN = GYRE_HIP ? 2 : 4;
        // Warps with shorter rows must still take part in the shuffles.
        for (int done = 0; done < p.split.part_width; done += RUN * row.lanes) {
            const int first = row.start + done + RUN * row.lane;
            double sums[RUN];
#pragma unroll
            for (int i = 0; i < RUN; ++i) sums[i] = (i ? sums[i - 1] : 0.0) + double(first + i < row.end ? x[first + i] : 0.0f);
            const double before = row.scan(sums[RUN - 1], total);
#pragma unroll
            for (int i = 0; i < RUN; ++i) {
                if (first + i < row.end) y[first + i] = float(before + sums[i]);
            }
        }
    }
}

GYRE_INLINE void softmax(const ReduceRowsParams& p, const Lanes& row, const float* x, float* y, bool writes) {
    const u32 head = u32(p.heads.offset(row.row));
    const float slope = exp2f(p.slope_step * (head < p.heads_pow2 ? float(head) + 1.0f : float(head - p.heads_pow2) + 0.5f));
    const u8* const mask = p.mask + p.mask_rows.offset(row.row);
    const auto logit = [&](int column) {
        const float scaled = x[column] * p.scale;
        if (!p.mask) return scaled;
        const bool is_half = p.mask_type == element::F16;
        return scaled + slope * (is_half ? half_to_float(reinterpret_cast<const u16*>(mask)[column]) : reinterpret_cast<const float*>(mask)[column]);
    };
    float2* const partials = reinterpret_cast<float2*>(p.partials) + row.row * p.split.parts;
    const float sink = p.sinks ? p.sinks[head] : __uint_as_float(0xff800000u);
    // A finite initial maximum keeps a fully masked row from producing NaN.
    float largest = fmaxf(sink, -3.4028234e38f), total = 0.0f;
    if (p.split.is_partial || p.split.parts == 1) {
        FOR_EACH_COLUMN largest = fmaxf(largest, logit(column));
        largest = row.maximum(largest);
        FOR_EACH_COLUMN total += expf(logit(column) - largest);
    } else {
        FOR_EACH_PARTIAL(p.split.parts) largest = fmaxf(largest, partials[part].x);
        largest = row.maximum(largest);
        FOR_EACH_PARTIAL(p.split.parts) total += partials[part].y * expf(partials[part].x - largest);
    }
    total = row.sum(total);
    if (p.split.is_partial) {
        if (writes) partials[row.part] = make_float2(largest, total);
        return;
    }
    total += expf(sink - largest);
    const float factor = total == 0.0f ? 0.0f : 1.0f / total;
    FOR_EACH_COLUMN y[column] = expf(logit(column) - largest) * factor;
}

GYRE_KERNEL(MAX_THREADS, 1) gyre_reduce_rows(const ReduceRowsParams p) {
    __shared__ CtaScan<double> shared;
    begin_kernel();
    const bool is_warp_per_row = p.lanes == WARP;
    const int lane = is_warp_per_row ? threadIdx.x % WARP : threadIdx.x, block_rows = is_warp_per_row ? blockDim.x / WARP : 1;
    for (i64 first = i64(blockIdx.x) * block_rows; first < p.split.count; first += i64(gridDim.x) * block_rows) {
        // Warps past the last row still take part in the shuffles, with an empty row.
        const i64 index = first + (is_warp_per_row ? threadIdx.x / WARP : 0);
        Lanes row{p.split.at(index), lane, int(p.lanes), shared};
        // Otherwise what every reduction derives from the lane is computed ahead of the loop, and spills on gfx906.
        pin_register(row.lane);
        const bool writes = lane == 0 && index < p.split.count;
        const float* x = reinterpret_cast<const float*>(p.x + p.x_rows.offset(row.row));
        float* y = reinterpret_cast<float*>(p.results + p.result_rows.offset(row.row));
        if (p.reduction == SOFTMAX) softmax(p, row, x, y, writes);
        else if (p.reduction >= SUM) add_up(p, row, x, y, writes);
        else if (p.dtype == element::F32) normalize(p, row, x, y);
        else normalize(p, row, reinterpret_cast<const u16*>(x), reinterpret_cast<u16*>(y));
    }
}
