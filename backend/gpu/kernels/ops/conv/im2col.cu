// Makes a row of each patch of an image. A thread writes one value.
#include "formats/elements.cuh"
#include "tile/indexer.cuh"
#include "ops/conv/window.cuh"

constexpr int THREADS = 256;

struct Im2colParams {
    const u8* x;
    u8* results;
    Slide slides[3];
    Divisor by_taps[3], by_channels, by_places[3];
    // For the three axes, the channels and the images.
    i64 strides[5];
    // The first value of this launch, and the end of the result.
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
    for (int axis = 0; axis < 3; ++axis) taps[axis] = p.by_taps[axis].take_digit(rest, p.slides[axis].taps);
    i64 offset = p.by_channels.take_digit(rest, p.channels) * p.strides[3];
    bool is_inside = true;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
        const int at = p.slides[axis].coordinate(p.by_places[axis].take_digit(rest, p.slides[axis].places), taps[axis]);
        is_inside &= p.slides[axis].has(at);
        offset += at * p.strides[axis];
    }
    const float value = is_inside ? element::load(p.from, p.x + offset + rest * p.strides[4]) : 0.0f;
    element::store(p.to, p.results + index * (p.to == element::F32 ? 4 : 2), value);
}
