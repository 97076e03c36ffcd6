// Warp-specialized flash attention with TMA and wgmma.
//
// A producer feeds the multistage pipelines of K and V, as wgmma_producer.cuh explains. Two consumer warpgroups each
// issue QK of one tile together with PV of the tile before, and compute the softmax while PV runs.
//
// With heads of up to 256, each consumer has 64 rows of its own, and they ping-pong: one yields the tensor cores to the
// other once it has issued. A wider head's accumulators fill both consumers' registers. So they share 64 rows, and each
// takes half the columns of Q and K and half those of V. They add up their scores through shared memory.
//
// KEY_HEAD, VALUE_HEAD: the largest head sizes. SHARES_KV: whether the values are columns of the keys, as in MLA, so that
// one tile serves both. TILE_KEYS: the keys of a tile. STAGES: the stages of each pipeline. STAGED_TILES: the quantized
// tiles in flight, or 0 for an F16 cache. ROW_LIST: whether there may be one. A mask must come with its block map, and a
// row list with a mask whose map includes it.
#include "ops/attention/fragments.cuh"
#include "ops/attention/wgmma_producer.cuh"

// The three warpgroups start with 168 registers for each thread.
constexpr int PRODUCER_REGISTERS = ROW_LIST ? 56 : 24, CONSUMER_REGISTERS = (3 * 168 - PRODUCER_REGISTERS) / CONSUMERS;
constexpr int SCORES = KEYS / 2, ACCS = VALUE_COLUMNS / 2;
// The compiler hoists the wait for PV above the exponentials, unless the branch in finding the next tile lies between
// them. That is faster for some heads only.
constexpr bool DEFERS_WAIT = VALUE_HEAD == 128 || VALUE_HEAD == 256;
// Named barriers: the first two kinds for each consumer, and the last for each pair of warps that share their rows.
constexpr int TURN = 1, OWN = TURN + CONSUMERS, PAIR = OWN + CONSUMERS;

// A consumer's Q. Its first K subtiles are in shared memory, and the others are A fragments in registers.
struct Queries {
    u32 fragments[QK_SUBTILES][4];

    GYRE_INLINE void store(Shared& shared, int consumer) const {
        if constexpr (SHARED_SUBTILES > 0) {
            const u32 lane = threadIdx.x % WARP, row = threadIdx.x % WARPGROUP / WARP * 16 + lane / 4;
#pragma unroll
            for (int i = 0; i < 4 * SHARED_SUBTILES; ++i) {
                uint4& vector = shared.queries(consumer)[i / 16][row + i % 2 * 8][(i / 2 ^ row) % 8];
                reinterpret_cast<u32*>(&vector)[lane % 4] = fragments[i / 4][i % 4];
            }
            fence_proxy_async();
            sync_named(OWN + consumer, WARPGROUP);
        }
    }
};

template <int Scores>
GYRE_INLINE void issue_qk(float (&scores)[Scores], const Queries& queries, Shared& shared, u32 stage, int consumer, bool has_biases) {
    const u64 keys = smem_descriptor(shared.keys[stage]) + (PARTS > 1 ? consumer * (128 / PARTS / 16) : 0);
    const u64 shared_queries = smem_descriptor(shared.queries(consumer));
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < QK_SUBTILES; ++k) {
        const int column = head_column<PARTS>(16 * k);
        const u64 operand = keys + (column / 64 * BOX_BYTES + column % 64 * 2) / 16;
        if constexpr (SHARED_SUBTILES > 0 && Scores > 0) {
            if (k < SHARED_SUBTILES) wgmma_f16(scores, shared_queries + (k / 4 * sizeof(QueryBox) + k % 4 * 32) / 16, operand, k > 0 || has_biases);
        }
        if (k >= SHARED_SUBTILES) wgmma_f16<false>(scores, queries.fragments[k], operand, k > 0 || has_biases);
    }
    wgmma_commit();
}

GYRE_INLINE void issue_pv(float (&acc)[ACCS], const u32 (&probs)[KEYS / 16][4], const Box* values) {
    const u64 operand = transposed_smem_descriptor(values, BOX_BYTES);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < KEYS / 16; ++k) wgmma_f16<true>(acc, probs[k], operand + k * 128, true);
    wgmma_commit();
}

// Applies `factors` to the scores, and adds those of the other consumer. Both get the same bits. A thread next writes the
// buffer that it has just read, so one barrier is enough.
GYRE_INLINE void add_partial_scores(float (&scores)[SCORES], const float (&factors)[2], PartialScores* partials, u32& buffer) {
    const u32 thread = threadIdx.x % WARPGROUP;
#pragma unroll
    for (int i = 0; i < SCORES; ++i) scores[i] *= factors[i / 2 % 2];
#pragma unroll
    for (int i = 0; i < SCORES / 4; ++i) partials[buffer][i][thread] = make_float4(scores[4 * i], scores[4 * i + 1], scores[4 * i + 2], scores[4 * i + 3]);
    sync_named(PAIR + thread / WARP, CONSUMERS * WARP);
    buffer ^= 1;
#pragma unroll
    for (int i = 0; i < SCORES / 4; ++i) {
        const float4 other = partials[buffer][i][thread];
        scores[4 * i] += other.x, scores[4 * i + 1] += other.y, scores[4 * i + 2] += other.z, scores[4 * i + 3] += other.w;
    }
}

// Initializes two rows' scores to their mask from `key` on, divided by `factors`, by which scores are multiplied later.
GYRE_INLINE void load_mask(float (&scores)[SCORES], const float (&factors)[2], const u16* const (&rows)[2], int key, int positions) {
    u32 pairs[KEYS / 4];
#pragma unroll
    for (int i = 0; i < KEYS / 4; ++i) {
        pairs[i] = i / 2 * 8 < positions - key ? reinterpret_cast<const u32*>(rows[i % 2] + key)[i / 2 * 4] : MASKED_F16 * 0x10001u;
    }
    const float gains[2] = {LOG2_E * fast_reciprocal(factors[0]), LOG2_E * fast_reciprocal(factors[1])};
#pragma unroll
    for (int i = 0; i < SCORES; ++i) scores[i] = half_to_float(u16(pairs[i / 2] >> i % 2 * 16)) * gains[i / 2 % 2];
}

// A bit for each key of a tile.
struct alignas(KEYS / 8) KeyBits {
    u32 words[KEYS / 32];
};

// Masks the keys that no row attends to, which include those that are not in the row list, whatever their mask holds.
GYRE_INLINE void mask_hidden_keys(float (&scores)[SCORES], const KeyBits visible) {
    const u32 first = threadIdx.x % 4 * 2;
#pragma unroll
    for (int i = 0; i < SCORES; ++i) {
        if (!(visible.words[i / 16] >> first >> (i / 4 % 4 * 8 + i % 2) & 1)) scores[i] = minus_infinity();
    }
}

// Neither a mask nor a probability of zero cancels a NaN, so the row of a key that no query attends to is zeroed. Thread t
// of a consumer has key t % KEYS.
template <int Boxes>
GYRE_INLINE void zero_row(Box (&tile)[Boxes]) {
    const u32 key = threadIdx.x % KEYS;
#pragma unroll 1
    for (u32 box = threadIdx.x % WARPGROUP / KEYS; box < Boxes; box += WARPGROUP / KEYS) {
#pragma unroll
        for (u32 i = 0; i < 8; ++i) tile[box][key][(i ^ key) % 8] = make_uint4(0, 0, 0, 0);
    }
}

GYRE_INLINE void store_rows(const AttentionWgmmaParams& p, const WorkItem& item, int first_row, int first_column, const float (&acc)[ACCS], const OnlineSoftmax& softmax) {
    const AttentionParams& common = p.common;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
        const int row = first_row + 8 * r;
        const i64 result = item.q_tile.result(common, row), split_row = i64(item.slot) * p.slot_rows + row;
        float2 statistics;
        float factor = softmax.finish(r, common.sinks && item.split == 0 ? common.sinks + item.q_tile.head(common, row) : nullptr, statistics);
        float* to = common.results + result * common.values.width;
        if (item.slot < 0) {
            factor *= normalizer(statistics.y);
        } else {
            to = common.split_acc + (split_row * p.splits + item.split) * common.values.width;
            const bool is_first = threadIdx.x % 4 == 0 && first_column == 0 && row < p.slot_rows;
            if (is_first) common.statistics[split_row * p.splits + item.split] = statistics;
            if (is_first && item.split == 0) p.targets[split_row] = row < item.q_tile.rows ? result : -1;
        }
        const int columns = row < item.q_tile.rows ? common.values.width - first_column : 0;
#pragma unroll
        for (int c = 0; c < VALUE_COLUMNS / 8; ++c) {
            const float2 pair = make_float2(acc[4 * c + 2 * r] * factor, acc[4 * c + 2 * r + 1] * factor);
            if (8 * c < columns) reinterpret_cast<float2*>(to + first_column)[4 * c + threadIdx.x % 4] = pair;
        }
    }
}

GYRE_INLINE void consume(const AttentionWgmmaParams& p, Shared& shared, int consumer) {
    const AttentionParams& common = p.common;
    const int lane = threadIdx.x % WARP, first_row = (threadIdx.x - WARPGROUP) / WARP * 16 % ROWS + lane / 4, part = PARTS > 1 ? consumer : 0;
    QueryRows<KEY_HEAD / PARTS, PARTS> f32_queries;
    const auto load_queries = [&](u32 index) {
        const QueryTile q_tile = WorkItem(p, min(index, p.items() - 1)).q_tile;
#pragma unroll
        for (int r = 0; r < 2; ++r) {
            const bool exists = index < p.items() && (IS_PERSISTENT || first_row + 8 * r < q_tile.rows);
            f32_queries.load(r, exists ? q_tile.query_row(common, first_row + 8 * r) : nullptr, common.queries.width, part);
        }
    };
    const auto release = [&](Barriers& barriers, u32 stage) {
        if (lane == 0) barriers.empty[stage].arrive();
    };
    const auto values_of = [&](u32 stage) { return shared.value_tile(stage) + (SHARES_KV ? p.value_column / 64 : 0) + part * (VALUE_COLUMNS / 64); };

    // The mask block map kernel lets this one start only once Q is written, so Q can load while that kernel runs.
    if (!common.mask) pdl_wait();
    load_queries(blockIdx.x);
    pdl_wait();
    if (PARTS == 1 && consumer == 1) arrive_named(TURN, CONSUMERS * WARPGROUP);

    PipelineState<STAGES> state;
    u32 score_buffer = consumer;
    for (u32 index = blockIdx.x; index < p.items(); index = next_item(index)) {
        const WorkItem item(p, index);
        KvTileIterator<KEYS> kv_tiles = item.kv_tiles(p);
        int tile = kv_tiles.next();
        const int common_end = item.end_of(common, 0);
        Queries queries;
        float factors[2];
        f32_queries.downcast<false>(common.scale * LOG2_E, queries.fragments, factors);
        queries.store(shared, consumer);
        u32 probs[KEYS / 16][4];
        float scores[SCORES] = {}, acc[ACCS] = {};
        OnlineSoftmax softmax;

        // Waits for the tile of K, and returns whether the scores now hold biases.
        const auto prepare = [&] {
            const int key = tile * KEYS + lane % 4 * 2;
            const bool needs_mask = kv_tiles.needs_mask(common, tile), is_boundary = (tile + 1) * KEYS > common_end;
            if (needs_mask) {
                const u32 own_key = threadIdx.x % KEYS;
                const u8* const visible_keys = p.mask_map.visible + i64(MaskMap::first_block(common, item.q_tile)) * (MASK_BLOCK_KEYS / 8) + tile * (KEYS / 8);
                const u8 visible = visible_keys[own_key / 8];
                load_mask(scores, factors, {item.q_tile.mask_row(common, first_row), item.q_tile.mask_row(common, first_row + 8)}, key, common.positions);
                if (ROW_LIST) mask_hidden_keys(scores, *reinterpret_cast<const KeyBits*>(visible_keys));
                shared.key_barriers.full[state.stage].wait(state.parity);
                if (!SHARES_KV) shared.value_barriers.full[state.stage].wait(state.parity);
                if (!(visible >> own_key % 8 & 1)) {
                    zero_row(shared.keys[state.stage]);
                    if (!SHARES_KV) zero_row(shared.value_tile(state.stage));
                }
                fence_proxy_async();
                sync_named(OWN + consumer, WARPGROUP);
            } else if (is_boundary) {
                const int ends[2] = {item.end_of(common, first_row) - key, item.end_of(common, first_row + 8) - key};
#pragma unroll
                for (int i = 0; i < SCORES; ++i) scores[i] = i / 4 * 8 + i % 2 < ends[i / 2 % 2] ? 0.0f : minus_infinity();
            }
            shared.key_barriers.full[state.stage].wait(state.parity);
            return (needs_mask || is_boundary) && part == 0;
        };
        // Once QK is complete, turns the scores into probabilities. A shared tile is released only after PV.
        const auto exponentiate = [&] {
            pin(scores);
            if (!SHARES_KV) release(shared.key_barriers, state.stage);
            if (PARTS == 1) return softmax.exponentiate(scores, factors);
            add_partial_scores(scores, factors, shared.partial_scores(), score_buffer);
            softmax.exponentiate(scores, {1.0f, 1.0f});
        };
        const auto await_values = [&] {
            if (!SHARES_KV) shared.value_barriers.full[state.stage].wait(state.parity);
        };
        Barriers& value_barriers = SHARES_KV ? shared.key_barriers : shared.value_barriers;

        if (tile >= 0) {
            issue_qk(scores, queries, shared, state.stage, consumer, prepare());
            wgmma_wait<0>();
            exponentiate();
            downcast_probs<false>(scores, probs);
            tile = kv_tiles.next();
#pragma unroll 1
            while (tile >= 0) {
                await_values();
                const u32 previous = state.stage;
                state.advance();
                const bool has_biases = prepare();
                if (PARTS == 1) sync_named(TURN + consumer, CONSUMERS * WARPGROUP);
                issue_qk(scores, queries, shared, state.stage, consumer, has_biases);
                issue_pv(acc, probs, values_of(previous));
                if (PARTS == 1) arrive_named(TURN + (consumer ^ 1), CONSUMERS * WARPGROUP);
                wgmma_wait<1>();
                exponentiate();
                pin(scores);
                if (DEFERS_WAIT) tile = kv_tiles.next();
                wgmma_wait<0>();
                pin(acc);
                release(value_barriers, previous);
                downcast_probs<false>(scores, probs);
                softmax.rescale(acc);
                if (!DEFERS_WAIT) tile = kv_tiles.next();
            }
            await_values();
            issue_pv(acc, probs, values_of(state.stage));
            if (IS_PERSISTENT) load_queries(index + gridDim.x);
            wgmma_wait<0>();
            pin(acc);
            release(value_barriers, state.stage);
            state.advance();
        } else if (IS_PERSISTENT) {
            load_queries(index + gridDim.x);
        }
        store_rows(p, item, first_row, part * VALUE_COLUMNS, acc, softmax);
    }
}

GYRE_KERNEL((1 + CONSUMERS) * WARPGROUP, 1) gyre_attention_wgmma(const __grid_constant__ AttentionWgmmaParams p) {
    Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
    // The shuffle tells the compiler that the role is uniform across the warp.
    const int warp = shuffle(threadIdx.x / WARP, 0), role = warp / (WARPGROUP / WARP);
    if (threadIdx.x < STAGES) {
        if (!STAGED_TILES) prefetch_map(p.keys), prefetch_map(p.values);
        shared.key_barriers.init(threadIdx.x);
        shared.value_barriers.init(threadIdx.x);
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
