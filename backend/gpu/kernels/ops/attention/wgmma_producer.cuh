// The producer of attention_wgmma.cu, which fills the tiles of K and V.
//
// For an F16 cache, one warp issues TMA loads. If there may be a row list, each stage has a warp of its own. It uses TMA
// for a tile whose rows are consecutive, as those of a prompt are, and gathers any other with `cp.async`.
//
// For a quantized cache, each of four warps takes a quarter of every tile's keys. It copies them to staging buffers ahead
// of time, and dequantizes them into the layout that TMA would give.
#pragma once
#include "ops/attention/wgmma_pipeline.cuh"

constexpr int PRODUCERS = STAGED_TILES ? WARPGROUP / WARP : ROW_LIST ? STAGES : 1;
static_assert(PRODUCERS <= WARPGROUP / WARP, "the producer warps are in one warpgroup");

// Negative if the cache has no row for the position.
GYRE_INLINE int cache_row(const AttentionParams& p, int sequence, int position) {
    return ROW_LIST && p.page_table ? p.listed_row(sequence, position) : position < p.positions ? position : -1;
}

// A warp copies `Keys` F16 rows, from key `first` of `tile` on, into the layout that TMA would give them.
template <int Keys, int Boxes>
GYRE_INLINE void gather(Box (&to)[Boxes], const AttentionParams& p, const AttentionTensor& cache, const QueryTile& q_tile, int tile, int first) {
    constexpr int BATCH = Keys < WARP ? Keys : WARP;
    const int lane = threadIdx.x % WARP, vector = lane % 8;
    const u8* const head = cache.head(q_tile.cache_head, q_tile.cache(p));
#pragma unroll 1
    for (int batch = first; batch < first + Keys; batch += BATCH) {
        const int own_row = cache_row(p, q_tile.sequence, tile * KEYS + batch + lane);
#pragma unroll(Boxes > 2 ? 1 : 2)
        for (int key = lane / 8; key < BATCH; key += WARP / 8) {
            const int row = __shfl_sync(0xffffffffu, own_row, key);
            const auto at = [&](int more) { return &to[more / 8][batch + key][(vector ^ key) & 7]; };
            copy_row<8, 8 * Boxes, true>(at, head + i64(max(row, 0)) * int(cache.strides[0]), row >= 0 ? cache.row_bytes : 0, vector);
        }
    }
    ptx::cp_async_commit();
    ptx::cp_async_wait<0>();
}

// Hands what a warp has written to the consumers.
GYRE_INLINE void publish(MBarrier& full) {
    fence_proxy_async();
    __syncwarp();
    if (threadIdx.x % WARP == 0) full.arrive();
}

#if STAGED_TILES

constexpr int WARP_KEYS = KEYS / PRODUCERS;

// A warp's part of one work item.
struct Dequantizer {
    const AttentionParams& p;
    const QueryTile& q_tile;
    u32 first_key;
    PipelineState<STAGES>& state;
    // The tile to fetch, which is negative after the last, and the cache row of the lane's key in it.
    int upcoming;
    int own_row;

    GYRE_INLINE void look_ahead(int tile) {
        upcoming = tile;
        own_row = cache_row(p, q_tile.sequence, max(tile, 0) * KEYS + first_key + threadIdx.x % WARP);
    }

    template <int Width>
    GYRE_INLINE void fetch(StagedRow<Width>* staged, const AttentionTensor& cache) const {
        constexpr int LANES = Width > 128 ? 8 : 4;
        if (upcoming >= 0 && is_quantized(cache)) {
            const u8* const head = cache.head(q_tile.cache_head, q_tile.cache(p));
#pragma unroll
            for (u32 more_keys = 0; more_keys < WARP_KEYS; more_keys += WARP / LANES) {
                const u32 key = threadIdx.x % WARP / LANES + more_keys;
                const int row = __shfl_sync(0xffffffffu, own_row, key);
                staged[first_key + key].template fetch<LANES>(head + i64(max(row, 0)) * int(cache.strides[0]), row >= 0, cache.row_bytes, threadIdx.x % LANES);
            }
        }
        ptx::cp_async_commit();
    }

    // If only the other cache is quantized, this one is gathered.
    template <int Width>
    GYRE_INLINE void fill(Box (&to)[Width / 64], Barriers& barriers, const StagedRow<Width>* staged, const AttentionTensor& cache, int tile) const {
        barriers.empty[state.stage].wait(state.parity ^ 1);
        if (is_quantized(cache)) {
            ptx::cp_async_wait<STAGED_TILES * (SHARES_KV ? 1 : 2) - 1>();
            __syncwarp();
            const auto row_of = [&](u32 key, u32) { return staged[first_key + key].bytes(); };
            const auto at = [&](u32 key, u32 vector, u32 more) { return &to[vector / 8][first_key + key][(vector ^ more ^ key) % 8]; };
            dequantize_rows<WARP, WARP_KEYS, Width, false>(cache.values.format, threadIdx.x % WARP, row_of, at);
        } else {
            gather<WARP_KEYS>(to, p, cache, q_tile, tile, first_key);
        }
        publish(barriers.full[state.stage]);
    }
};

GYRE_INLINE void produce(const AttentionWgmmaParams& p, Shared& shared, u32 warp) {
    PipelineState<STAGES> state;
    pdl_wait();
    for (u32 index = blockIdx.x; index < p.items(); index = next_item(index)) {
        const WorkItem item(p, index);
        KvTileIterator<KEYS> kv_tiles = item.kv_tiles(p), tiles_ahead = kv_tiles;
        Dequantizer own{p.common, item.q_tile, warp * WARP_KEYS, state};
        // The first rounds only fetch.
#pragma unroll 1
        for (u32 round = 0;; ++round) {
            const bool fills = round >= STAGED_TILES;
            const int tile = fills ? kv_tiles.next() : 0;
            const u32 slot = round % STAGED_TILES;
            if (tile < 0) break;
            own.look_ahead(tiles_ahead.next());
            if (fills) own.fill(shared.keys[state.stage], shared.key_barriers, shared.staged_keys[slot], p.common.keys, tile);
            own.fetch(shared.staged_keys[slot], p.common.keys);
#if !SHARES_KV
            if (fills) own.fill(shared.values[state.stage], shared.value_barriers, shared.staged_values[slot], p.common.values, tile);
            own.fetch(shared.staged_values[slot], p.common.values);
#endif
            if (fills) state.advance();
        }
    }
    pdl_launch_dependents();
}

#else

// The cache row from which TMA can load the keys of `tile`, or -1. Whatever it loads for a key that is not in the list
// is masked. All lanes of a warp must call it together.
GYRE_INLINE int first_row_of(const AttentionParams& p, int sequence, int tile) {
    if (!ROW_LIST || !p.page_table) return tile * KEYS;
    const int first = p.listed_row(sequence, tile * KEYS);
    bool is_scattered = false;
#pragma unroll
    for (int i = 0; i < KEYS / WARP; ++i) {
        const int key = i * WARP + threadIdx.x % WARP, row = p.listed_row(sequence, tile * KEYS + key);
        is_scattered |= row >= 0 && row != first + key;
    }
    return __ballot_sync(0xffffffffu, is_scattered) ? -1 : first;
}

template <int Boxes>
GYRE_INLINE void fill_by_gather(Box (&to)[Boxes], Barriers& barriers, const PipelineState<STAGES>& state, const AttentionParams& p,
                                const AttentionTensor& cache, const QueryTile& q_tile, int tile) {
    barriers.empty[state.stage].wait(state.parity ^ 1);
    gather<KEYS>(to, p, cache, q_tile, tile, 0);
    publish(barriers.full[state.stage]);
}

GYRE_INLINE void produce(const AttentionWgmmaParams& p, Shared& shared, u32 warp) {
    PipelineState<STAGES> state;
    pdl_wait();
    for (u32 index = blockIdx.x; index < p.items(); index = next_item(index)) {
        const WorkItem item(p, index);
        const int cache = item.q_tile.cache(p.common);
        KvTileIterator<KEYS> kv_tiles = item.kv_tiles(p);
        for (int tile = kv_tiles.next(); tile >= 0; tile = kv_tiles.next(), state.advance()) {
            if (ROW_LIST && state.stage != warp) continue;
            const int first_row = first_row_of(p.common, item.q_tile.sequence, tile);
            const auto load = [&](Box* to, int boxes, Barriers& barriers, const TensorMap& map) {
                barriers.empty[state.stage].wait(state.parity ^ 1);
                barriers.full[state.stage].arrive_expecting(boxes * BOX_BYTES);
#pragma unroll
                for (int box = 0; box < boxes; ++box) {
                    tma_load_4d(to[box], map, 128 * box, first_row, item.q_tile.cache_head, cache, barriers.full[state.stage]);
                }
            };
            if (ROW_LIST && first_row < 0) {
                fill_by_gather(shared.keys[state.stage], shared.key_barriers, state, p.common, p.common.keys, item.q_tile, tile);
                if (!SHARES_KV) fill_by_gather(shared.value_tile(state.stage), shared.value_barriers, state, p.common, p.common.values, item.q_tile, tile);
            } else if (threadIdx.x == warp * WARP) {
                load(shared.keys[state.stage], KEY_HEAD / 64, shared.key_barriers, p.keys);
                if (!SHARES_KV) load(shared.value_tile(state.stage), VALUE_HEAD / 64, shared.value_barriers, p.values);
            }
            __syncwarp();
        }
    }
    pdl_launch_dependents();
}

#endif
