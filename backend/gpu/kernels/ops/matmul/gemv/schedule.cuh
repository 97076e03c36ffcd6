// How `gemv_mma` cuts up its weights, and the order in which a block takes the parts.
//
// A warp multiplies a *tile* of 16 rows of weights by a *slab* of their inputs at a time. A *band* is a few tiles, and
// comes in two halves, each with eight rows of every tile: gate and up, or else consecutive outputs. Blocks take the
// bands of all matrices in turn. A *chunk* is as much of a band as gives every warp a slab, and fills one
// stage of shared memory. The cells of the activations stay in shared memory if they fit, and else travel with each
// chunk.
#pragma once
#include "ops/matmul/prologue/activation_block.cuh"
#include "tile/glu.cuh"
#include "ops/matmul/problem.cuh"

// The warps that multiply.
constexpr int WARPS = 8;
constexpr int MULTIPLIERS = WARPS * WARP;
constexpr int SLAB_CELLS = HALF_WEIGHTS ? 1 : 4;
constexpr int HALF_TILE = 8;

struct GemvMatrix {
    // For each half of a band.
    const u8* data[2];
    // Both may be null, and the second is unless the layer is gated.
    const float* biases[2];
    i64 row_stride;
    i64 expert_stride;
    int columns;
    int first_band;
    int end_band;
    int format;
    // Of one row.
    int chunk_bytes;
    int row_bytes;
    // Between rows in a stage. It equals `row_stride` modulo 16, since copies move aligned runs of 16 bytes.
    int pitch;
    // Among the results of all matrices.
    u32 first_result;
};

struct GemvMmaParams {
    GemvMatrix matrices[3];
    // With experts, each slot `blockIdx.y` of each token `blockIdx.z` is a product of its own.
    ExpertIds routing;
    float* results;
    // F32 for one row, and else cells.
    const u8* activations;
    // Between the rows of experts.
    i64 activation_stride;
    // Both may be null.
    const float* norm_weights;
    const u8* residual;
    i64 residual_stride;
    u32 experts;
    int rows;
    int cells;
    int bands;
    // A band has 1 << tile_shift tiles.
    int tile_shift;
    int chunk_cells;
    int chunks;
    int cells_travel;
    // How many bands a block multiplies before it finishes their results.
    int round_bands;
    // In shared memory, or in a stage if they travel.
    int cells_offset;
    // Between the rows of a chunk's cells. One chunk's follow the last one's, in memory too.
    int cell_pitch;
    int ring_offset;
    int stages;
    int stage_bytes;
    // Whether half a band is one range of bytes, in memory as in a stage.
    int has_whole_rows;
    int is_gated;
    // More than keep the memory busy only make every other load and store on the card wait behind them.
    int chunks_in_flight;
    // Whether the weights and the ids may be read before the kernel ahead has ended.
    int is_hazard_free;
    float epsilon;
    Glu gate;
    // Of the next layer's weights, for the L2 cache.
    u32 next_bytes;
    const u8* next_weights;
    // What reading 1 KiB for each block takes the memory.
    int clocks_per_kib;

    GYRE_INLINE int chunk_cell_bytes() const { return rows * cell_pitch; }
    GYRE_INLINE int half_rows() const { return HALF_TILE << tile_shift; }
    GYRE_INLINE int band_columns() const { return is_gated ? half_rows() : 2 * half_rows(); }
    GYRE_INLINE const GemvMatrix& weights_of(int band) const { return matrices[(band >= matrices[0].end_band) + (band >= matrices[1].end_band)]; }
    GYRE_INLINE int first_column(const GemvMatrix& weights, int band) const { return (band - weights.first_band) * band_columns(); }
    GYRE_INLINE u32 expert() const { return routing.ids ? reinterpret_cast<const u32*>(routing.ids + blockIdx.z * routing.token_stride)[blockIdx.y] : 0; }
};

// Goes through one half of each of a block's chunks.
class Cursor {
    int which;
    u32 expert;
    int band = blockIdx.x;
    int chunk_bytes;
    // Of a row, from this chunk on.
    int bytes_left;

    GYRE_INLINE void enter_band(const GemvMmaParams& p) {
        const GemvMatrix& weights = p.weights_of(band);
        const int column = p.first_column(weights, band) + (p.is_gated ? 0 : which * p.half_rows());
        row_stride = weights.row_stride, pitch = weights.pitch, chunk_bytes = weights.chunk_bytes;
        data = weights.data[which] + expert * weights.expert_stride + column * row_stride;
        rows = min(weights.columns - column, p.half_rows());
        bytes_left = weights.row_bytes, lead = 0;
    }

public:
    const u8* data;
    i64 row_stride;
    int pitch;
    // How far the chunk starts past a multiple of 16 bytes in its first row, and so in the stage.
    int lead;
    // Not positive past the last column.
    int rows;

    Cursor() = default;

    GYRE_INLINE Cursor(const GemvMmaParams& p, int which, u32 named) : which(which), expert(named < p.experts ? named : 0) { enter_band(p); }

    GYRE_INLINE int row_bytes() const { return min(bytes_left, chunk_bytes); }
    // Where the half starts in a stage.
    GYRE_INLINE int stage_offset(const GemvMmaParams& p) const { return which * p.half_rows() * pitch; }
    GYRE_INLINE bool has_ended(const GemvMmaParams& p) const { return band >= p.bands; }

    GYRE_INLINE void advance(const GemvMmaParams& p) {
        data += chunk_bytes, bytes_left -= chunk_bytes, lead = lead + chunk_bytes & 15;
        if (bytes_left > 0) return;
        band += gridDim.x;
        if (!has_ended(p)) enter_band(p);
    }
};

// Goes through the cells of each of a block's chunks.
class CellCursor {
    int band = blockIdx.x;
    int chunk = 0;

public:
    GYRE_INLINE const u8* source(const GemvMmaParams& p) const { return p.activations + chunk * p.chunk_cell_bytes(); }
    GYRE_INLINE u8* target(const GemvMmaParams& p, u8* stage) const { return (p.cells_travel ? stage : ptx::dynamic_shared() + chunk * p.chunk_cell_bytes()) + p.cells_offset; }
    // None if an earlier band has brought them.
    GYRE_INLINE int bytes(const GemvMmaParams& p) const { return p.cells_travel || band == blockIdx.x ? p.chunk_cell_bytes() : 0; }
    GYRE_INLINE bool has_ended(const GemvMmaParams& p) const { return band >= p.bands; }

    GYRE_INLINE void advance(const GemvMmaParams& p) {
        if (++chunk == p.chunks) chunk = 0, band += gridDim.x;
    }
};
