// How `gemv_mma` tiles its weights, and the order in which a CTA takes the tiles.
//
// A warp multiplies an MMA tile of 16 rows of weights by one warp K tile at a time. A CTA tile is a few MMA tiles. It
// comes in two halves, each with eight rows of every MMA tile: gate and up, or else consecutive outputs. CTAs take the
// CTA tiles of all matrices in turn. A K tile gives every warp one warp K tile, and fills one pipeline stage. The
// activation blocks stay in shared memory if they fit, and otherwise come with each stage.
#pragma once
#include "ops/matmul/prologue/activation_block.cuh"
#include "tile/glu.cuh"
#include "ops/matmul/next_weights.cuh"
#include "ops/matmul/problem.cuh"

// The consumer warps, which multiply.
constexpr int WARPS = 8;
constexpr int CONSUMER_THREADS = WARPS * WARP;
constexpr int WARP_K_ACT_BLOCKS = FLOAT16_WEIGHTS ? 1 : 4;
constexpr int HALF_TILE = 8;

struct GemvMatrix {
    // For each half of a CTA tile.
    const u8* data[2];
    // Both may be null, and the second is unless the layer has a GLU. An expert's follow those of the one before.
    const float* biases[2];
    i64 row_stride;
    i64 expert_stride;
    int columns;
    int first_cta_tile;
    int end_cta_tile;
    int format;
    // Of one row.
    int k_tile_bytes;
    int row_bytes;
    // Between rows in a stage. It equals `row_stride` modulo 16, since copies move aligned vectors of 16 bytes.
    int pitch;
    // Among the results of all matrices.
    u32 first_result;
};

struct GemvMmaParams {
    GemvMatrix matrices[3];
    // With experts, each slot `blockIdx.y` of each token `blockIdx.z` is a GEMV of its own.
    ExpertIds expert_ids;
    float* results;
    // F32 for one row, and otherwise activation blocks.
    const u8* activations;
    // Between the rows of experts.
    i64 activation_stride;
    // Both may be null.
    const float* norm_weights;
    const u8* residual;
    i64 residual_stride;
    u32 experts;
    int rows;
    int act_blocks;
    int cta_tiles;
    // A CTA tile has 1 << tile_shift MMA tiles.
    int tile_shift;
    int k_tile_act_blocks;
    int k_tiles;
    int acts_in_stage;
    // How many CTA tiles make a round, after which the CTA runs their epilogue.
    int round_tiles;
    // Within shared memory, or within a stage.
    int acts_offset;
    // Between the rows of a K tile's activation blocks. Each K tile's follow the last one's, in global memory too.
    int act_pitch;
    int stages_offset;
    int stages;
    int stage_bytes;
    // Whether half a CTA tile is one range of bytes, in global memory as in a stage.
    int has_whole_rows;
    int has_glu;
    // Just enough to keep the memory busy. More would only delay every other load and store on the card.
    int stages_in_flight;
    // Whether the weights and the ids may be read before the previous kernel ends.
    int is_hazard_free;
    float epsilon;
    Glu glu;
    GluClamp clamp;
    NextWeights next_weights;

    GYRE_INLINE int k_tile_act_bytes() const { return rows * act_pitch; }
    GYRE_INLINE int half_rows() const { return HALF_TILE << tile_shift; }
    GYRE_INLINE int cta_columns() const { return has_glu ? half_rows() : 2 * half_rows(); }
    GYRE_INLINE const GemvMatrix& weights_of(int cta_tile) const { return matrices[(cta_tile >= matrices[0].end_cta_tile) + (cta_tile >= matrices[1].end_cta_tile)]; }
    GYRE_INLINE int first_column(const GemvMatrix& weights, int cta_tile) const { return (cta_tile - weights.first_cta_tile) * cta_columns(); }
    GYRE_INLINE u32 expert() const { return expert_ids.ids ? reinterpret_cast<const u32*>(expert_ids.ids + blockIdx.z * expert_ids.token_stride)[blockIdx.y] : 0; }
};

// Iterates over one half of each of a CTA's K tiles of weights.
class WeightCursor {
    int which;
    u32 expert;
    int cta_tile = blockIdx.x;
    int k_tile_bytes;
    // Of a row, from this K tile on.
    int bytes_left;

    GYRE_INLINE void enter_cta_tile(const GemvMmaParams& p) {
        const GemvMatrix& weights = p.weights_of(cta_tile);
        const int column = p.first_column(weights, cta_tile) + (p.has_glu ? 0 : which * p.half_rows());
        row_stride = weights.row_stride, pitch = weights.pitch, k_tile_bytes = weights.k_tile_bytes;
        data = weights.data[which] + expert * weights.expert_stride + column * row_stride;
        rows = min(weights.columns - column, p.half_rows());
        bytes_left = weights.row_bytes, lead = 0;
    }

public:
    const u8* data;
    i64 row_stride;
    int pitch;
    // How far the K tile starts past a multiple of 16 bytes in its first row, and so in the stage.
    int lead;
    // Not positive past the last column.
    int rows;

    WeightCursor() = default;

    GYRE_INLINE WeightCursor(const GemvMmaParams& p, int which, u32 named) : which(which), expert(named < p.experts ? named : 0) { enter_cta_tile(p); }

    GYRE_INLINE int row_bytes() const { return min(bytes_left, k_tile_bytes); }
    // Where the half starts in a stage.
    GYRE_INLINE int stage_offset(const GemvMmaParams& p) const { return which * p.half_rows() * pitch; }
    GYRE_INLINE bool has_ended(const GemvMmaParams& p) const { return cta_tile >= p.cta_tiles; }

    GYRE_INLINE void advance(const GemvMmaParams& p) {
        data += k_tile_bytes, bytes_left -= k_tile_bytes, lead = lead + k_tile_bytes & 15;
        if (bytes_left > 0) return;
        cta_tile += gridDim.x;
        if (!has_ended(p)) enter_cta_tile(p);
    }
};

// Iterates over the activation blocks of each of a CTA's K tiles.
class ActCursor {
    int cta_tile = blockIdx.x;
    int k_tile = 0;

public:
    GYRE_INLINE const u8* source(const GemvMmaParams& p) const { return p.activations + k_tile * p.k_tile_act_bytes(); }
    GYRE_INLINE u8* target(const GemvMmaParams& p, u8* stage) const { return (p.acts_in_stage ? stage : dynamic_shared() + k_tile * p.k_tile_act_bytes()) + p.acts_offset; }
    // None if an earlier CTA tile has brought them.
    GYRE_INLINE int bytes(const GemvMmaParams& p) const { return p.acts_in_stage || cta_tile == blockIdx.x ? p.k_tile_act_bytes() : 0; }
    GYRE_INLINE bool has_ended(const GemvMmaParams& p) const { return cta_tile >= p.cta_tiles; }

    GYRE_INLINE void advance(const GemvMmaParams& p) {
        if (++k_tile == p.k_tiles) k_tile = 0, cta_tile += gridDim.x;
    }
};
