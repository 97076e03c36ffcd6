// Convolution as an implicit product in F32, for any card and any weights. Patches are gathered into shared memory.
#include "formats/elements.cuh"
#include "ops/conv/window.cuh"

constexpr int THREADS = 256;
// A block sums this many outputs of this many pixels, and a thread four of four.
constexpr int SIDE = 64;
constexpr int DEPTH = 16;

struct ConvF32Params {
    const u8* weights;
    const float* x;
    // May be null.
    const float* bias;
    float* results;
    // The first tile of this launch, and the pixels of all the images.
    i64 first, pixels;
    Slide across, down;
    int channels, outputs;
    u32 weight_type;
};

GYRE_KERNEL(THREADS, 2) gyre_conv_f32(const ConvF32Params p) {
    __shared__ float4 weights[DEPTH][SIDE / 4 + 1], patches[DEPTH][SIDE / 4];
    begin_kernel();
    const int output_tiles = divide_up(p.outputs, SIDE), taps = p.across.taps * p.down.taps, depth = taps * p.channels;
    const i64 tile = p.first + blockIdx.x, first_pixel = tile / output_tiles * SIDE, plane = i64(p.across.places) * p.down.places;
    const int first_output = tile % output_tiles * SIDE;

    // Each thread fetches four values of one patch a step, and four of one output's weights.
    const i64 pixel = min(first_pixel + threadIdx.x % SIDE, p.pixels - 1), input_plane = i64(p.across.size) * p.down.size;
    const int left = p.across.coordinate(pixel % p.across.places, 0), top = p.down.coordinate(pixel % plane / p.across.places, 0);
    const float* const image = p.x + pixel / plane * p.channels * input_plane;
    const i64 first_weight = i64(min(first_output + int(threadIdx.x) / 4, p.outputs - 1)) * depth;
    const int own_pixels = threadIdx.x % (SIDE / 4), own_outputs = threadIdx.x / (SIDE / 4);

    float sums[4][4] = {};
    for (int start = 0; start < depth; start += DEPTH) {
        const int patch_row = threadIdx.x / SIDE * 4, weight_row = threadIdx.x % 4 * 4, tap = (start + patch_row) % taps;
        int channel = (start + patch_row) / taps, tap_x = tap % p.across.taps, tap_y = tap / p.across.taps;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const int x = left + tap_x * p.across.dilation, y = top + tap_y * p.down.dilation, at = start + weight_row + i;
            const bool is_inside = channel < p.channels && p.across.has(x) && p.down.has(y);
            reinterpret_cast<float*>(patches[patch_row + i])[threadIdx.x % SIDE] = is_inside ? image[channel * input_plane + i64(y) * p.across.size + x] : 0.0f;
            const u8* const weight = p.weights + (first_weight + at) * (p.weight_type == element::F32 ? 4 : 2);
            reinterpret_cast<float*>(weights[weight_row + i])[threadIdx.x / 4] = at < depth ? element::load(p.weight_type, weight) : 0.0f;
            if (++tap_x == p.across.taps) tap_x = 0, ++tap_y;
            if (tap_y == p.down.taps) tap_y = 0, ++channel;
        }
        __syncthreads();
#pragma unroll 4
        for (int k = 0; k < DEPTH; ++k) {
            const float4 w = weights[k][own_outputs], x = patches[k][own_pixels];
            const float ws[4] = {w.x, w.y, w.z, w.w}, xs[4] = {x.x, x.y, x.z, x.w};
#pragma unroll
            for (int i = 0; i < 16; ++i) sums[i / 4][i % 4] = fmaf(ws[i / 4], xs[i % 4], sums[i / 4][i % 4]);
        }
        __syncthreads();
    }

#pragma unroll
    for (int j = 0; j < 4; ++j) {
        const i64 at = first_pixel + 4 * own_pixels + j;
        float* const results = p.results + at / plane * p.outputs * plane + at % plane;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const int output = first_output + 4 * own_outputs + i;
            if (at < p.pixels && output < p.outputs) results[output * plane] = sums[i][j] + (p.bias ? p.bias[output] : 0.0f);
        }
    }
}
