// Warp-specialized flash attention over an F16 cache, with TMA and wgmma.
//
// One producer warp feeds the multistage pipelines of K and V. Two consumer warpgroups have 64 rows each, with Q in
// registers. They ping-pong: each issues QK of one tile together with PV of the tile before and then yields, so that
// the tensor cores work for one while the other computes its softmax.
//
// With a row list, each stage has a producer warp of its own. It uses TMA for a tile whose rows are consecutive, as those
// of a prompt are, and gathers any other with `cp.async`.
//
// HEAD: the largest head size. STAGES: the stages of each pipeline. ROW_LIST: whether there is one. A mask must come with
// its block map, and a row list with a mask whose map includes it.
#include "arch/hopper.cuh"
#include "ops/attention/mask_map.cuh"
#include "ops/attention/online_softmax.cuh"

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
    // The tiles of this many KV heads are interleaved. It divides the number of KV heads.
    u32 swizzle_heads;

    GYRE_INLINE u32 items() const { return tiles + split_tiles * (splits - 1); }
};

constexpr int PRODUCERS = ROW_LIST ? STAGES : 1, CONSUMERS = 2;
static_assert(PRODUCERS <= WARPGROUP / WARP, "the producer warps are in one warpgroup");
// The three warpgroups start with 168 registers for each thread.
constexpr int PRODUCER_REGISTERS = ROW_LIST ? 56 : 24, CONSUMER_REGISTERS = (3 * 168 - PRODUCER_REGISTERS) / CONSUMERS;
constexpr int ROWS = CONSUMERS * 64;
constexpr int KEYS = MASK_BLOCK_KEYS;
// A TMA box is 128 bytes of each row of a KV tile.
constexpr int BOXES = HEAD / 64;
constexpr int BOX_BYTES = KEYS * 128;
// Named barriers, one of each kind for each consumer.
constexpr int TURN = 1, CLEARED = TURN + CONSUMERS;

using Tile = uint4[BOXES][KEYS][8];

struct Barriers {
    MBarrier full[STAGES];
    MBarrier empty[STAGES];
};

struct Shared {
    Tile keys[STAGES];
    Tile values[STAGES];
    Barriers key_barriers;
    Barriers value_barriers;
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

    GYRE_INLINE KvTileIterator<KEYS> kv_tiles(const AttentionWgmmaParams& p) const {
        const u32 tiles = divide_up(end_of(p.common, ROWS - 1), KEYS), splits = slot < 0 ? 1 : p.splits;
        return KvTileIterator<KEYS>(p.common, p.mask_map, q_tile, tiles * split / splits, tiles * (split + 1) / splits);
    }
};

// The cache row from which TMA can load the keys of `tile`, or -1. Whatever it loads for a key that is not in the list
// is masked. All lanes of a warp must call it together.
GYRE_INLINE int first_row_of(const AttentionParams& p, int sequence, int tile) {
    if (!ROW_LIST) return tile * KEYS;
    const int first = p.listed_row(sequence, tile * KEYS);
    bool is_scattered = false;
#pragma unroll
    for (int i = 0; i < KEYS / WARP; ++i) {
        const int key = i * WARP + threadIdx.x % WARP, row = p.listed_row(sequence, tile * KEYS + key);
        is_scattered |= row >= 0 && row != first + key;
    }
    return __ballot_sync(0xffffffffu, is_scattered) ? -1 : first;
}

// A warp copies the listed rows of `tile` into the layout that TMA would give them, and waits until wgmma can read them.
GYRE_INLINE void gather(Tile& to, const AttentionParams& p, const AttentionTensor& cache, const QueryTile& q_tile, int tile) {
    constexpr int ROW_VECTORS = HEAD / 8;
    const int lane = threadIdx.x % WARP, vector = lane % ROW_VECTORS;
    const u8* const column = cache.head(q_tile.cache_head, q_tile.cache(p)) + min(16 * vector, 2 * cache.width - 16);
#pragma unroll 1
    for (int first = 0; first < KEYS; first += WARP) {
        const int own_row = p.listed_row(q_tile.sequence, tile * KEYS + first + lane);
#pragma unroll 4
        for (int key = lane / ROW_VECTORS; key < WARP; key += WARP / ROW_VECTORS) {
            const int row = __shfl_sync(0xffffffffu, own_row, key);
            const bool exists = row >= 0 && 8 * vector < cache.width;
            ptx::cp_async(&to[vector / 8][first + key][(vector ^ key) & 7], column + i64(max(row, 0)) * int(cache.strides[0]), exists ? 16 : 0);
        }
    }
    ptx::cp_async_commit();
    ptx::cp_async_wait<0>();
    fence_proxy_async();
    __syncwarp();
}

GYRE_INLINE void produce(const AttentionWgmmaParams& p, Shared& shared, u32 warp) {
    PipelineState<STAGES> state;
    pdl_wait();
    for (u32 index = blockIdx.x; index < p.items(); index += gridDim.x) {
        const WorkItem item(p, index);
        const int cache = item.q_tile.cache(p.common);
        KvTileIterator<KEYS> kv_tiles = item.kv_tiles(p);
        for (int tile = kv_tiles.next(); tile >= 0; tile = kv_tiles.next(), state.advance()) {
            if (ROW_LIST && state.stage != warp) continue;
            const int first_row = first_row_of(p.common, item.q_tile.sequence, tile);
            const auto fill_by_gather = [&](Tile& to, Barriers& barriers, const AttentionTensor& from) {
                barriers.empty[state.stage].wait(state.parity ^ 1);
                gather(to, p.common, from, item.q_tile, tile);
                if (threadIdx.x % WARP == 0) barriers.full[state.stage].arrive();
            };
            const auto fill = [&](Tile& to, Barriers& barriers, const TensorMap& map) {
                barriers.empty[state.stage].wait(state.parity ^ 1);
                barriers.full[state.stage].arrive_expecting(sizeof(Tile));
#pragma unroll
                for (int box = 0; box < BOXES; ++box) {
                    tma_load_4d(to[box], map, 128 * box, first_row, item.q_tile.cache_head, cache, barriers.full[state.stage]);
                }
            };
            if (ROW_LIST && first_row < 0) {
                fill_by_gather(shared.keys[state.stage], shared.key_barriers, p.common.keys);
                fill_by_gather(shared.values[state.stage], shared.value_barriers, p.common.values);
            } else if (threadIdx.x == warp * WARP) {
                fill(shared.keys[state.stage], shared.key_barriers, p.keys);
                fill(shared.values[state.stage], shared.value_barriers, p.values);
            }
            __syncwarp();
        }
    }
    pdl_launch_dependents();
}

GYRE_INLINE void issue_qk(float (&scores)[KEYS / 2], const u32 (&queries)[HEAD / 16][4], const Tile& keys, bool has_biases) {
    const u64 operand = smem_descriptor(keys);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < HEAD / 16; ++k) wgmma_f16<false>(scores, queries[k], operand + (k / 4 * BOX_BYTES + k % 4 * 32) / 16, k > 0 || has_biases);
    wgmma_commit();
}

GYRE_INLINE void issue_pv(float (&acc)[HEAD / 2], const u32 (&probs)[KEYS / 16][4], const Tile& values) {
    const u64 operand = transposed_smem_descriptor(values, BOX_BYTES);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < KEYS / 16; ++k) wgmma_f16<true>(acc, probs[k], operand + k * 128, true);
    wgmma_commit();
}

// Initializes two rows' scores to their mask from `key` on, divided by `factors`, by which scores are multiplied later.
GYRE_INLINE void load_mask(float (&scores)[KEYS / 2], const float (&factors)[2], const u16* const (&rows)[2], int key, int positions) {
    u32 pairs[KEYS / 4];
#pragma unroll
    for (int i = 0; i < KEYS / 4; ++i) {
        pairs[i] = i / 2 * 8 < positions - key ? reinterpret_cast<const u32*>(rows[i % 2] + key)[i / 2 * 4] : MASKED_F16 * 0x10001u;
    }
    const float gains[2] = {LOG2_E * ptx::reciprocal(factors[0]), LOG2_E * ptx::reciprocal(factors[1])};
#pragma unroll
    for (int i = 0; i < KEYS / 2; ++i) scores[i] = half_to_float(u16(pairs[i / 2] >> i % 2 * 16)) * gains[i / 2 % 2];
}

// Masks the keys that no row attends to, which include those that are not in the row list, whatever their mask holds.
GYRE_INLINE void mask_hidden_keys(float (&scores)[KEYS / 2], const uint4& visible) {
    const u32 first = threadIdx.x % 4 * 2, words[4] = {visible.x >> first, visible.y >> first, visible.z >> first, visible.w >> first};
#pragma unroll
    for (int i = 0; i < KEYS / 2; ++i) {
        if (!(words[i / 16] >> (i / 4 % 4 * 8 + i % 2) & 1)) scores[i] = minus_infinity();
    }
}

// Neither a mask nor a probability of zero cancels a NaN, so each thread zeroes one row of K and V unless some query
// attends to it.
GYRE_INLINE void zero_masked_keys(Tile& keys, Tile& values, bool is_visible, int consumer) {
    const u32 key = threadIdx.x % WARPGROUP;
    if (!is_visible) {
#pragma unroll
        for (u32 i = 0; i < 8 * BOXES; ++i) keys[i / 8][key][(i ^ key) % 8] = values[i / 8][key][(i ^ key) % 8] = make_uint4(0, 0, 0, 0);
    }
    fence_proxy_async();
    sync_named(CLEARED + consumer, WARPGROUP);
}

GYRE_INLINE void store_rows(const AttentionWgmmaParams& p, const WorkItem& item, int first_row, const float (&acc)[HEAD / 2], const OnlineSoftmax& softmax) {
    const AttentionParams& common = p.common;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
        const int row = first_row + 8 * r;
        const i64 result = item.q_tile.result(common, row), split_row = i64(item.slot) * ROWS + row;
        float2 statistics;
        float factor = softmax.finish(r, common.sinks && item.split == 0 ? common.sinks + item.q_tile.head(common, row) : nullptr, statistics);
        float* to = common.results + result * common.values.width;
        if (item.slot < 0) {
            factor *= normalizer(statistics.y);
        } else {
            to = common.split_acc + (split_row * p.splits + item.split) * common.values.width;
            if (threadIdx.x % 4 == 0) common.statistics[split_row * p.splits + item.split] = statistics;
            if (threadIdx.x % 4 == 0 && item.split == 0) p.targets[split_row] = row < item.q_tile.rows ? result : -1;
        }
        const int columns = row < item.q_tile.rows ? common.values.width : 0;
#pragma unroll
        for (int c = 0; c < HEAD / 8; ++c) {
            const float2 pair = make_float2(acc[4 * c + 2 * r] * factor, acc[4 * c + 2 * r + 1] * factor);
            if (8 * c < columns) reinterpret_cast<float2*>(to)[4 * c + threadIdx.x % 4] = pair;
        }
    }
}

GYRE_INLINE void consume(const AttentionWgmmaParams& p, Shared& shared, int consumer) {
    const AttentionParams& common = p.common;
    const int lane = threadIdx.x % WARP, first_row = (threadIdx.x - WARPGROUP) / WARP * 16 + lane / 4;
    QueryRows<HEAD> f32_queries;
    const auto load_queries = [&](u32 index) {
        const QueryTile q_tile = WorkItem(p, min(index, p.items() - 1)).q_tile;
#pragma unroll
        for (int r = 0; r < 2; ++r) f32_queries.load(r, index < p.items() ? q_tile.query_row(common, first_row + 8 * r) : nullptr, common.queries.width);
    };
    const auto release = [&](Barriers& barriers, u32 stage) {
        if (lane == 0) barriers.empty[stage].arrive();
    };

    // The mask block map kernel lets this one start only once Q is written, so Q can load while that kernel runs.
    if (!common.mask) pdl_wait();
    load_queries(blockIdx.x);
    pdl_wait();
    if (consumer == 1) arrive_named(TURN, CONSUMERS * WARPGROUP);

    PipelineState<STAGES> state;
    for (u32 index = blockIdx.x; index < p.items(); index += gridDim.x) {
        const WorkItem item(p, index);
        KvTileIterator<KEYS> kv_tiles = item.kv_tiles(p);
        int tile = kv_tiles.next();
        const int common_end = item.end_of(common, 0);
        u32 queries[HEAD / 16][4], probs[KEYS / 16][4];
        float factors[2], scores[KEYS / 2] = {}, acc[HEAD / 2] = {};
        f32_queries.downcast<false>(common.scale * LOG2_E, queries, factors);
        OnlineSoftmax softmax;

        // Waits for the tile of K, and returns whether the scores now hold biases.
        const auto prepare = [&] {
            const int key = tile * KEYS + lane % 4 * 2;
            const bool needs_mask = kv_tiles.needs_mask(common, tile), is_boundary = (tile + 1) * KEYS > common_end;
            if (needs_mask) {
                const u32 own_key = threadIdx.x % WARPGROUP;
                const u8* const visible_keys = p.mask_map.visible + i64(MaskMap::first_block(common, item.q_tile) + tile) * (KEYS / 8);
                const u8 visible = visible_keys[own_key / 8];
                load_mask(scores, factors, {item.q_tile.mask_row(common, first_row), item.q_tile.mask_row(common, first_row + 8)}, key, common.positions);
                if (ROW_LIST) mask_hidden_keys(scores, *reinterpret_cast<const uint4*>(visible_keys));
                shared.key_barriers.full[state.stage].wait(state.parity);
                shared.value_barriers.full[state.stage].wait(state.parity);
                zero_masked_keys(shared.keys[state.stage], shared.values[state.stage], visible >> own_key % 8 & 1, consumer);
            } else if (is_boundary) {
                const int ends[2] = {item.end_of(common, first_row) - key, item.end_of(common, first_row + 8) - key};
#pragma unroll
                for (int i = 0; i < KEYS / 2; ++i) scores[i] = i / 4 * 8 + i % 2 < ends[i / 2 % 2] ? 0.0f : minus_infinity();
            }
            shared.key_barriers.full[state.stage].wait(state.parity);
            return needs_mask || is_boundary;
        };

        if (tile >= 0) {
            issue_qk(scores, queries, shared.keys[state.stage], prepare());
            wgmma_wait<0>();
            pin(scores);
            release(shared.key_barriers, state.stage);
            softmax.exponentiate(scores, factors);
            downcast_probs<false>(scores, probs);
#pragma unroll 1
            while ((tile = kv_tiles.next()) >= 0) {
                shared.value_barriers.full[state.stage].wait(state.parity);
                const u32 previous = state.stage;
                state.advance();
                const bool has_biases = prepare();
                sync_named(TURN + consumer, CONSUMERS * WARPGROUP);
                issue_qk(scores, queries, shared.keys[state.stage], has_biases);
                issue_pv(acc, probs, shared.values[previous]);
                arrive_named(TURN + (consumer ^ 1), CONSUMERS * WARPGROUP);
                wgmma_wait<1>();
                pin(scores);
                release(shared.key_barriers, state.stage);
                softmax.exponentiate(scores, factors);
                pin(scores);
                wgmma_wait<0>();
                pin(acc);
                release(shared.value_barriers, previous);
                downcast_probs<false>(scores, probs);
                softmax.rescale(acc);
            }
            shared.value_barriers.full[state.stage].wait(state.parity);
            issue_pv(acc, probs, shared.values[state.stage]);
            load_queries(index + gridDim.x);
            wgmma_wait<0>();
            pin(acc);
            release(shared.value_barriers, state.stage);
            state.advance();
        } else {
            load_queries(index + gridDim.x);
        }
        store_rows(p, item, first_row, acc, softmax);
    }
}

GYRE_KERNEL((1 + CONSUMERS) * WARPGROUP, 1) gyre_attention_wgmma(const __grid_constant__ AttentionWgmmaParams p) {
    Shared& shared = *reinterpret_cast<Shared*>(ptx::dynamic_shared());
    // The shuffle tells the compiler that the role is uniform across the warp.
    const int warp = __shfl_sync(0xffffffffu, threadIdx.x / WARP, 0), role = warp / (WARPGROUP / WARP);
    if (threadIdx.x < STAGES) {
        prefetch_map(p.keys);
        prefetch_map(p.values);
        shared.key_barriers.full[threadIdx.x].init(1);
        shared.value_barriers.full[threadIdx.x].init(1);
        shared.key_barriers.empty[threadIdx.x].init(ROWS / 16);
        shared.value_barriers.empty[threadIdx.x].init(ROWS / 16);
        MBarrier::publish();
    }
    __syncthreads();
    if (role == 0) {
        shrink_registers<PRODUCER_REGISTERS>();
        if (warp < PRODUCERS) produce(p, shared, ROW_LIST ? warp : 0);
    } else {
        grow_registers<CONSUMER_REGISTERS>();
        consume(p, shared, role - 1);
    }
}
