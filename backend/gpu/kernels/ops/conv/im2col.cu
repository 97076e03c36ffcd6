// im2col: writes a row for each patch of an image. A thread writes one value.
#include "formats/elements.cuh"
#include "tile/indexer.cuh"
#include "ops/conv/window.cuh"

constexpr int THREADS = 256;

struct Im2colParams {
    const u8* x;
    u8* results;
    WindowAxis axes[3];
    Divisor by_taps[3], by_channels, by_out_sizes[3];
    // Byte strides of the three spatial axes, the channels and the images.
    i64 strides[5];
    // The first value of this launch, and the total number of values.
    i64 first, count;
    int channels;
    u32 from, to;
};

GYRE_KERNEL(THREADS, 4) gyre_im2col(const Im2colParams p) {
    begin_kernel();
    const i64 index = p.first + i64(blockIdx.x) * THREADS + threadIdx.x;
    if (index >= p.count) return;
    i64 rest = index;
    int taps[3];
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) taps[axis] = p.by_taps[axis].take_digit(rest, p.axes[axis].taps);
    i64 offset = p.by_channels.take_digit(rest, p.channels) * p.strides[3];
    bool is_inside = true;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
        const int at = p.axes[axis].coordinate(p.by_out_sizes[axis].take_digit(rest, p.axes[axis].out_size), taps[axis]);
        is_inside &= p.axes[axis].contains(at);
        offset += at * p.strides[axis];
    }
    const float value = is_inside ? element::load(p.from, p.x + offset + rest * p.strides[4]) : 0.0f;
    element::store(p.to, p.results + index * (p.to == element::F32 ? 4 : 2), value);
}
