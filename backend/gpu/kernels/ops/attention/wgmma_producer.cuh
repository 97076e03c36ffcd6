// The producer of attention_wgmma.cu, which fills the tiles of K and V.
//
// For an F16 cache, one warp issues TMA loads. If there may be a row list, each stage has a warp of its own. It uses TMA
// for a tile whose rows are consecutive, as those of a prompt are, and gathers any other with `cp.async`.
//
// For a quantized cache, each of four warps takes a quarter of every tile's keys. It copies them to staging buffers ahead
// of time, by TMA if it can, and dequantizes them into the layout that TMA would give.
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
GYRE_INLINE void gather(Box (&to)[Boxes], const AttentionParams& p, const AttentionTensor& cache, const u8* head, int sequence, int tile, int first) {
    constexpr int BATCH = Keys < WARP ? Keys : WARP;
    const int lane = threadIdx.x % WARP, vector = lane % 8;
#pragma unroll 1
    for (int batch = first; batch < first + Keys; batch += BATCH) {
        const int own_row = cache_row(p, sequence, tile * KEYS + batch + lane);
#pragma unroll(Boxes > 2 ? 1 : 2)
        for (int key = lane / 8; key < BATCH; key += WARP / 8) {
            const int row = shuffle(own_row, key);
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
    sync_warp();
    if (threadIdx.x % WARP == 0) full.arrive();
}

#if STAGED_TILES

constexpr int WARP_KEYS = KEYS / PRODUCERS;
static_assert(STAGED_TILES <= 2, "each staging buffer has an mbarrier");

// A warp's part of the CTA's work item.
struct Dequantizer {
    const AttentionParams& p;
    int sequence;
    u32 first_key;
    // The tile to fetch, which is negative after the last, and the cache row of the lane's key in it.
    int upcoming;
    int own_row;
    u32 lane;

    GYRE_INLINE void look_ahead(int tile) {
        // Otherwise the compiler computes every format's addresses before the loop, and spills them.
        u32 thread[] = {threadIdx.x};
        pin(thread);
        lane = thread[0] % WARP;
        upcoming = tile;
        own_row = cache_row(p, sequence, max(tile, 0) * KEYS + first_key + lane);
    }

    // Into buffer `slot`. `map` may be null.
    template <int Width>
    GYRE_INLINE void fetch(StagedRow<Width>* staged, u32 slot, const AttentionTensor& cache, StagedCache& own, const TensorMap* map) const {
        if (upcoming >= 0 && is_quantized(cache)) {
            const int first_row = shuffle(own_row, 0);
            const bool is_scattered = ballot(lane < WARP_KEYS && own_row >= 0 && own_row != first_row + int(lane));
            if (map && !is_scattered) {
                if (lane == 0) {
                    own.full[slot].arrive_expecting(WARP_KEYS * sizeof(StagedRow<Width>));
                    tma_load_4d(staged + first_key, *map, own.column, first_row, 0, own.volume, own.full[slot], false);
                }
            } else {
                stage_rows<WARP, (Width > 128 ? 8 : 4), WARP_KEYS>(staged + first_key, cache, own.head, own_row, lane);
                if (lane == 0) own.full[slot].arrive();
            }
        }
        ptx::cp_async_commit();
    }

    // For the tile that is `number`-th in the pipeline. If only the other cache is quantized, this one is gathered.
    template <int Width>
    GYRE_INLINE void fill(Box (&to)[Width / 64], Barriers& barriers, u32 number, const StagedRow<Width>* staged, const AttentionTensor& cache,
                          StagedCache& own, int tile) const {
        if (SHARES_KV || is_quantized(cache)) {
            own.full[number % STAGED_TILES].wait(number / STAGED_TILES % 2);
            ptx::cp_async_wait<STAGED_TILES * (SHARES_KV ? 1 : 2) - 1>();
            sync_warp();
            const u32 key = first_key + lane % WARP_KEYS;
            // TMA overwrites `skipped`, and takes only rows that are all aligned alike.
            const u32 skipped = cache.strides[0] % 16 == 0 ? misalignment_of(own.head) : staged[key].skipped;
            const auto at = [&](u32 vector, u32 more) { return &to[vector / 8][key][(vector ^ more ^ key) % 8]; };
            barriers.empty[number % STAGES].wait(number / STAGES % 2 ^ 1);
            dequantize_rows<WARP, WARP_KEYS, Width>(cache.values.format, lane, reinterpret_cast<const u8*>(staged + key) + skipped, Width / SUB_BLOCK, at);
        } else {
            barriers.empty[number % STAGES].wait(number / STAGES % 2 ^ 1);
            gather<WARP_KEYS>(to, p, cache, own.head, sequence, tile, first_key);
        }
        publish(barriers.full[number % STAGES]);
    }
};

GYRE_INLINE void produce(const AttentionWgmmaParams& p, Shared& shared, u32 warp) {
    const WorkItem item(p, blockIdx.x);
    StagedCache (&caches)[2] = shared.staged_caches[warp];
    if (threadIdx.x % WARP < 2) {
        const AttentionTensor& cache = threadIdx.x % 2 ? p.common.values : p.common.keys;
        StagedCache& own = caches[threadIdx.x % 2];
        own.volume = item.q_tile.cache(p.common);
        own.head = cache.head(item.q_tile.cache_head, own.volume);
        own.column = int(item.q_tile.cache_head * cache.strides[1] / 16 * 8);
        own.full[0].init(1), own.full[1].init(1);
        MBarrier::publish();
        fence_proxy_async();
    }
    sync_warp();
    pdl_wait();
    KvTileIterator<KEYS> kv_tiles = item.kv_tiles(p);
    Dequantizer own{p.common, item.q_tile.sequence, warp * WARP_KEYS};
    int in_flight[STAGED_TILES] = {};
    // The first rounds only fetch.
#pragma unroll 1
    for (u32 round = 0; in_flight[0] >= 0; ++round) {
        const int tile = in_flight[0], number = round - STAGED_TILES;
        const u32 slot = round % STAGED_TILES, stage = u32(number) % STAGES;
        own.look_ahead(kv_tiles.next());
#pragma unroll
        for (int i = 0; i < STAGED_TILES; ++i) in_flight[i] = i + 1 < STAGED_TILES ? in_flight[i + 1] : own.upcoming;
        if (number >= 0) own.fill(shared.keys[stage], shared.key_barriers, number, shared.staged_keys[slot], p.common.keys, caches[0], tile);
        own.fetch(shared.staged_keys[slot], slot, p.common.keys, caches[0], PARTS == 1 && p.is_mapped[0] ? &p.keys : nullptr);
#if !SHARES_KV
        if (number >= 0) own.fill(shared.values[stage], shared.value_barriers, number, shared.staged_values[slot], p.common.values, caches[1], tile);
        own.fetch(shared.staged_values[slot], slot, p.common.values, caches[1], PARTS == 1 && p.is_mapped[1] ? &p.values : nullptr);
#endif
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
    return ballot(is_scattered) ? -1 : first;
}

template <int Boxes>
GYRE_INLINE void fill_by_gather(Box (&to)[Boxes], Barriers& barriers, const PipelineState<STAGES>& state, const AttentionParams& p,
                                const AttentionTensor& cache, const QueryTile& q_tile, int tile) {
    barriers.empty[state.stage].wait(state.parity ^ 1);
    gather<KEYS>(to, p, cache, cache.head(q_tile.cache_head, q_tile.cache(p)), q_tile.sequence, tile, 0);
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
                    tma_load_4d(to[box], map, 128 * box, first_row, item.q_tile.cache_head, cache, barriers.full[state.stage], PARTS > 1 && p.common.row_tiles == 1);
                }
            };
            if (ROW_LIST && first_row < 0) {
                fill_by_gather(shared.keys[state.stage], shared.key_barriers, state, p.common, p.common.keys, item.q_tile, tile);
                if (!SHARES_KV) fill_by_gather(shared.value_tile(state.stage), shared.value_barriers, state, p.common, p.common.values, item.q_tile, tile);
            } else if (threadIdx.x == warp * WARP) {
                load(shared.keys[state.stage], KEY_HEAD / 64, shared.key_barriers, p.keys);
                if (!SHARES_KV) load(shared.value_tile(state.stage), VALUE_HEAD / 64, shared.value_barriers, p.values);
            }
            sync_warp();
        }
    }
    pdl_launch_dependents();
}

#endif
