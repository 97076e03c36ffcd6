// What the producer and the consumers of attention_wgmma.cu share: the argument, the work items and shared memory.
#pragma once
#include "arch/hopper.cuh"
#include "ops/attention/cache_rows.cuh"
#include "ops/attention/mask_map.cuh"

using namespace hopper;

struct AttentionWgmmaParams {
    TensorMap keys;
    TensorMap values;
    AttentionParams common;
    MaskMap mask_map;
    // The output row of each split row, or -1.
    i64* targets;
    // Query tiles. Each is one work item, except the last `split_tiles`, which are `splits` items each.
    u32 tiles;
    u32 split_tiles;
    u32 splits;
    // The split rows of each split tile. No tile has more rows.
    int slot_rows;
    // The tiles of this many KV heads are interleaved. It divides the number of KV heads.
    u32 swizzle_heads;
    // With SHARES_KV, the column of the keys at which the values start. It is a multiple of 64.
    u32 value_column;
    // For quantized keys and values, whether they have a descriptor. Its rows are those of all heads together.
    int is_mapped[2];

    GYRE_INLINE u32 items() const { return tiles + split_tiles * (splits - 1); }
};

constexpr int CONSUMERS = 2;
// The parts into which the consumers divide a head.
constexpr int PARTS = VALUE_HEAD > 256 ? CONSUMERS : 1;
constexpr int ROWS = CONSUMERS / PARTS * 64, KEYS = TILE_KEYS;
// A consumer's columns of V, its K subtiles of QK, and how many of those the registers cannot hold.
constexpr int VALUE_COLUMNS = VALUE_HEAD / PARTS, QK_SUBTILES = KEY_HEAD / PARTS / 16;
constexpr int SHARED_SUBTILES = PARTS > 1 ? 8 : VALUE_HEAD > 128 ? 12 : 0;

// Whether a CTA may take several work items. Only narrow F16 heads leave the registers for that.
constexpr bool IS_PERSISTENT = VALUE_HEAD <= 128 && !STAGED_TILES;
GYRE_INLINE u32 next_item(u32 index) { return IS_PERSISTENT ? index + gridDim.x : ~0u; }

// A TMA box is 128 bytes of each row of a tile, swizzled.
using Box = uint4[KEYS][8];
using QueryBox = uint4[64][8];
constexpr int BOX_BYTES = sizeof(Box);
using PartialScores = float4[KEYS / 8][WARPGROUP];

struct Barriers {
    MBarrier full[STAGES];
    MBarrier empty[STAGES];

    // Every warp of the producer has a share in dequantizing a tile.
    GYRE_INLINE void init(u32 stage) {
        full[stage].init(STAGED_TILES ? WARPGROUP / WARP : 1);
        empty[stage].init(CONSUMERS * WARPGROUP / WARP);
    }
};

// What a warp that dequantizes keeps for the keys or for the values. It has no registers for this.
struct StagedCache {
    const u8* head;
    // The head's coordinates in the descriptor.
    int column;
    int volume;
    // For each staging buffer.
    MBarrier full[2];
};

// The planner knows its size. A kernel lacks the members that it does not use.
struct Shared {
    Box keys[STAGES][KEY_HEAD / 64];
#if !SHARES_KV
    Box values[STAGES][VALUE_HEAD / 64];
#endif
#if VALUE_HEAD > 128
    QueryBox query_boxes[CONSUMERS][SHARED_SUBTILES / 4];
#endif
#if VALUE_HEAD > 256
    PartialScores scores[CONSUMERS];
#endif
#if STAGED_TILES
    StagedRow<KEY_HEAD> staged_keys[STAGED_TILES][KEYS];
#endif
#if STAGED_TILES && !SHARES_KV
    StagedRow<VALUE_HEAD> staged_values[STAGED_TILES][KEYS];
#endif
    Barriers key_barriers;
    Barriers value_barriers;
#if STAGED_TILES
    StagedCache staged_caches[WARPGROUP / WARP][2];
#endif

#if SHARES_KV
    GYRE_INLINE auto& value_tile(u32 stage) { return keys[stage]; }
#else
    GYRE_INLINE auto& value_tile(u32 stage) { return values[stage]; }
#endif
#if VALUE_HEAD > 128
    GYRE_INLINE QueryBox* queries(int consumer) { return query_boxes[consumer]; }
#else
    GYRE_INLINE QueryBox* queries(int) { return nullptr; }
#endif
#if VALUE_HEAD > 256
    GYRE_INLINE PartialScores* partial_scores() { return scores; }
#else
    GYRE_INLINE PartialScores* partial_scores() { return nullptr; }
#endif
};

struct WorkItem {
    // The tile's index among the split tiles. Negative if it is not split.
    int slot;
    u32 split;
    QueryTile q_tile;

    static GYRE_INLINE QueryTile query_tile(const AttentionWgmmaParams& p, u32 tile) {
        const u32 order = tile / p.swizzle_heads;
        return QueryTile(p.common, order / p.common.row_tiles * p.swizzle_heads + tile % p.swizzle_heads, order % p.common.row_tiles, ROWS);
    }

    GYRE_INLINE WorkItem(const AttentionWgmmaParams& p, u32 index)
        : slot(index < p.tiles - p.split_tiles ? -1 : int((index - (p.tiles - p.split_tiles)) % p.split_tiles)),
          split(slot < 0 ? 0 : (index - (p.tiles - p.split_tiles)) / p.split_tiles),
          q_tile(query_tile(p, index - split * p.split_tiles)) {}

    GYRE_INLINE int end_of(const AttentionParams& p, int row) const { return p.key_range(p.positions, q_tile.query(p, row)).end; }

    GYRE_INLINE u32 first_tile(const AttentionWgmmaParams& p, u32 of_split) const {
        return u32(divide_up(end_of(p.common, ROWS - 1), KEYS)) * of_split / (slot < 0 ? 1 : p.splits);
    }

    GYRE_INLINE KvTileIterator<KEYS> kv_tiles(const AttentionWgmmaParams& p) const {
        return KvTileIterator<KEYS>(p.common, p.mask_map, q_tile, first_tile(p, split), first_tile(p, split + 1));
    }
};
