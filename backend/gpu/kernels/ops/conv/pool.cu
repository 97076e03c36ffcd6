// Pooling. A group of lanes makes one result, and shares out the columns of its window.
#include "tile/indexer.cuh"
#include "ops/conv/window.cuh"

constexpr int THREADS = 256;
constexpr float LOWEST = -3.402823466e38f;

struct PoolParams {
    const u8* x;
    float* results;
    // In bytes, for the height, the channels and the images.
    i64 strides[3];
    WindowAxis horizontal, vertical;
    Divisor by_width, by_height, by_channels;
    // The first thread of this launch, and the total number of results.
    i64 first, count;
    int channels;
    // The binary logarithm of a group's lanes.
    int lane_bits;
    int is_max, counts_padding;
};

GYRE_KERNEL(THREADS, 4) gyre_pool(const PoolParams p) {
    begin_kernel();
    const i64 index = (p.first + i64(blockIdx.x) * THREADS + threadIdx.x) >> p.lane_bits;
    const int lanes = 1 << p.lane_bits, lane = threadIdx.x & (lanes - 1);
    // Threads past the end stay for the shuffles.
    i64 image = min(index, p.count - 1);
    const int left = p.horizontal.coordinate(p.by_width.take_digit(image, p.horizontal.out_size), 0);
    const int top = p.vertical.coordinate(p.by_height.take_digit(image, p.vertical.out_size), 0);
    const int channel = p.by_channels.take_digit(image, p.channels);
    const int first_x = max(left, 0), end_x = min(left + p.horizontal.taps, p.horizontal.in_size);
    const int first_y = max(top, 0), end_y = min(top + p.vertical.taps, p.vertical.in_size);

    float result = p.is_max ? LOWEST : 0.0f;
    for (int y = first_y; y < end_y; ++y) {
        const float* const line = reinterpret_cast<const float*>(p.x + y * p.strides[0] + channel * p.strides[1] + image * p.strides[2]);
#pragma unroll 4
        for (int x = first_x + lane; x < end_x; x += lanes) result = p.is_max ? fmaxf(result, line[x]) : result + line[x];
    }
    for (int mask = lanes / 2; mask > 0; mask /= 2) {
        const float other = shuffle_xor(result, mask);
        result = p.is_max ? fmaxf(result, other) : result + other;
    }
    const int terms = p.counts_padding ? p.horizontal.taps * p.vertical.taps : max(end_x - first_x, 1) * max(end_y - first_y, 1);
    if (lane == 0 && index < p.count) p.results[index] = p.is_max ? result : result / float(terms);
}
