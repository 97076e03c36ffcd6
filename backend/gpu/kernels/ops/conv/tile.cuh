// What conv_mma and conv_wgmma share: a CTA's tile, the walk over its K tiles, and its epilogue.
//
// A tile's rows are consecutive pixels of one frame that conv_pack has padded, and its columns are filters. The values
// under a tap are therefore consecutive too, and need no bounds checks. A row that starts in the padding after a line,
// or past the frame, reads whatever follows and is not stored.
//
// TILE_PIXELS, TILE_FILTERS, STAGES.
// TILE_TAPS: 3 if a K tile is three adjacent taps of 16 channels, which read one copy of the pixels. If it is 1, a K tile
// is one tap of 32 channels.
// HAS_PHASES: whether the filters are the phases of a transposed convolution.
#pragma once
#include "arch/mma.cuh"
#include "tile/activations.cuh"
#include "ops/conv/operands.cuh"

struct ConvTileParams {
    const uint4* weights;
    const uint4* x;
    // These two may be null. The residual lies as the results do.
    const float* bias;
    const float* residual;
    // From the strip's first value in the first output channel on.
    ConvResults results;
    i64 frame_values;
    // The strip's width, height and depth in results.
    u32 sizes[3];
    // In vectors of `x`: the steps between lines, frames and groups of eight channels, and between taps along each axis.
    u32 line_pitch, frame_pitch, group_pitch, tap_pitches[3];
    u32 taps[3];
    int k_tiles, filters;
    float slope, factor;
};

constexpr int THREADS = 128;
// Each warp has 16 rows of each subtile.
constexpr int SUBTILE = 64, SUBTILES = TILE_PIXELS / SUBTILE;
// The steps of 16 along K in a K tile, and its groups of eight channels.
constexpr int K_STEPS = TILE_TAPS == 3 ? 3 : 2, GROUPS = TILE_TAPS == 3 ? 2 : 4;
constexpr int READ_PIXELS = TILE_PIXELS + TILE_TAPS - 1;
constexpr int WEIGHT_VECTORS = K_STEPS * 2 * TILE_FILTERS;

using Accs = float[SUBTILES][TILE_FILTERS / 2];

// A vector holds eight channels. Any eight consecutive ones cover all the banks, so there is no swizzle.
struct Stage {
    uint4 pixels[GROUPS][(READ_PIXELS + 7) / 8 * 8];
    uint4 weights[WEIGHT_VECTORS];

    // Row `row` of half `half` of step `step`.
    GYRE_INLINE const uint4* pixel(int step, int half, int row) const { return TILE_TAPS == 3 ? &pixels[half][row + step] : &pixels[2 * step + half][row]; }
    GYRE_INLINE const uint4* weight(int step, int half, int row) const { return &weights[(2 * step + half) * TILE_FILTERS + row]; }
};

// Tiles that read the same pixels run together: those of other filters, and then those of other frames.
struct Tile {
    u32 filter, frame, pixel;

    GYRE_INLINE explicit Tile(const ConvTileParams& p) {
        const u32 filter_tiles = divide_up(p.filters, TILE_FILTERS), rest = blockIdx.x / filter_tiles;
        filter = blockIdx.x % filter_tiles * TILE_FILTERS, frame = rest % p.sizes[2], pixel = rest / p.sizes[2] * TILE_PIXELS;
    }
};

// Where the next K tile is. A strip fits the scratch, so its offsets fit 32 bits.
struct KTiles {
    u32 first_weight, first_pixel, x = 0, y = 0, z = 0;

    GYRE_INLINE KTiles(const ConvTileParams& p, const Tile& tile)
        : first_weight(tile.filter * p.k_tiles * (2 * K_STEPS)), first_pixel(tile.frame * p.frame_pitch + tile.pixel) {}

    GYRE_INLINE const uint4* weights(const ConvTileParams& p) const { return p.weights + first_weight; }

    GYRE_INLINE const uint4* pixels(const ConvTileParams& p, int group) const {
        return p.x + (first_pixel + x * p.tap_pitches[0] + y * p.tap_pitches[1] + z * p.tap_pitches[2] + group * p.group_pitch);
    }

    GYRE_INLINE void advance(const ConvTileParams& p) {
        const bool ends_line = TILE_TAPS == 3 || x + 1 == p.taps[0], ends_frame = ends_line & (y + 1 == p.taps[1]);
        const bool ends_channels = ends_frame & (z + 1 == p.taps[2]);
        x = ends_line ? 0 : x + 1;
        y = ends_frame ? 0 : y + ends_line;
        z = ends_channels ? 0 : z + ends_frame;
        first_pixel += ends_channels ? GROUPS * p.group_pitch : 0;
        first_weight += WEIGHT_VECTORS;
    }
};

GYRE_INLINE void store_tile(const ConvTileParams& p, const Tile& tile, const Accs& acc) {
    using Layout = Accumulators16x8;
    constexpr int ROWS = SUBTILES * Layout::LANE_ROWS, COLUMNS = TILE_FILTERS / Layout::N * Layout::LANE_COLUMNS;
    const int lane = threadIdx.x % WARP, first_filter = tile.filter + Layout::first_column(lane);
    const auto pixel = [&](int r) {
        return tile.pixel + r / Layout::LANE_ROWS * SUBTILE + threadIdx.x / WARP * Layout::M + Layout::first_row(lane) + Layout::row_offset(r % Layout::LANE_ROWS);
    };
    const auto sum = [&](int r, int c) { return acc[r / Layout::LANE_ROWS][Layout::index(r % Layout::LANE_ROWS, c)]; };
#if HAS_PHASES
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) {
        if (first_filter + Layout::column_offset(c) >= p.filters) continue;
        const PhaseResults results = p.results.of(first_filter + Layout::column_offset(c));
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
            const u32 x = pixel(r) % p.line_pitch, y = pixel(r) / p.line_pitch;
            if (x < p.sizes[0] && y < p.sizes[1]) results.store(x, y, sum(r, c));
        }
    }
#else
    // Within the frame, or negative for a row that is not stored.
    int places[ROWS];
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
        const u32 x = pixel(r) % p.line_pitch, y = pixel(r) / p.line_pitch;
        places[r] = x < p.sizes[0] && y < p.sizes[1] ? int(y * p.sizes[0] + x) : -1;
    }
    // The loads for so many columns are in flight together.
    constexpr int BATCH = ROWS > 4 ? 2 : 8;
#pragma unroll
    for (int first = 0; first < COLUMNS; first += BATCH) {
        const auto filter = [&](int c) { return first_filter + Layout::column_offset(first + c); };
        const auto start = [&](int c) { return filter(c) * p.results.plane_values + tile.frame * p.frame_values; };
        float biases[BATCH], residuals[BATCH][ROWS] = {};
#pragma unroll
        for (int c = 0; c < BATCH; ++c) biases[c] = p.bias && filter(c) < p.filters ? p.bias[filter(c)] : 0.0f;
        if (p.residual) {
#pragma unroll
            for (int i = 0; i < BATCH * ROWS; ++i) {
                const int c = i / ROWS, r = i % ROWS;
                if (filter(c) < p.filters && places[r] >= 0) residuals[c][r] = (p.residual + start(c))[places[r]];
            }
        }
#pragma unroll
        for (int i = 0; i < BATCH * ROWS; ++i) {
            const int c = i / ROWS, r = i % ROWS;
            const float value = leaky_relu(sum(r, first + c) + biases[c], p.slope) * p.factor + residuals[c][r];
            if (filter(c) < p.filters && places[r] >= 0) (p.results.data + start(c))[places[r]] = value;
        }
    }
#endif
}
