// What conv_mma and conv_wgmma share: a CTA's tile, the walk over its K tiles, and its epilogue.
//
// A tile's rows are consecutive pixels of one frame that conv_pack has padded, and its columns are filters. The values
// under a tap are therefore consecutive too, and need no bounds checks. A row that starts in the padding after a line,
// or past the frame, reads whatever follows and is not stored.
//
// TILE_PIXELS, TILE_FILTERS, STAGES.
// TILE_TAPS: 3 if a K tile is three adjacent taps of 16 channels, which read one copy of the pixels. If it is 1, a K tile
// is one tap of 32 channels.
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

// Four warps or wavefronts compute a tile, and each has an atom's rows of each subtile, as in a wgmma.
constexpr int THREADS = 4 * MmaLayout::LANES;
constexpr int SUBTILE = 4 * MmaLayout::M, SUBTILES = TILE_PIXELS / SUBTILE, SUBTILE_ACCS = TILE_FILTERS / MmaLayout::N * MmaLayout::ACCS;
// The steps of 16 along K in a K tile, and its groups of eight channels.
constexpr int K_STEPS = TILE_TAPS == 3 ? 3 : 2, GROUPS = TILE_TAPS == 3 ? 2 : 4;
constexpr int READ_PIXELS = TILE_PIXELS + TILE_TAPS - 1;
constexpr int WEIGHT_VECTORS = K_STEPS * 2 * TILE_FILTERS;

using Accs = float[SUBTILES][SUBTILE_ACCS];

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

// The epilogue transposes so many filters at a time through shared memory, so that a warp stores whole lines.
constexpr int PASS_FILTERS = 32, WARP_FILTERS = PASS_FILTERS / (THREADS / WARP), LANE_PIXELS = TILE_PIXELS / WARP;
// If neighbouring lanes hold the same pixel, padding spreads their accumulators over all the banks.
constexpr int SUMS_PITCH = TILE_PIXELS + (MmaLayout::ROW_LANE_STEP == 1 ? 4 : 0);
using Sums = float[PASS_FILTERS][SUMS_PITCH];

// Stores the `sums` of a warp's filters from `first` on. `places` are those of a lane's pixels in their frame of results.
GYRE_INLINE void store_filters(const ConvTileParams& p, const Tile& tile, const float (*sums)[SUMS_PITCH], int first, const int (&places)[LANE_PIXELS]) {
    const int lane = threadIdx.x % WARP, count = min(WARP_FILTERS, p.filters - first);
    if (p.results.phases[0] * p.results.phases[1] > 1) {
#pragma unroll 1
        for (int f = 0; f < count; ++f) {
            const PhaseResults results = p.results.of(first + f);
#pragma unroll 1
            for (int row = lane; row < TILE_PIXELS; row += WARP) {
                const u32 x = (tile.pixel + row) % p.line_pitch, y = (tile.pixel + row) / p.line_pitch;
                if (x < p.sizes[0] && y < p.sizes[1]) results.store(x, y, sums[f][row]);
            }
        }
        return;
    }
    const i64 start = first * p.results.plane_values + tile.frame * p.frame_values;
    // The compiler would work out any other pointers again behind each store's condition.
    float* results = p.results.data + start;
    const float* residual = p.residual ? p.residual + start : nullptr;
    // The loads for so many filters are in flight together.
    constexpr int BATCH = 4;
#pragma unroll 1
    for (int done = 0; done < count; done += BATCH) {
        float biases[BATCH], residuals[BATCH][LANE_PIXELS] = {};
#pragma unroll
        for (int f = 0; f < BATCH; ++f) biases[f] = p.bias ? p.bias[first + min(done + f, count - 1)] : 0.0f;
        if (p.residual) {
#pragma unroll
            for (int f = 0; f < BATCH; ++f) {
#pragma unroll
                for (int i = 0; i < LANE_PIXELS; ++i) residuals[f][i] = residual[max(places[i], 0)];
                if (done + f + 1 < count) residual += p.results.plane_values;
            }
        }
#pragma unroll
        for (int f = 0; f < BATCH; ++f, results += p.results.plane_values) {
            if (done + f >= count) break;
            float values[LANE_PIXELS];
#pragma unroll
            for (int i = 0; i < LANE_PIXELS; ++i) values[i] = leaky_relu(sums[done + f][lane + i * WARP] + biases[f], p.slope) * p.factor + residuals[f][i];
#pragma unroll
            for (int i = 0; i < LANE_PIXELS; ++i) {
                u32 bits = __float_as_uint(values[i]);
                // A store whose value is ready needs no branch.
                pin_word(bits);
                if (places[i] >= 0) results[places[i]] = __uint_as_float(bits);
            }
        }
    }
}

// It overwrites the stages, to which no copy may be under way. `sync` is a barrier of the tile's threads.
template <class Sync>
GYRE_INLINE void store_tile(const ConvTileParams& p, const Tile& tile, const Accs& acc, Sync sync) {
    using Layout = MmaLayout;
    constexpr int PASS_ACCS = PASS_FILTERS / Layout::N * Layout::ACCS;
    Sums& sums = *reinterpret_cast<Sums*>(dynamic_shared());
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    constexpr int ATOM_WARPS = Layout::LANES / WARP;
    const int atom_lane = warp % ATOM_WARPS * WARP + lane, atom_warp = warp / ATOM_WARPS;
    // Negative for a row that is not stored.
    int places[LANE_PIXELS];
#pragma unroll
    for (int i = 0; i < LANE_PIXELS; ++i) {
        const u32 pixel = tile.pixel + lane + i * WARP, x = pixel % p.line_pitch, y = pixel / p.line_pitch;
        places[i] = x < p.sizes[0] && y < p.sizes[1] ? int(y * p.sizes[0] + x) : -1;
    }
#pragma unroll
    for (int pass = 0; pass < TILE_FILTERS / PASS_FILTERS; ++pass) {
        sync();
#pragma unroll
        for (int i = 0; i < SUBTILES * PASS_ACCS; ++i) {
            const int subtile = i / PASS_ACCS, own = i % PASS_ACCS;
            const int row = subtile * SUBTILE + atom_warp * Layout::M + Layout::first_row(atom_lane) + Layout::row_offset(Layout::row_of(own));
            sums[Layout::first_column(atom_lane) + Layout::column_offset(Layout::column_of(own))][row] = acc[subtile][pass * PASS_ACCS + own];
        }
        sync();
        store_filters(p, tile, sums + warp * WARP_FILTERS, tile.filter + pass * PASS_FILTERS + warp * WARP_FILTERS, places);
    }
}
