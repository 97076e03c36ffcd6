// Convolution as an implicit product on the matrix cores, from sm_80 on, for a band of one image.
//
// Both operands come from conv_pack. A step multiplies one tap of 32 channels, so that a pixel's patch is never
// formed: each row of the tile is copied from the pixel under that tap, or is zero in the padding.
#include "tile/pipeline.cuh"
#include "ops/conv/window.cuh"

constexpr int THREADS = 256;
constexpr int OUTPUTS = 128;
constexpr int PIXELS = 256;
// A warp sums this many outputs of this many pixels.
constexpr int SIDE = 64;
constexpr int ROW_BYTES = 64;
constexpr int STAGES = 4;
constexpr int ROWS_AT_ONCE = THREADS / (ROW_BYTES / 16);

struct ConvMmaParams {
    const u8* weights;
    const u8* x;
    // May be null.
    const float* bias;
    // The band's first, in the first output's plane.
    float* results;
    i64 plane_values;
    // The second describes the band alone, so its padding may be negative.
    Slide across, down;
    int slabs, outputs;
    // Whether each two results from an even pixel on are aligned as one store.
    int has_pairs;
};

struct Stage {
    SharedTile<OUTPUTS, ROW_BYTES> weights;
    SharedTile<PIXELS, ROW_BYTES> pixels;
};

GYRE_KERNEL(THREADS, 1) gyre_conv_mma(const ConvMmaParams p) {
    Stage* const ring = reinterpret_cast<Stage*>(ptx::dynamic_shared());
    const int output_tiles = divide_up(p.outputs, OUTPUTS), pixels = p.across.places * p.down.places;
    const int first_output = blockIdx.x % output_tiles * OUTPUTS, first_pixel = blockIdx.x / output_tiles * PIXELS;
    const int steps = p.slabs * p.across.taps * p.down.taps;

    // Rows past the edges repeat the last. Their sums are dropped.
    const int row = threadIdx.x / (ROW_BYTES / 16), chunk = threadIdx.x % (ROW_BYTES / 16);
    const u8* weights[OUTPUTS / ROWS_AT_ONCE];
    int xs[PIXELS / ROWS_AT_ONCE], ys[PIXELS / ROWS_AT_ONCE];
#pragma unroll
    for (int i = 0; i < OUTPUTS / ROWS_AT_ONCE; ++i) {
        weights[i] = p.weights + i64(min(first_output + row + i * ROWS_AT_ONCE, p.outputs - 1)) * steps * ROW_BYTES + 16 * chunk;
    }
#pragma unroll
    for (int i = 0; i < PIXELS / ROWS_AT_ONCE; ++i) {
        const int pixel = min(first_pixel + row + i * ROWS_AT_ONCE, pixels - 1);
        xs[i] = p.across.coordinate(pixel % p.across.places, 0);
        ys[i] = p.down.coordinate(pixel / p.across.places, 0);
    }
    int tap_x = 0, tap_y = 0, slab = 0;

    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    const int own_output = warp / (PIXELS / SIDE) * SIDE, own_pixel = warp % (PIXELS / SIDE) * SIDE;
    const int outputs_left = p.outputs - first_output - own_output, pixels_left = pixels - first_pixel - own_pixel;
    const bool has_work = outputs_left > 0 && pixels_left > 0;
    float sums[SIDE / 16][SIDE / 8][4] = {};
    u32 a[2][SIDE / 16][4], b[2][SIDE / 16][4];
    const auto load_half = [&](int stage, int half) {
#pragma unroll
        for (int i = 0; i < SIDE / 16; ++i) {
            ptx::ldmatrix(a[half][i], &ring[stage].weights.at(own_output + lane % 16, 2 * half + lane / 16, 16 * i));
            ptx::ldmatrix(b[half][i], &ring[stage].pixels.at(own_pixel + lane % 8 + lane / 16 * 8, 2 * half + lane / 8 % 2, 16 * i));
        }
    };

    begin_kernel();
    run_pipeline<STAGES>(
        steps,
        [&](int step, int stage) {
            const bool exists = step < steps;
#pragma unroll
            for (int i = 0; i < OUTPUTS / ROWS_AT_ONCE; ++i) {
                ptx::cp_async(&ring[stage].weights.at(row, chunk, i * ROWS_AT_ONCE), weights[i] + (exists ? step * ROW_BYTES : 0), exists ? 16 : 0);
            }
#pragma unroll
            for (int i = 0; i < PIXELS / ROWS_AT_ONCE; ++i) {
                const int x = xs[i] + tap_x * p.across.dilation, y = ys[i] + tap_y * p.down.dilation;
                const bool is_inside = exists & p.across.has(x) & p.down.has(y);
                // A band fits the scratch, and so 32 bits.
                const u32 offset = ((u32(slab) * p.down.size + y) * p.across.size + x) * ROW_BYTES + 16 * chunk;
                ptx::cp_async(&ring[stage].pixels.at(row, chunk, i * ROWS_AT_ONCE), p.x + (is_inside ? offset : 0), is_inside ? 16 : 0);
            }
            const bool ends_row = tap_x + 1 == p.across.taps, ends_slab = ends_row & (tap_y + 1 == p.down.taps);
            tap_x = ends_row ? 0 : tap_x + 1;
            tap_y = ends_slab ? 0 : tap_y + ends_row;
            slab += ends_slab;
        },
        [](int) {},
        [&](int stage) {
            if (has_work) load_half(stage, 0);
        },
        [&](int stage) {
            if (!has_work) return;
            load_half(stage, 1);
#pragma unroll
            for (int half = 0; half < 2; ++half) {
#pragma unroll
                for (int i = 0; i < SIDE / 16; ++i) {
#pragma unroll
                    for (int j = 0; j < SIDE / 8; ++j) ptx::mma_16x8x16<false>(sums[i][j], a[half][i], b[half][j / 2][j % 2 * 2], b[half][j / 2][j % 2 * 2 + 1]);
                }
            }
        });
    ptx::cp_async_wait<0>();

#pragma unroll
    for (int i = 0; i < SIDE / 8; ++i) {
        const int output = 8 * i + lane / 4;
        if (output >= outputs_left) continue;
        const float bias = p.bias ? p.bias[first_output + own_output + output] : 0.0f;
        float* const results = p.results + (first_output + own_output + output) * p.plane_values + first_pixel + own_pixel;
#pragma unroll
        for (int j = 0; j < SIDE / 8; ++j) {
            const int pixel = 8 * j + lane % 4 * 2;
            const float2 pair = make_float2(sums[i / 2][j][i % 2 * 2] + bias, sums[i / 2][j][i % 2 * 2 + 1] + bias);
            if (p.has_pairs && pixel + 1 < pixels_left) {
                *reinterpret_cast<float2*>(results + pixel) = pair;
            } else {
                if (pixel < pixels_left) results[pixel] = pair.x;
                if (pixel + 1 < pixels_left) results[pixel + 1] = pair.y;
            }
        }
    }
}
