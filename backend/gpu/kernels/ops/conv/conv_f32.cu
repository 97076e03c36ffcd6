// Convolution as an implicit GEMM in F32, for any card and any weight type. Patches are gathered into shared memory.
#include "formats/elements.cuh"
#include "ops/conv/window.cuh"

constexpr int THREADS = 256;
// A CTA tile is TILE output channels by TILE pixels. A thread computes 4 x 4 of it.
constexpr int TILE = 64;
constexpr int TILE_K = 16;

struct ConvF32Params {
    const u8* weights;
    const float* x;
    // May be null.
    const float* bias;
    float* results;
    // The first tile of this launch, and the pixels of all the images.
    i64 first, pixels;
    WindowAxis horizontal, vertical;
    int channels, out_channels;
    u32 weight_type;
};

GYRE_KERNEL(THREADS, 2) gyre_conv_f32(const ConvF32Params p) {
    __shared__ float4 weights[TILE_K][TILE / 4 + 1], patches[TILE_K][TILE / 4];
    begin_kernel();
    const int output_tiles = divide_up(p.out_channels, TILE), taps = p.horizontal.taps * p.vertical.taps, k_size = taps * p.channels;
    const i64 tile = p.first + blockIdx.x, first_pixel = tile / output_tiles * TILE, plane = i64(p.horizontal.out_size) * p.vertical.out_size;
    const int first_output = tile % output_tiles * TILE;

    // For each K tile, a thread loads four values of one patch and four weights of one output channel.
    const i64 pixel = min(first_pixel + threadIdx.x % TILE, p.pixels - 1), input_plane = i64(p.horizontal.in_size) * p.vertical.in_size;
    const int left = p.horizontal.coordinate(pixel % p.horizontal.out_size, 0), top = p.vertical.coordinate(pixel % plane / p.horizontal.out_size, 0);
    const float* const image = p.x + pixel / plane * p.channels * input_plane;
    const i64 first_weight = i64(min(first_output + int(threadIdx.x) / 4, p.out_channels - 1)) * k_size;
    const int thread_pixels = threadIdx.x % (TILE / 4), thread_outputs = threadIdx.x / (TILE / 4);

    float acc[4][4] = {};
    for (int start = 0; start < k_size; start += TILE_K) {
        const int patch_row = threadIdx.x / TILE * 4, weight_row = threadIdx.x % 4 * 4, tap = (start + patch_row) % taps;
        int channel = (start + patch_row) / taps, tap_x = tap % p.horizontal.taps, tap_y = tap / p.horizontal.taps;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const int x = left + tap_x * p.horizontal.dilation, y = top + tap_y * p.vertical.dilation, at = start + weight_row + i;
            const bool is_inside = channel < p.channels && p.horizontal.contains(x) && p.vertical.contains(y);
            reinterpret_cast<float*>(patches[patch_row + i])[threadIdx.x % TILE] = is_inside ? image[channel * input_plane + i64(y) * p.horizontal.in_size + x] : 0.0f;
            const u8* const weight = p.weights + (first_weight + at) * (p.weight_type == element::F32 ? 4 : 2);
            reinterpret_cast<float*>(weights[weight_row + i])[threadIdx.x / 4] = at < k_size ? element::load(p.weight_type, weight) : 0.0f;
            if (++tap_x == p.horizontal.taps) tap_x = 0, ++tap_y;
            if (tap_y == p.vertical.taps) tap_y = 0, ++channel;
        }
        __syncthreads();
#pragma unroll 4
        for (int k = 0; k < TILE_K; ++k) {
            const float4 w = weights[k][thread_outputs], x = patches[k][thread_pixels];
            const float ws[4] = {w.x, w.y, w.z, w.w}, xs[4] = {x.x, x.y, x.z, x.w};
#pragma unroll
            for (int i = 0; i < 16; ++i) acc[i / 4][i % 4] = fmaf(ws[i / 4], xs[i % 4], acc[i / 4][i % 4]);
        }
        __syncthreads();
    }

#pragma unroll
    for (int j = 0; j < 4; ++j) {
        const i64 at = first_pixel + 4 * thread_pixels + j;
        float* const results = p.results + at / plane * p.out_channels * plane + at % plane;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const int output = first_output + 4 * thread_outputs + i;
            if (at < p.pixels && output < p.out_channels) results[output * plane] = acc[i][j] + (p.bias ? p.bias[output] : 0.0f);
        }
    }
}
