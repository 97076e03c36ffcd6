// What attention_mask_map.cu found in a mask, and the walk over the tiles of keys that it leaves.
#pragma once
#include "ops/attention/problem.cuh"

constexpr int SURVEY_KEYS = 128;

// A patch of the mask is minus infinity throughout, zero throughout, or neither.
enum : u8 { PATCH_HIDDEN, PATCH_ZERO, PATCH_MIXED };

// A patch is SURVEY_KEYS keys of one tile of rows. They count through the keys, the tiles and the mask's volumes.
struct MaskMap {
    // Null if the mask was not surveyed.
    u8* kinds;
    // A bit for each key of a patch, set if one of its rows sees it.
    u8* seen;

    static GYRE_INLINE int first_patch(const AttentionParams& p, const Place& place) {
        return (u32(place.sequence) % u32(p.mask_volumes) * p.row_tiles + place.row_tile) * divide_up(p.positions, SURVEY_KEYS);
    }
};

// Gives the tiles of a range in order, without the hidden ones. The lanes of a warp walk together.
template <int TileKeys>
struct TileWalk {
    const u8* kinds;
    int batch;
    int end;
    // A bit for each tile of the batch.
    u32 left = 0;
    u32 mixed = 0;

    GYRE_INLINE TileWalk(const AttentionParams& p, const MaskMap& survey, const Place& place, int first, int end)
        : kinds(survey.kinds ? survey.kinds + MaskMap::first_patch(p, place) : nullptr), batch(first - WARP), end(end) {}

    // Negative after the last.
    GYRE_INLINE int next() {
        while (left == 0) {
            if (batch + WARP >= end) return -1;
            batch += WARP;
            const int tile = batch + threadIdx.x % WARP;
            const u8 kind = tile >= end ? PATCH_HIDDEN : kinds ? kinds[u32(tile) / (SURVEY_KEYS / TileKeys)] : PATCH_MIXED;
            left = __ballot_sync(0xffffffffu, kind != PATCH_HIDDEN);
            mixed = __ballot_sync(0xffffffffu, kind == PATCH_MIXED);
        }
        const int tile = batch + __ffs(left) - 1;
        left &= left - 1;
        return tile;
    }

    // For the tile that `next` has just given.
    GYRE_INLINE bool needs_mask(const AttentionParams& p, int tile) const { return p.mask && tile >= 0 && mixed >> (tile - batch) & 1; }
};
