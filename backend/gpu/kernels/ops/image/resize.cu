// Pads, rolls or scales an F32 tensor. A thread writes COLUMNS values of one row, `lanes` columns apart.
#include "tile/indexer.cuh"

enum : u32 { PADDED, WRAPPED, NEAREST };
constexpr int THREADS = 256;
constexpr int COLUMNS = 4;

struct ResizeAxis {
    i64 stride;
    // The sizes of the input and of the output.
    int size, new_size;
    int start;
    float ratio;

    // The input coordinate that an output coordinate reads. Negative if the output is zero padding.
    GYRE_INLINE int source(u32 sampling, int index) const {
        if (sampling == NEAREST) return size == new_size ? index : min(int(float(index) / ratio), size - 1);
        if (sampling == WRAPPED) return ((index - start) % size + size) % size;
        return index - start < size ? index - start : -1;
    }
};

struct ResizeParams {
    const u8* x;
    float* results;
    ResizeAxis axes[4];
    // By `lanes`, and by the result's sizes after the first.
    Divisor divisors[4];
    // The first thread of this launch, and the total number of threads.
    i64 first, count;
    int lanes;
    u32 sampling;
};

GYRE_KERNEL(THREADS, 4) gyre_resize(const ResizeParams p) {
    begin_kernel();
    i64 rest = p.first + i64(blockIdx.x) * THREADS + threadIdx.x, offset = 0;
    if (rest >= p.count) return;
    const int lane = p.divisors[0].take_digit(rest, p.lanes), width = p.axes[0].new_size;
    float* const results = p.results + rest * width;
    bool has_row = true;
#pragma unroll
    for (int axis = 1; axis < 4; ++axis) {
        const int at = p.axes[axis].source(p.sampling, p.divisors[axis].take_digit(rest, p.axes[axis].new_size));
        has_row &= at >= 0;
        offset += at * p.axes[axis].stride;
    }
    float values[COLUMNS];
#pragma unroll
    for (int i = 0; i < COLUMNS; ++i) {
        const int at = p.axes[0].source(p.sampling, min(lane + i * p.lanes, width - 1));
        values[i] = has_row && at >= 0 ? *reinterpret_cast<const float*>(p.x + offset + at * p.axes[0].stride) : 0.0f;
    }
#pragma unroll
    for (int i = 0; i < COLUMNS; ++i) {
        if (lane + i * p.lanes < width) results[lane + i * p.lanes] = values[i];
    }
}
