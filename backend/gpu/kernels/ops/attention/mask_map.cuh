// The mask block map that attention_mask_map.cu writes, and an iterator over the KV tiles that it leaves to compute.
#pragma once
#include "ops/attention/problem.cuh"

constexpr int MASK_BLOCK_KEYS = 128;

// Each quarter of a block has a byte of flags: whether any of its entries is not minus infinity, and whether any is not zero.
constexpr int QUARTER_KEYS = MASK_BLOCK_KEYS / 4;
constexpr u32 HAS_VISIBLE = 0x01010101, HAS_NONZERO = 0x02020202;

// A mask block is MASK_BLOCK_KEYS keys of one query tile. Blocks count through the keys, then the query tiles, then the
// mask's volumes.
struct MaskMap {
    // Null if there is no map.
    u32* kinds;
    // A bit for each key of a block, set if any of its rows attends to that key.
    u8* visible;

    static GYRE_INLINE int first_block(const AttentionParams& p, const QueryTile& q_tile) {
        return (u32(q_tile.sequence) % u32(p.mask_volumes) * p.row_tiles + q_tile.row_tile) * divide_up(p.positions, MASK_BLOCK_KEYS);
    }
};

// Yields the KV tiles of a range in order, skipping fully masked ones. All lanes of a wavefront must call it together.
template <int TileKeys>
struct KvTileIterator {
    static constexpr u32 TILE_FLAGS = TileKeys > 2 * QUARTER_KEYS ? ~0u : TileKeys > QUARTER_KEYS ? 0xffff : 0xff;
    const u32* kinds;
    int batch;
    int end;
    // A bit for each tile of the batch.
    u32 remaining = 0;
    u32 mixed = 0;

    GYRE_INLINE KvTileIterator(const AttentionParams& p, const MaskMap& mask_map, const QueryTile& q_tile, int first, int end)
        : kinds(mask_map.kinds ? mask_map.kinds + MaskMap::first_block(p, q_tile) : nullptr), batch(first - WARP), end(end) {}

    // Negative after the last.
    GYRE_INLINE int next() {
        while (remaining == 0) {
            if (batch + WARP >= end) return -1;
            batch += WARP;
            const int tile = batch + threadIdx.x % WARP;
            const u32 key = u32(tile) * TileKeys;
            const u32 flags = tile >= end ? 0 : kinds ? in_global(kinds)[key / MASK_BLOCK_KEYS] >> key / QUARTER_KEYS % 4 * 8 & TILE_FLAGS : ~0u;
            remaining = wave_uniform(ballot((flags & HAS_VISIBLE) != 0));
            mixed = wave_uniform(ballot((flags & HAS_NONZERO) != 0));
        }
        const int tile = batch + __ffs(remaining) - 1;
        remaining &= remaining - 1;
        return tile;
    }

    // For the tile that `next` has just returned.
    GYRE_INLINE bool needs_mask(const AttentionParams& p, int tile) const { return p.mask && tile >= 0 && mixed >> (tile - batch) & 1; }
};
