// Pads, rolls or resamples an F32 tensor. A thread writes COLUMNS values, `lanes` columns apart, in each of ROWS rows.
#include "tile/indexer.cuh"

enum : u32 { PADDED, WRAPPED, REFLECTED, NEAREST, BILINEAR, ANTIALIASED, BICUBIC };
constexpr int THREADS = 256;
constexpr int COLUMNS = 4, ROWS = 4;

struct ResizeAxis {
    i64 stride;
    // The sizes of the input and of the output.
    int size, new_size;
    int start;
    float ratio;

    // The input coordinate that an output coordinate reads. Negative if the output is zero padding.
    GYRE_INLINE int source(u32 sampling, int index) const {
        if (sampling >= NEAREST) return size == new_size ? index : min(int(float(index) / ratio), size - 1);
        const int at = index - start;
        if (at >= 0 && at < size) return at;
        if (sampling == PADDED) return -1;
        const int period = sampling == WRAPPED ? size : max(2 * size - 2, 1), rest = (at % period + period) % period;
        return rest < size ? rest : period - rest;
    }
};

struct ResizeParams {
    const u8* x;
    float* results;
    ResizeAxis axes[4];
    // By `lanes`, by `bands`, and by the result's last two sizes.
    Divisor divisors[4];
    // The first thread of this launch, and the total number of threads.
    i64 first, count;
    // The threads along the width, and along the height.
    int lanes, bands;
    u32 sampling;
    // The coordinate of a value's centre, less its index.
    float centre;
};

// The input coordinates that one output coordinate is interpolated from, as `gyre_ops::Resize::taps` gives them.
struct Taps {
    float position, radius;
    int start, end;

    GYRE_INLINE Taps(const ResizeParams& p, const ResizeAxis& axis, int index) : position((float(index) + p.centre) / axis.ratio - p.centre) {
        if (p.sampling == ANTIALIASED) {
            radius = fmaxf(1.0f / axis.ratio, 1.0f);
            start = max(int(position - radius + 2.0f * p.centre), 0), end = min(int(position + radius + 2.0f * p.centre), axis.size);
        } else {
            radius = p.sampling == BICUBIC ? 2.0f : 1.0f;
            start = int(floorf(position)) + 1 - int(radius), end = start + 2 * int(radius);
        }
    }

    // The weighted sum of `value` at the byte offset of each tap.
    template <class Value>
    GYRE_INLINE float blend(const ResizeParams& p, const ResizeAxis& axis, Value value) const {
        constexpr float A = -0.75f;
        const float slope = 1.0f / radius;
        float sum = 0.0f, total = 0.0f;
#pragma unroll 2
        for (int at = start; at < end; ++at) {
            const float d = fabsf(float(at) - position);
            const float cubic = d <= 1.0f ? ((A + 2.0f) * d - (A + 3.0f)) * d * d + 1.0f : A * (d - 1.0f) * (d - 2.0f) * (d - 2.0f);
            const float weight = p.sampling == BICUBIC ? cubic : fmaxf(1.0f - d * slope, 0.0f);
            sum = fmaf(weight, value(max(0, min(at, axis.size - 1)) * axis.stride), sum);
            total += weight;
        }
        return p.sampling == ANTIALIASED && total > 0.0f ? sum / total : sum;
    }
};

GYRE_KERNEL(THREADS, 4) gyre_resize(const ResizeParams p) {
    begin_kernel();
    i64 rest = p.first + i64(blockIdx.x) * THREADS + threadIdx.x, offset = 0;
    if (rest >= p.count) return;
    const int lane = p.divisors[0].take_digit(rest, p.lanes), first_row = p.divisors[1].take_digit(rest, p.bands) * ROWS;
    const int width = p.axes[0].new_size, rows = min(ROWS, p.axes[1].new_size - first_row);
    float* const results = p.results + (rest * p.axes[1].new_size + first_row) * width;
    bool has_plane = true;
#pragma unroll
    for (int axis = 2; axis < 4; ++axis) {
        const int at = p.axes[axis].source(p.sampling, p.divisors[axis].take_digit(rest, p.axes[axis].new_size));
        has_plane &= at >= 0;
        offset += at * p.axes[axis].stride;
    }
    if (p.sampling >= BILINEAR) {
#pragma unroll 1
        for (int row = 0; row < rows; ++row) {
            const Taps lines(p, p.axes[1], first_row + row);
#pragma unroll 1
            for (int column = lane; column < width; column += p.lanes) {
                const Taps columns(p, p.axes[0], column);
                results[i64(row) * width + column] = lines.blend(p, p.axes[1], [&](i64 y) {
                    return columns.blend(p, p.axes[0], [&](i64 x) { return *reinterpret_cast<const float*>(p.x + offset + y + x); });
                });
            }
        }
        return;
    }
    int columns[COLUMNS];
#pragma unroll
    for (int i = 0; i < COLUMNS; ++i) columns[i] = p.axes[0].source(p.sampling, min(lane + i * p.lanes, width - 1));
    int lines[ROWS];
#pragma unroll
    for (int row = 0; row < ROWS; ++row) lines[row] = has_plane && row < rows ? p.axes[1].source(p.sampling, first_row + row) : -1;
    float values[ROWS][COLUMNS];
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
        const u8* const line = p.x + offset + lines[row] * p.axes[1].stride;
#pragma unroll
        for (int i = 0; i < COLUMNS; ++i) values[row][i] = (lines[row] | columns[i]) >= 0 ? *reinterpret_cast<const float*>(line + columns[i] * p.axes[0].stride) : 0.0f;
    }
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
#pragma unroll
        for (int i = 0; i < COLUMNS; ++i) {
            if (row < rows && lane + i * p.lanes < width) results[i64(row) * width + lane + i * p.lanes] = values[row][i];
        }
    }
}
