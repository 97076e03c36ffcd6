// How the matmuls of a mixture of experts find each row's expert, before and after `moe_sort`.
#pragma once
#include "arch/primitives.cuh"

// Each token has `slots` rows of results, which take its `inputs` rows of activations in turn.
struct ExpertIds {
    // Null without experts.
    const u8* ids;
    i64 token_stride;
    u32 slots;
    u32 inputs;

    GYRE_INLINE int expert(u32 row) const { return reinterpret_cast<const int*>(ids + row / slots * token_stride)[row % slots]; }
    GYRE_INLINE u32 input(u32 row) const { return ids ? row / slots * inputs + row % slots % inputs : row; }
};

// A row's position is its index in the sorted order, in which each expert starts at a multiple of this.
constexpr int ROW_GRANULE = 8;

// Consecutive positions that meet the same weights.
struct alignas(16) RowTile {
    int first;
    int count;
    // The number of experts stands for none.
    int expert;
    int padding;
};

// What `moe_sort` writes. All are null without experts.
struct SortedRows {
    RowTile* tiles;
    int* tile_count;
    // Each row's position, and the row at each position that has one.
    int* positions;
    int* rows;
};
