// Depthwise convolution. A thread makes a few results below each other, which share their weights, and neighbouring
// threads follow the result's order in memory.
#include "formats/elements.cuh"
#include "tile/indexer.cuh"
#include "ops/conv/window.cuh"

constexpr int THREADS = 256;
constexpr int ROWS = 4;

struct ConvDepthwiseParams {
    const u8* weights;
    const u8* x;
    u8* results;
    // In bytes, for the width, the height, the channels and the images.
    i64 weight_strides[3], x_strides[4], result_strides[4];
    WindowAxis horizontal, vertical;
    Divisor by_width, by_row_groups, by_channels;
    // The first thread of this launch, and the total number of threads.
    i64 first, count;
    int channels, is_channels_last;
    u32 weight_type;
};

GYRE_KERNEL(THREADS, 4) gyre_conv_depthwise(const ConvDepthwiseParams p) {
    begin_kernel();
    i64 image = p.first + i64(blockIdx.x) * THREADS + threadIdx.x;
    if (image >= p.count) return;
    int channel = p.is_channels_last ? p.by_channels.take_digit(image, p.channels) : 0;
    const int column = p.by_width.take_digit(image, p.horizontal.out_size);
    const int first_row = ROWS * p.by_row_groups.take_digit(image, divide_up(p.vertical.out_size, ROWS));
    if (!p.is_channels_last) channel = p.by_channels.take_digit(image, p.channels);

    const u8* const plane = p.x + channel * p.x_strides[2] + image * p.x_strides[3];
    float sums[ROWS] = {};
#pragma unroll 1
    for (int down = 0; down < p.vertical.taps; ++down) {
        const u8* lines[ROWS];
        bool is_inside[ROWS];
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
            const int y = p.vertical.coordinate(min(first_row + r, p.vertical.out_size - 1), down);
            is_inside[r] = p.vertical.contains(y), lines[r] = plane + y * p.x_strides[1];
        }
        const u8* const weights = p.weights + down * p.weight_strides[1] + channel * p.weight_strides[2];
#pragma unroll 3
        for (int across = 0; across < p.horizontal.taps; ++across) {
            const int x = p.horizontal.coordinate(column, across);
            const float weight = element::load(p.weight_type == element::F32 ? element::F32 : element::F16, weights + across * p.weight_strides[0]);
#pragma unroll
            for (int r = 0; r < ROWS; ++r) {
                const float value = is_inside[r] && p.horizontal.contains(x) ? *reinterpret_cast<const float*>(lines[r] + x * p.x_strides[0]) : 0.0f;
                sums[r] = fmaf(weight, value, sums[r]);
            }
        }
    }
    u8* const results = p.results + column * p.result_strides[0] + channel * p.result_strides[2] + image * p.result_strides[3];
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
        if (first_row + r < p.vertical.out_size) *reinterpret_cast<float*>(results + (first_row + r) * p.result_strides[1]) = sums[r];
    }
}
