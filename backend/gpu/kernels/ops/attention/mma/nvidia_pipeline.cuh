// KV tiles on their way to `ldmatrix`, through stages in shared memory.
#pragma once
#include "ops/attention/cache_rows.cuh"
#include "ops/attention/mma/tiling.cuh"

GYRE_INLINE bool is_staged(const AttentionTensor& cache) { return ANY_TYPES && GYRE_CP_ASYNC && is_quantized(cache); }

// Rows are swizzled, so that the same vector of eight consecutive rows covers all the banks.
template <int Width>
struct CacheRows {
    static constexpr int VECTORS = Width / 8;
    uint4 vectors[WARP_KEYS * VECTORS];
    static_assert(sizeof(StagedRow<Width>) <= 16 * VECTORS, "a stage can hold quantized rows");

    // The vector at `key + more_keys`, `vector + more_vectors`. The constant terms share none of their low three bits with
    // the others, and passing them separately leaves a lane few addresses to compute.
    GYRE_INLINE uint4* at(u32 key, u32 vector, u32 more_keys, u32 more_vectors) {
        const u32 own = (key * VECTORS + (vector ^ (key & 7))) * 16 ^ ((more_vectors ^ more_keys) & 7) * 16;
        return reinterpret_cast<uint4*>(reinterpret_cast<u8*>(vectors) + own) + more_keys * VECTORS + (more_vectors & ~7);
    }

    GYRE_INLINE StagedRow<Width>* staged() { return reinterpret_cast<StagedRow<Width>*>(vectors); }
};

// A group's pipeline for the keys or for the values. For a quantized cache, the first stage holds the current tile as F16,
// and the others are the staging buffers of the tiles in flight.
template <int Width>
struct Stages {
    CacheRows<Width> stages[STAGES];

    // For the tile that is `number`-th in the pipeline.
    GYRE_INLINE CacheRows<Width>& ready(const AttentionTensor& cache, u32 number) { return stages[is_staged(cache) ? 0 : number % STAGES]; }
    GYRE_INLINE StagedRow<Width>* staged(u32 number) { return stages[1 + number % max(STAGES - 1, 1)].staged(); }

    // `own_row` is the cache row of key `lane % WARP_KEYS`, or negative.
    GYRE_INLINE void fetch(const AttentionTensor& cache, const u8* head, int own_row, u32 number) {
        constexpr int KEY_LANES = GROUP / WARP_KEYS > 8 ? GROUP / WARP_KEYS : 8, KEYS_AT_ONCE = GROUP / KEY_LANES;
        const u32 lane = threadIdx.x % KEY_LANES, key = threadIdx.x % GROUP / KEY_LANES;
        if (is_staged(cache)) return stage_rows<GROUP, (GROUP == WARP ? 4 : KEY_LANES), WARP_KEYS>(staged(number), cache, head, own_row, threadIdx.x % GROUP);
#pragma unroll
        for (int more_keys = 0; more_keys < WARP_KEYS; more_keys += KEYS_AT_ONCE) {
            const int row = shuffle_xor(own_row, threadIdx.x % WARP ^ key ^ more_keys);
            const auto at = [&](int more) { return stages[number % STAGES].at(key, lane, more_keys, more); };
            copy_row<KEY_LANES, Width / 8, true>(at, head + i64(max(row, 0)) * int(cache.strides[0]), row >= 0 ? cache.row_bytes : 0, lane);
        }
    }

    // Does what is left before the tile can be multiplied. Without `cp.async`, that is all its loading.
    GYRE_INLINE void prepare(const AttentionTensor& cache, const u8* head, int own_row, u32 number) {
        if (!ANY_TYPES || !is_quantized(cache)) return GYRE_CP_ASYNC ? void() : fetch(cache, head, own_row, number);
        const u32 key = threadIdx.x % WARP_KEYS;
        const u8* const row = GYRE_CP_ASYNC ? staged(number)[key].bytes() : head + i64(own_row) * int(cache.strides[0]);
        const u32 present = (GYRE_CP_ASYNC ? Width : own_row >= 0 ? cache.width : 0) / SUB_BLOCK;
        const auto at = [&](u32 vector, int more) { return stages[0].at(key, vector, 0, more); };
        dequantize_rows<GROUP, WARP_KEYS, Width>(cache.values.format, threadIdx.x % GROUP, row, present, at);
    }
};

struct Pipeline {
    Stages<KEY_HEAD> keys;
#if SHARES_KV
    GYRE_INLINE Stages<KEY_HEAD>& values() { return keys; }
#else
    Stages<VALUE_HEAD> own_values;
    GYRE_INLINE Stages<VALUE_HEAD>& values() { return own_values; }
#endif

    GYRE_INLINE CacheRows<KEY_HEAD>& key_tile(const AttentionParams& p, u32 number) { return keys.ready(p.keys, number); }
    GYRE_INLINE auto& value_tile(const AttentionParams& p, u32 number) { return values().ready(p.values, number); }
};

// The way of one KV head into a pipeline.
struct KvSource {
    const u8* keys;
    const u8* values;

    // Starts to load the tile that is `number`-th in the pipeline.
    GYRE_INLINE void fetch(const AttentionParams& p, Pipeline& pipeline, const KvTile& kv_tile, u32 number) const {
#if GYRE_CP_ASYNC
        if (kv_tile.first_key >= 0) {
            pipeline.keys.fetch(p.keys, keys, kv_tile.own_row, number);
            if (!SHARES_KV) pipeline.values().fetch(p.values, values, kv_tile.own_row, number);
        }
        ptx::cp_async_commit();
#endif
    }

    GYRE_INLINE void prepare(const AttentionParams& p, Pipeline& pipeline, const KvTile& kv_tile, u32 number) const {
        if (GYRE_CP_ASYNC && !is_staged(p.keys) && !is_staged(p.values)) return;
        pipeline.keys.prepare(p.keys, keys, kv_tile.own_row, number);
        if (!SHARES_KV) pipeline.values().prepare(p.values, values, kv_tile.own_row, number);
        sync_group();
    }
};
