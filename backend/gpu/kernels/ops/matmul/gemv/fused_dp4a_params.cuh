// How `gemv_fused_dp4a` shares out a layer.
//
// A CTA takes consecutive outputs of one matrix, as pairs of rows of weights: gate and up, or else two outputs. Between
// 16 and 128 lanes go along each pair. Each 16 of those lanes leave a partial in shared memory, for the epilogue to add up.
// The activations stay in shared memory, whole if they fit and otherwise one K tile at a time.
#pragma once
#include "ops/matmul/prologue/activation_block.cuh"
#include "ops/moe/experts.cuh"
#include "tile/glu.cuh"

constexpr int THREADS = 512;
constexpr int WARPS = THREADS / WARP;
constexpr int PAIR = 2;
// So many add up their sums by shuffles. On AMD, those within 16 lanes are the cheapest.
constexpr int PARTIAL_LANES = 16;

struct FusedDp4aMatrix {
    // For each row of a pair.
    const u8* data[2];
    // Both may be null, and the second is unless the layer has a GLU. An expert's follow those of the one before.
    const float* biases[2];
    i64 row_stride;
    i64 expert_stride;
    // Among the results of all matrices.
    i64 first_result;
    u32 columns;
    u32 cta_columns;
    u32 first_cta;
    // Of a row, for each activation block. It is rounded down.
    u32 block_bytes;
    int format;
};

struct FusedDp4aParams {
    // One that the layer lacks starts past the last CTA.
    FusedDp4aMatrix matrices[3];
    // With experts, each pair `blockIdx.y` of a token and an expert is a GEMV of its own.
    ExpertIds expert_ids;
    float* results;
    const u8* activations;
    i64 activation_stride;
    // Both may be null.
    const float* norm_weights;
    const u8* residual;
    i64 residual_stride;
    u32 experts;
    u32 rows;
    u32 act_blocks;
    // A multiple of a pair's lanes, unless it is all of them.
    u32 k_tile_act_blocks;
    // A pair has 1 << partial_shift partials.
    u32 partial_shift;
    // Shared memory holds each warp's sum of squares for each row, the partials, and from here the activations.
    u32 acts_offset;
    u32 act_pitch;
    int has_glu;
    float epsilon;
    Glu glu;
    GluClamp clamp;

    GYRE_INLINE u32 pair_lanes() const { return PARTIAL_LANES << partial_shift; }
    GYRE_INLINE u32 pair_lane(u32 thread) const { return thread & (pair_lanes() - 1); }
    GYRE_INLINE bool has_row(int row) const { return row == 0 || row < rows; }
    GYRE_INLINE u8* shared_acts(int row) const { return dynamic_shared() + (acts_offset + row * act_pitch); }
};

// The activation blocks of a K tile.
struct KTile {
    u32 first;
    u32 count;
};
