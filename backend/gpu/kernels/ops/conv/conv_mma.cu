// Convolution as an implicit GEMM on tensor cores, for a strip of rows or frames of one image. Needs cp.async.
//
// Both operands come from conv_pack. A K tile is one tap of 32 channels, so im2col is never materialized: each row of
// the tile is copied from the pixel under that tap, or is zero in the padding.
//
// IS_VOLUME: whether the strip or the window may be more than one frame deep.
// HAS_PHASES: whether the filters are the phases of a transposed convolution.
#include "arch/mma.cuh"
#include "tile/pipeline.cuh"
#include "ops/conv/operands.cuh"
#include "ops/conv/window.cuh"

constexpr int THREADS = 256;
constexpr int TILE_CHANNELS = 128;
constexpr int TILE_PIXELS = 256;
// A warp tile has this many output channels, and this many pixels.
constexpr int WARP_TILE = 64;
constexpr int ROW_BYTES = 64;
constexpr int STAGES = 4;
constexpr int ROWS_AT_ONCE = THREADS / (ROW_BYTES / 16);

using Atom = Mma<Float16<false>>;
constexpr int M_ATOMS = WARP_TILE / Atom::M, N_ATOMS = WARP_TILE / Atom::N;
static_assert(Atom::LANES == WARP && Atom::M == Atom::B_ATOMS * Atom::N, "one loop loads the fragments of both operands");
static_assert(2 * Atom::K_VECTORS * 16 == ROW_BYTES, "a K tile is two subtiles");
static_assert(Atom::LANE_COLUMNS == 2 && Atom::ADJACENT_COLUMNS == 2, "the epilogue stores pairs of pixels");

struct ConvMmaParams {
    const u8* weights;
    const u8* x;
    // May be null.
    const float* bias;
    // From the strip's first value in the first output channel on.
    ConvResults results;
    // The last two are cropped to the strip, so their padding may be negative.
    WindowAxis horizontal, vertical, depth;
    int channel_blocks, filters;
    // Whether two results starting at an even pixel are aligned for one 8-byte store.
    int has_aligned_pairs;
};

struct Stage {
    SharedTile<TILE_CHANNELS, ROW_BYTES> weights;
    SharedTile<TILE_PIXELS, ROW_BYTES> pixels;
};

GYRE_KERNEL(THREADS, 1) gyre_conv_mma(const ConvMmaParams p) {
    Stage* const stages = reinterpret_cast<Stage*>(ptx::dynamic_shared());
    const int output_tiles = divide_up(p.filters, TILE_CHANNELS), frame_pixels = p.horizontal.out_size * p.vertical.out_size;
    const int pixels = frame_pixels * (IS_VOLUME ? p.depth.out_size : 1);
    const int first_output = blockIdx.x % output_tiles * TILE_CHANNELS, first_pixel = blockIdx.x / output_tiles * TILE_PIXELS;
    const int k_tiles = p.channel_blocks * p.horizontal.taps * p.vertical.taps * (IS_VOLUME ? p.depth.taps : 1);

    // Rows past the edges repeat the last row. Their accumulators are not stored.
    const int row = threadIdx.x / (ROW_BYTES / 16), vector = threadIdx.x % (ROW_BYTES / 16);
    const u8* weights[TILE_CHANNELS / ROWS_AT_ONCE];
    int xs[TILE_PIXELS / ROWS_AT_ONCE], ys[TILE_PIXELS / ROWS_AT_ONCE], zs[TILE_PIXELS / ROWS_AT_ONCE];
#pragma unroll
    for (int i = 0; i < TILE_CHANNELS / ROWS_AT_ONCE; ++i) {
        weights[i] = p.weights + i64(min(first_output + row + i * ROWS_AT_ONCE, p.filters - 1)) * k_tiles * ROW_BYTES + 16 * vector;
    }
#pragma unroll
    for (int i = 0; i < TILE_PIXELS / ROWS_AT_ONCE; ++i) {
        const int pixel = min(first_pixel + row + i * ROWS_AT_ONCE, pixels - 1);
        xs[i] = p.horizontal.coordinate(pixel % p.horizontal.out_size, 0);
        ys[i] = p.vertical.coordinate((IS_VOLUME ? pixel % frame_pixels : pixel) / p.horizontal.out_size, 0);
        zs[i] = IS_VOLUME ? p.depth.coordinate(pixel / frame_pixels, 0) : 0;
    }
    int tap_x = 0, tap_y = 0, tap_z = 0, channel_block = 0;

    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    const int warp_output = warp / (TILE_PIXELS / WARP_TILE) * WARP_TILE, warp_pixel = warp % (TILE_PIXELS / WARP_TILE) * WARP_TILE;
    const int outputs_left = p.filters - first_output - warp_output, pixels_left = pixels - first_pixel - warp_pixel;
    const bool has_work = outputs_left > 0 && pixels_left > 0;
    float acc[M_ATOMS][N_ATOMS][Atom::ACCS] = {};
    u32 a[2][M_ATOMS][Atom::A_WORDS], b[2][N_ATOMS / Atom::B_ATOMS][Atom::B_ATOMS * Atom::B_WORDS];
    const auto load_fragments = [&](int stage, int subtile) {
#pragma unroll
        for (int i = 0; i < M_ATOMS; ++i) {
            const int first = Atom::K_VECTORS * subtile;
            Atom::load_a(a[subtile][i], lane, [&](int r, int v) { return &stages[stage].weights.at(warp_output + r, first + v, Atom::M * i); });
            Atom::load_b(b[subtile][i], lane, [&](int r, int v) { return &stages[stage].pixels.at(warp_pixel + r, first + v, Atom::M * i); });
        }
    };

    begin_kernel();
    run_pipeline<STAGES>(
        k_tiles,
        [&](int k_tile, int stage) {
            const bool exists = k_tile < k_tiles;
#pragma unroll
            for (int i = 0; i < TILE_CHANNELS / ROWS_AT_ONCE; ++i) {
                ptx::cp_async(&stages[stage].weights.at(row, vector, i * ROWS_AT_ONCE), weights[i] + (exists ? k_tile * ROW_BYTES : 0), exists ? 16 : 0);
            }
#pragma unroll
            for (int i = 0; i < TILE_PIXELS / ROWS_AT_ONCE; ++i) {
                const int x = xs[i] + tap_x * p.horizontal.dilation, y = ys[i] + tap_y * p.vertical.dilation, z = zs[i] + tap_z * p.depth.dilation;
                const bool is_inside = exists & p.horizontal.contains(x) & p.vertical.contains(y) & (!IS_VOLUME || p.depth.contains(z));
                // A strip fits the scratch, so its offsets fit 32 bits.
                const u32 frame = IS_VOLUME ? u32(channel_block) * p.depth.in_size + z : channel_block;
                const u32 offset = ((frame * p.vertical.in_size + y) * p.horizontal.in_size + x) * ROW_BYTES + 16 * vector;
                ptx::cp_async(&stages[stage].pixels.at(row, vector, i * ROWS_AT_ONCE), p.x + (is_inside ? offset : 0), is_inside ? 16 : 0);
            }
            const bool ends_row = tap_x + 1 == p.horizontal.taps, ends_frame = ends_row & (tap_y + 1 == p.vertical.taps);
            const bool ends_block = ends_frame & (!IS_VOLUME || tap_z + 1 == p.depth.taps);
            tap_x = ends_row ? 0 : tap_x + 1;
            tap_y = ends_frame ? 0 : tap_y + ends_row;
            tap_z = ends_block ? 0 : tap_z + ends_frame;
            channel_block += ends_block;
        },
        [](int) {},
        [&](int stage) {
            if (has_work) load_fragments(stage, 0);
        },
        [&](int stage) {
            if (!has_work) return;
            load_fragments(stage, 1);
#pragma unroll
            for (int subtile = 0; subtile < 2; ++subtile) {
#pragma unroll
                for (int i = 0; i < M_ATOMS; ++i) {
#pragma unroll
                    for (int j = 0; j < N_ATOMS; ++j) Atom::multiply(acc[i][j], a[subtile][i], b[subtile][j / Atom::B_ATOMS] + j % Atom::B_ATOMS * Atom::B_WORDS);
                }
            }
        });
    ptx::cp_async_wait<0>();

#pragma unroll
    for (int i = 0; i < M_ATOMS * Atom::LANE_ROWS; ++i) {
        const int output = Atom::row_offset(i) + Atom::first_row(lane);
        if (output >= outputs_left) continue;
        const int r = i % Atom::LANE_ROWS;
#if HAS_PHASES
        const PhaseResults results = p.results.of(first_output + warp_output + output);
#pragma unroll
        for (int c = 0; c < N_ATOMS * Atom::LANE_COLUMNS; ++c) {
            const u32 pixel = first_pixel + warp_pixel + Atom::first_column(lane) + Atom::column_offset(c), width = p.horizontal.out_size;
            const float value = acc[i / Atom::LANE_ROWS][c / Atom::LANE_COLUMNS][Atom::index(r, c % Atom::LANE_COLUMNS)];
            if (pixel < pixels) results.store(pixel % width, pixel / width, value);
        }
#else
        const float bias = p.bias ? p.bias[first_output + warp_output + output] : 0.0f;
        float* const results = p.results.data + (first_output + warp_output + output) * p.results.plane_values + first_pixel + warp_pixel;
#pragma unroll
        for (int j = 0; j < N_ATOMS; ++j) {
            const int pixel = Atom::N * j + Atom::first_column(lane);
            const auto& atom_acc = acc[i / Atom::LANE_ROWS][j];
            const float2 pair = make_float2(atom_acc[Atom::index(r, 0)] + bias, atom_acc[Atom::index(r, 1)] + bias);
            if (p.has_aligned_pairs && pixel + 1 < pixels_left) {
                *reinterpret_cast<float2*>(results + pixel) = pair;
            } else {
                if (pixel < pixels_left) results[pixel] = pair.x;
                if (pixel + 1 < pixels_left) results[pixel + 1] = pair.y;
            }
        }
#endif
    }
}
