// Flash attention by warp-level MMA, over any cache but F32, with every option of the op.
//
// A CTA takes a query tile through its split of the keys. For prefill, each warp has its own rows and all share the
// keys. For decode, the warps share the rows, and groups of them stream their own keys. A head of over 128 is divided
// among several warps: each multiplies its own columns of Q and K, they add up their scores through shared memory, and
// each accumulates its own columns of the output. The grid's axes are the query tiles and the KV splits. With clusters, a
// tile's splits may form one, and merge through distributed shared memory.
//
// KEY_HEAD, VALUE_HEAD: the largest head sizes. SHARES_KV: whether the values are columns of the keys, as in MLA, so that
// one tile serves both. ANY_TYPES: whether keys and values may be other than F16. ROW_WARPS, KEY_WARPS: one of them is 1.
// WARP_KEYS: a warp's keys in a tile. STAGES: the stages of the KV pipeline, which is 1 without `cp.async`.
// WARP_ROWS, on AMD only: a warp's rows.
//
// The headers in mma/ load the tiles and multiply them, by mma.sync, on AMD's matrix cores, or without those by `dot2`.
#define GYRE_SHUFFLES_BY_DPP
#include "ops/attention/mask_map.cuh"
#if !GYRE_HIP
#include "ops/attention/mma/nvidia_matmuls.cuh"
#elif GYRE_MMA
#include "ops/attention/mma/amd_matmuls.cuh"
#else
#include "ops/attention/mma/dot2_matmuls.cuh"
#endif
#if GYRE_CLUSTERS
#include "arch/hopper.cuh"
#endif

struct AttentionMmaParams {
    AttentionParams common;
    MaskMap mask_map;
    int is_cluster;
    // With SHARES_KV, the column of the keys at which the values start. It is a multiple of 64.
    int value_column;
};

// It follows the pipelines in shared memory, if a head is divided.
using PartialScores = float4[THREADS / LANES][SCORES / 4][LANES];

// Reuses the pipelines' shared memory after the mainloop. The padding puts the rows in different banks.
struct WarpPartials {
    float4 acc[KEY_WARPS][ROWS][VALUE_HEAD / 4 + 2];
    float2 statistics[KEY_WARPS][ROWS];
    float2 merged_statistics[ROWS];
};

// Loads a group's part of each KV tile. It reads the page table one tile ahead.
struct KvLoader {
    KvTileIterator<TILE_KEYS> kv_tiles;
    KvSource source;
    int sequence;
    int start;
    int end;
    KvTile upcoming;
    int page;

    GYRE_INLINE int own_key() const { return upcoming.first_key + threadIdx.x % WARP_KEYS; }
    GYRE_INLINE bool is_in_range() const { return own_key() >= start && own_key() < end; }

    // Negative if the lane's key is not in the cache.
    GYRE_INLINE int cache_row(const AttentionParams& p) const { return p.page_table ? p.row_in_page(page, own_key()) : is_in_range() ? own_key() : -1; }

    GYRE_INLINE void look_ahead(const AttentionParams& p) {
        const int tile = kv_tiles.next();
        upcoming = {tile * TILE_KEYS + int(wave_uniform(threadIdx.x / GROUP)) * WARP_KEYS, kv_tiles.needs_mask(p, tile), 0, 0};
        page = p.page_table && is_in_range() ? p.page_at(sequence, own_key()) : -1;
    }

    GYRE_INLINE KvTile fetch(const AttentionParams& p, Pipeline& pipeline, u32 number) {
        const int own_row = cache_row(p);
        const KvTile kv_tile{upcoming.first_key, upcoming.needs_mask, wave_uniform(ballot(own_row >= 0)), own_row};
        source.fetch(p, pipeline, kv_tile, number);
        look_ahead(p);
        return kv_tile;
    }
};

// One of a lane's rows.
struct Row {
    const u16* mask;
    KeyRange key_range;
    // Times log2(e).
    float slope;
};

using Rows = Row[Layout::LANE_ROWS];

// The mask's values for a lane's scores. AMD's cards load several at once from any address, and keep them in pairs.
constexpr int MASKS_PER_WORD = GYRE_HIP ? 2 : 1, MASK_WORDS = SCORES / MASKS_PER_WORD;
constexpr u32 MASKED_WORD = MASKED_F16 * (MASKS_PER_WORD == 2 ? 0x10001u : 1u);
using MaskValues = u32[MASK_WORDS];

// Those past the last position are arbitrary.
GYRE_INLINE void load_mask(const AttentionParams& p, const KvTile& kv_tile, const Rows& rows, MaskValues& words) {
    if (!kv_tile.needs_mask) return;
    const int key = kv_tile.first_key + int(Layout::first_column(late_thread() % LANES));
#if !GYRE_HIP
#pragma unroll
    for (int i = 0; i < SCORES; ++i) {
        // Spelled out, because with calls here the compiler reloads `positions` for every value.
        const int column = i / Layout::ACCS * Layout::N + i % Layout::LANE_COLUMNS, r = i / Layout::LANE_COLUMNS % Layout::LANE_ROWS;
        if (column < p.positions - key) words[i] = (rows[r].mask + key)[column];
    }
#else
    if (kv_tile.first_key + WARP_KEYS <= p.positions) {
#pragma unroll
        for (int i = 0; i < SCORES; i += Layout::ADJACENT_COLUMNS) {
            __builtin_memcpy(words + i / 2, in_global(rows[Layout::row_of(i)].mask) + key + acc_column(i), 2 * Layout::ADJACENT_COLUMNS);
        }
    } else {
        const auto value = [&](int i) { return u32(in_global(rows[Layout::row_of(i)].mask)[min(key + acc_column(i), p.positions - 1)]); };
#pragma unroll
        for (int i = 0; i < MASK_WORDS; ++i) words[i] = pinned(value(2 * i) | value(2 * i + 1) << 16);
    }
#endif
}

// Applies the soft cap, the mask and ALiBi to the scores.
GYRE_INLINE void add_biases(const AttentionParams& p, const KvTile& kv_tile, const Rows& rows, const MaskValues& mask_values, float (&scores)[SCORES],
                            SeenKeys& seen) {
    const int own = Layout::first_column(late_thread() % LANES);
    if (p.softcap != 0.0f) {
#pragma unroll
        for (int i = 0; i < SCORES; ++i) {
            scores[i] = pinned(p.softcap * LOG2_E * fmaf(-2.0f, fast_reciprocal(power_of_two(2.0f * scores[i]) + 1.0f), 1.0f));
        }
    }
    u32 visible = 0;
#pragma unroll
    for (int i = 0; i < SCORES; ++i) {
        const Row& row = rows[Layout::row_of(i)];
        const int offset = acc_column(i), key = kv_tile.first_key + own + offset;
        const u32 mask_value = !kv_tile.needs_mask ? 0 : MASKS_PER_WORD == 2 ? u16(mask_values[i / 2] >> i % 2 * 16) : mask_values[i];
        const bool is_visible = (kv_tile.present >> own >> offset & 1) & (key >= row.key_range.start) & (key < row.key_range.end) & (mask_value != MASKED_F16);
#if GYRE_HIP
        // Pinning keeps AMD's compiler from branching for each score, and from working on all of them at once.
        const float distance = pinned(fabsf(float(row.key_range.position - key)));
        const float biased = pinned(fmaf(p.mask ? half_to_float(u16(mask_value)) : -distance, row.slope, scores[i]));
        scores[i] = pinned(is_visible ? biased : minus_infinity());
#else
        const float bias = p.mask ? half_to_float(u16(mask_value)) : -fabsf(float(row.key_range.position - key));
        scores[i] = is_visible ? fmaf(bias, row.slope, scores[i]) : minus_infinity();
#endif
        visible |= u32(is_visible) << SeenKeys::bit(i);
        pin_register(visible);
    }
    seen.gather(visible);
}

// Adds up the scores of the warps that share a head. They all get the same bits.
GYRE_INLINE void add_partial_scores(float (&scores)[SCORES], PartialScores& partials) {
    const u32 lane = threadIdx.x % LANES, warp = threadIdx.x / LANES, first = warp - column_warp();
#pragma unroll
    for (int i = 0; i < SCORES / 4; ++i) partials[warp][i][lane] = make_float4(scores[4 * i], scores[4 * i + 1], scores[4 * i + 2], scores[4 * i + 3]);
    sync_shared();
#pragma unroll
    for (int i = 0; i < SCORES / 4; ++i) {
        float4 sum = partials[first][i][lane];
#pragma unroll
        for (int other = 1; other < COLUMN_WARPS; ++other) sum = scale_add(1.0f, partials[first + other][i][lane], sum);
        scores[4 * i] = sum.x, scores[4 * i + 1] = sum.y, scores[4 * i + 2] = sum.z, scores[4 * i + 3] = sum.w;
    }
}

// Writes four columns of a row: its outputs, or with `splits` above 1 this CTA's partial.
GYRE_INLINE void store_vector(const AttentionParams& p, const QueryTile& q_tile, int row, int vector, const Partial& part, u32 splits) {
    if (4 * vector >= p.values.width) return;
    const i64 index = q_tile.result(p, row) * splits + (splits > 1 ? blockIdx.y : 0);
    if (splits > 1 && vector == 0) p.statistics[index] = part.statistics;
    const float factor = splits > 1 ? 1.0f : normalizer(part.statistics.y);
    reinterpret_cast<float4*>((splits > 1 ? p.split_acc : p.results) + index * p.values.width)[vector] = part.scaled(factor);
}

// Merges the warps' partials, and then those of the CTAs in a cluster.
GYRE_INLINE void merge_partials(const AttentionMmaParams& params, const QueryTile& q_tile, WarpPartials& partials) {
    constexpr u32 ROW_VECTORS = VALUE_HEAD / 4;
    const u32 count = q_tile.rows * ROW_VECTORS;
#pragma unroll 1
    for (u32 i = threadIdx.x; KEY_WARPS > 1 && i < count; i += THREADS) {
        const u32 row = i / ROW_VECTORS, vector = i % ROW_VECTORS;
        Partial parts[KEY_WARPS];
#pragma unroll
        for (int warp = 0; warp < KEY_WARPS; ++warp) parts[warp] = {partials.acc[warp][row][vector], partials.statistics[warp][row]};
        const Partial merged = Partial::merge(parts);
        if (params.is_cluster) {
            partials.acc[0][row][vector] = merged.acc;
            if (vector == 0) partials.merged_statistics[row] = merged.statistics;
        } else {
            store_vector(params.common, q_tile, row, vector, merged, gridDim.y);
        }
    }
#if GYRE_CLUSTERS
    constexpr u32 MAX_CLUSTER = 8;
    if (!params.is_cluster) return;
    const float2* const statistics = KEY_WARPS > 1 ? partials.merged_statistics : partials.statistics[0];
    hopper::sync_cluster();
#pragma unroll 1
    for (u32 i = (threadIdx.x / WARP * gridDim.y + blockIdx.y) * WARP + threadIdx.x % WARP; i < count; i += gridDim.y * THREADS) {
        const u32 row = i / ROW_VECTORS, vector = i % ROW_VECTORS;
        Partial parts[MAX_CLUSTER];
#pragma unroll
        for (u32 rank = 0; rank < MAX_CLUSTER; ++rank) {
            parts[rank] = Partial::none();
            if (rank < gridDim.y) parts[rank] = {hopper::in_block(rank, partials.acc[0][row][vector]), hopper::in_block(rank, statistics[row])};
        }
        store_vector(params.common, q_tile, row, vector, Partial::merge(parts), 1);
    }
    // No CTA may exit while another reads its shared memory.
    hopper::meet_cluster();
#endif
}

GYRE_SCALING_KERNEL(THREADS, THREADS > 128 ? 1 : 2) gyre_attention_mma(const AttentionMmaParams params) {
    const AttentionParams& p = params.common;
    const u32 lane = threadIdx.x % LANES, key_warp = wave_uniform(threadIdx.x / GROUP);
    const int warp_row = wave_uniform(threadIdx.x / (COLUMN_WARPS * LANES)) % ROW_WARPS * Layout::M, first_row = warp_row + Layout::first_row(lane);
    Pipeline* const pipelines = reinterpret_cast<Pipeline*>(dynamic_shared());
    Pipeline& pipeline = pipelines[key_warp];
    const QueryTile q_tile(p, blockIdx.x / p.row_tiles, blockIdx.x % p.row_tiles, ROWS);
    // A warp without rows only helps to load.
    const bool has_rows = ROW_WARPS == 1 || warp_row < q_tile.rows;

    // Under PDL, this address arithmetic overlaps the previous kernel, which matters for decode latency.
    if (p.key_counts || params.mask_map.kinds || (p.page_table && !p.is_table_ready)) pdl_wait();
    const int key_count = p.key_count(q_tile.sequence);
    const KeyRange first = p.key_range(key_count, q_tile.query(p, 0)), last = p.key_range(key_count, q_tile.query(p, ROWS - 1));
    const u32 first_tile = first.start / TILE_KEYS, tiles = max(0, divide_up(last.end, TILE_KEYS) - int(first_tile));
    const auto split_start = [&](u32 split) { return first_tile + tiles / gridDim.y * split + min(split, tiles % gridDim.y); };
    KvLoader loader{KvTileIterator<TILE_KEYS>(p, params.mask_map, q_tile, split_start(blockIdx.y), split_start(blockIdx.y + 1)),
                    {p.keys.head(q_tile.cache_head, q_tile.cache(p)), p.values.head(q_tile.cache_head, q_tile.cache(p))}, q_tile.sequence, first.start, last.end};
    loader.look_ahead(p);
    Rows rows;
    const u8* query_rows[Layout::LANE_ROWS];
#pragma unroll
    for (int r = 0; r < Layout::LANE_ROWS; ++r) {
        const int row = first_row + Layout::row_offset(r);
        const float slope = p.log_slope != 0.0f ? p.slope(q_tile.head(p, row)) : p.mask ? 1.0f : 0.0f;
        rows[r] = {q_tile.mask_row(p, row), p.key_range(key_count, q_tile.query(p, row)), slope * LOG2_E};
        query_rows[r] = row < q_tile.rows ? q_tile.query_row(p, row) : nullptr;
    }
    if (ROW_WARPS <= 2 && q_tile.row_tile == 0 && threadIdx.x % GROUP < (SHARES_KV ? 1 : 2) * WARP_KEYS && loader.cache_row(p) >= 0) {
        const bool is_key = threadIdx.x % GROUP < WARP_KEYS;
        const AttentionTensor& cache = is_key ? p.keys : p.values;
        prefetch((is_key ? loader.source.keys : loader.source.values) + loader.cache_row(p) * cache.strides[0], cache.row_bytes);
    }
    begin_kernel();

    FloatQueries f32_queries;
#pragma unroll
    for (int r = 0; r < Layout::LANE_ROWS; ++r) f32_queries.load(r, query_rows[r], p.queries.width, column_warp());
    constexpr int AHEAD = STAGES > 1 ? STAGES - 1 : 1;
    KvTile in_flight[AHEAD];
#pragma unroll
    for (int i = 0; i < AHEAD; ++i) in_flight[i] = loader.fetch(p, pipeline, i);
    // These are loaded one tile ahead, and are unused for a tile that needs no mask.
    MaskValues mask_values = {};
    load_mask(p, in_flight[0], rows, mask_values);
    Queries queries;
    float factors[Layout::LANE_ROWS], ones[Layout::LANE_ROWS], acc[ACCS] = {};
#pragma unroll
    for (float& one : ones) one = 1.0f;
    if (is_bfloat(p.keys)) f32_queries.downcast<MAY_BE_BFLOAT>(p.scale * LOG2_E, queries, factors);
    else f32_queries.downcast<false>(p.scale * LOG2_E, queries, factors);
    const bool has_score_mods = p.softcap != 0.0f || (!p.mask && p.log_slope != 0.0f);

    OnlineSoftmax softmax;
#pragma unroll 1
    for (u32 number = 0; in_flight[0].first_key >= 0; ++number) {
#if GYRE_CP_ASYNC
        ptx::cp_async_wait<AHEAD - 1>();
#endif
        // This tile has now arrived, and the whole group is done with the one before.
        sync_group();
        const KvTile kv_tile = in_flight[0];
        loader.source.prepare(p, pipeline, kv_tile, number);
#if GYRE_HIP
        // Loads end in order, so a later wait for these would be one for the next tile too.
#pragma unroll
        for (u32& word : mask_values) pin_register(word);
#endif
#pragma unroll
        for (int i = 0; i < AHEAD - 1; ++i) in_flight[i] = in_flight[i + 1];
        in_flight[AHEAD - 1] = loader.fetch(p, pipeline, number + AHEAD);

        float scores[SCORES] = {};
        if (has_rows) {
            if (is_bfloat(p.keys)) accumulate_qk<MAY_BE_BFLOAT>(scores, queries, pipeline.key_tile(p, number));
            GYRE_ELSE(is_bfloat(p.keys)) accumulate_qk<false>(scores, queries, pipeline.key_tile(p, number));
        }
#pragma unroll
        for (int i = 0; i < SCORES; ++i) scores[i] *= factors[Layout::row_of(i)];
        if constexpr (COLUMN_WARPS > 1) add_partial_scores(scores, *reinterpret_cast<PartialScores*>(pipelines + KEY_WARPS));
        if (!has_rows) continue;
        SeenKeys seen;
        // Decode has no mask block map, and most of its tiles are all zero or all masked too.
        bool has_biases = kv_tile.first_key < rows[Layout::LANE_ROWS - 1].key_range.start || kv_tile.first_key + WARP_KEYS > rows[0].key_range.end;
        bool is_hidden = false;
        if (kv_tile.needs_mask) {
            u32 any = 0, all = ~0u;
#pragma unroll
            for (int i = 0; i < MASK_WORDS; ++i) any |= mask_values[i], all &= mask_values[i];
            has_biases |= any != 0;
            is_hidden = !any_lane(any != MASKED_WORD || all != MASKED_WORD);
        }
        const bool is_plain = !any_lane(has_biases) && !has_score_mods && kv_tile.present == ~0u;
        if (!is_plain && !is_hidden) add_biases(p, kv_tile, rows, mask_values, scores, seen);
        load_mask(p, in_flight[0], rows, mask_values);
        if (is_hidden) continue;
        softmax.exponentiate(scores, ones);
        softmax.rescale(acc);
        auto& values = pipeline.value_tile(p, number);
        const u32 value_column = SHARES_KV ? params.value_column : 0;
        // A probability of zero does not cancel a NaN, so the values of keys that no row attends to are zeroed.
        const bool sees_all = is_plain || seen.is_full();
        if (is_bfloat(p.values)) {
            if (sees_all) accumulate_pv<MAY_BE_BFLOAT, false>(acc, scores, values, value_column, seen);
            GYRE_ELSE(sees_all) accumulate_pv<MAY_BE_BFLOAT, true>(acc, scores, values, value_column, seen);
        }
        GYRE_ELSE(is_bfloat(p.values)) {
            if (sees_all) accumulate_pv<false, false>(acc, scores, values, value_column, seen);
            GYRE_ELSE(sees_all) accumulate_pv<false, true>(acc, scores, values, value_column, seen);
        }
    }

    // Unless other warps or CTAs have partials for it to merge with, a lane writes its own accumulators.
    const bool merges = KEY_WARPS > 1 || (GYRE_CLUSTERS && params.is_cluster);
    WarpPartials& partials = *reinterpret_cast<WarpPartials*>(dynamic_shared());
    if (merges) __syncthreads();
    // The other lane has the same rows. Without the shuffle, the compiler keeps both in registers through the mainloop.
    const int own_row = shuffle_xor(first_row, Layout::ROW_LANE_STEP);
#pragma unroll
    for (int r = 0; r < Layout::LANE_ROWS; ++r) {
        const int row = own_row + Layout::row_offset(r), first_column = first_output_column(lane);
        const bool has_sink = p.sinks && blockIdx.y == 0 && key_warp == 0;
        float2 statistics;
        const float factor = softmax.finish(r, has_sink ? p.sinks + q_tile.head(p, row) : nullptr, statistics);
        if (row >= q_tile.rows) continue;
        const auto store = [&](float* to, int width, float gain) {
#pragma unroll
            for (int c = 0; c < ACCS / Layout::LANE_ROWS / 2; ++c) {
                const int column = output_column(2 * c);
                const float2 pair = make_float2(acc[Layout::index(r, 2 * c)] * gain, acc[Layout::index(r, 2 * c + 1)] * gain);
                if (column < width - first_column) *reinterpret_cast<float2*>(to + first_column + column) = pair;
            }
        };
        if (merges) {
            if (first_column == 0) partials.statistics[key_warp][row] = statistics;
            store(reinterpret_cast<float*>(partials.acc[key_warp][row]), VALUE_HEAD, factor);
        } else {
            const bool is_split = gridDim.y > 1;
            const i64 index = q_tile.result(p, row) * gridDim.y + blockIdx.y;
            if (is_split && first_column == 0) p.statistics[index] = statistics;
            store((is_split ? p.split_acc : p.results) + index * p.values.width, p.values.width, is_split ? factor : factor * normalizer(statistics.y));
        }
    }
    if (!merges) return;
    __syncthreads();
    merge_partials(params, q_tile, partials);
}
