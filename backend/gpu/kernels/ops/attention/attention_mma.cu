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
#include "ops/attention/cache_rows.cuh"
#include "ops/attention/mask_map.cuh"
#include "ops/attention/online_softmax.cuh"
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

using Atom = Layout;
static_assert(Atom::M == 16, "the planner sizes query tiles");
static_assert(Atom::N == 8 && Atom::B_WORDS == 2, "word w of a B fragment of V holds the keys that the lane has in score atom w");

// The columns of B that one load brings.
constexpr int LOAD_N = Atom::B_ATOMS * Atom::N;
constexpr int COLUMN_WARPS = (VALUE_HEAD + 127) / 128;
// A group is the warps that share their keys.
constexpr int GROUP_WARPS = ROW_WARPS * COLUMN_WARPS, GROUP = GROUP_WARPS * WARP;
constexpr int THREADS = KEY_WARPS * GROUP;
constexpr int ROWS = ROW_WARPS * Atom::M;
constexpr int TILE_KEYS = KEY_WARPS * WARP_KEYS;
// A warp's columns.
constexpr int KEY_COLUMNS = KEY_HEAD / COLUMN_WARPS, VALUE_COLUMNS = VALUE_HEAD / COLUMN_WARPS;
// The K subtiles of QK and of PV, and the atoms across a warp's scores.
constexpr int QK_SUBTILES = KEY_COLUMNS / Atom::K, PV_SUBTILES = WARP_KEYS / Atom::K, SCORE_ATOMS = WARP_KEYS / Atom::N;
constexpr int SCORES = LANE_ACCS<WARP_KEYS>, ACCS = LANE_ACCS<VALUE_COLUMNS>;
constexpr bool MAY_BE_BFLOAT = ANY_TYPES && GYRE_MMA == GYRE_MMA_AMPERE;

GYRE_INLINE u32 column_warp() { return threadIdx.x / WARP % COLUMN_WARPS; }
GYRE_INLINE bool is_staged(const AttentionTensor& cache) { return ANY_TYPES && GYRE_CP_ASYNC && is_quantized(cache); }
GYRE_INLINE bool is_bfloat(const AttentionTensor& cache) { return MAY_BE_BFLOAT && cache.values.format == FORMAT_BF16; }

GYRE_INLINE void sync_group() {
    if constexpr (GROUP_WARPS == 1) sync_warp(); else __syncthreads();
}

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
        constexpr int LANES = GROUP / WARP_KEYS > 8 ? GROUP / WARP_KEYS : 8, KEYS_AT_ONCE = GROUP / LANES;
        const u32 lane = threadIdx.x % LANES, key = threadIdx.x % GROUP / LANES;
        if (is_staged(cache)) return stage_rows<GROUP, (GROUP == WARP ? 4 : LANES), WARP_KEYS>(staged(number), cache, head, own_row, threadIdx.x % GROUP);
#pragma unroll
        for (int more_keys = 0; more_keys < WARP_KEYS; more_keys += KEYS_AT_ONCE) {
            const int row = shuffle_xor(own_row, threadIdx.x % WARP ^ key ^ more_keys);
            const auto at = [&](int more) { return stages[number % STAGES].at(key, lane, more_keys, more); };
            copy_row<LANES, Width / 8, true>(at, head + i64(max(row, 0)) * int(cache.strides[0]), row >= 0 ? cache.row_bytes : 0, lane);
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
};

// It follows the pipelines in shared memory, if a head is divided.
using PartialScores = float4[THREADS / WARP][SCORES / 4][WARP];

// Reuses the pipelines' shared memory after the mainloop. The padding puts the rows in different banks.
struct WarpPartials {
    float4 acc[KEY_WARPS][ROWS][VALUE_HEAD / 4 + 2];
    float2 statistics[KEY_WARPS][ROWS];
    float2 merged_statistics[ROWS];
};

// A group's part of one KV tile.
struct KvTile {
    // Negative after the last tile.
    int first_key;
    bool needs_mask;
    // A bit for each key that is in the cache and in the range of some row of the CTA.
    u32 present;
    // The cache row of the lane's key, or negative.
    int own_row;
};

// Loads a group's part of each KV tile. It reads the page table one tile ahead.
struct KvLoader {
    KvTileIterator<TILE_KEYS> kv_tiles;
    const u8* keys;
    const u8* values;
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
        upcoming = {tile * TILE_KEYS + int(threadIdx.x / GROUP) * WARP_KEYS, kv_tiles.needs_mask(p, tile), 0, 0};
        page = p.page_table && is_in_range() ? p.page_at(sequence, own_key()) : -1;
    }

    GYRE_INLINE KvTile fetch(const AttentionParams& p, Pipeline& pipeline, u32 number) {
        const int own_row = cache_row(p);
        const KvTile kv_tile{upcoming.first_key, upcoming.needs_mask, ballot(own_row >= 0), own_row};
#if GYRE_CP_ASYNC
        if (kv_tile.first_key >= 0) {
            pipeline.keys.fetch(p.keys, keys, own_row, number);
            if (!SHARES_KV) pipeline.values().fetch(p.values, values, own_row, number);
        }
        ptx::cp_async_commit();
#endif
        look_ahead(p);
        return kv_tile;
    }

    GYRE_INLINE void prepare(const AttentionParams& p, Pipeline& pipeline, const KvTile& kv_tile, u32 number) const {
        if (GYRE_CP_ASYNC && !is_staged(p.keys) && !is_staged(p.values)) return;
        pipeline.keys.prepare(p.keys, keys, kv_tile.own_row, number);
        if (!SHARES_KV) pipeline.values().prepare(p.values, values, kv_tile.own_row, number);
        sync_group();
    }
};

// One of a lane's rows.
struct Row {
    const u16* mask;
    KeyRange key_range;
    // Times log2(e).
    float slope;
};

// Applies the soft cap, the mask and ALiBi to the scores. `value_masks` gets ones for each of the lane's keys that some
// row of the warp attends to, in the bits that the key has in a B fragment of V.
GYRE_INLINE void add_biases(const AttentionParams& p, const KvTile& kv_tile, const Row (&rows)[2], const u32 (&mask_values)[SCORES],
                            float (&scores)[SCORES], u32 (&value_masks)[SCORE_ATOMS]) {
    const int own = Atom::first_column(threadIdx.x % WARP);
    if (p.softcap != 0.0f) {
#pragma unroll
        for (int i = 0; i < SCORES; ++i) {
            scores[i] = p.softcap * LOG2_E * fmaf(-2.0f, fast_reciprocal(power_of_two(2.0f * scores[i]) + 1.0f), 1.0f);
        }
    }
    u32 visible = 0;
#pragma unroll
    for (int i = 0; i < SCORES; ++i) {
        const Row& row = rows[Atom::row_of(i)];
        const int offset = acc_column(i), key = kv_tile.first_key + own + offset;
        const u32 mask_value = kv_tile.needs_mask ? mask_values[i] : 0;
        const bool is_visible = (kv_tile.present >> own >> offset & 1) & (key >= row.key_range.start) & (key < row.key_range.end) & (mask_value != MASKED_F16);
        const float bias = p.mask ? half_to_float(u16(mask_value)) : -fabsf(float(row.key_range.position - key));
        scores[i] = is_visible ? fmaf(bias, row.slope, scores[i]) : minus_infinity();
        visible |= u32(is_visible) << (i / Atom::ACCS + Atom::column_of(i) % 2 * 16);
    }
#pragma unroll
    for (int mask = Atom::ROW_LANES; mask < WARP; mask *= 2) visible |= shuffle_xor(visible, mask);
#pragma unroll
    for (int c = 0; c < SCORE_ATOMS; ++c) value_masks[c] = (visible >> c & 0x10001) * 0xffff;
}

template <bool Bfloat>
GYRE_INLINE void multiply_atoms(float* acc, const u32 (&a)[Atom::A_WORDS], const u32 (&b)[Atom::B_ATOMS * Atom::B_WORDS]) {
#pragma unroll
    for (int j = 0; j < Atom::B_ATOMS; ++j) Mma<Float16<Bfloat>>::multiply(acc + j * Atom::ACCS, a, b + j * Atom::B_WORDS);
}

template <bool Bfloat>
GYRE_INLINE void accumulate_qk(float (&scores)[SCORES], const u32 (&queries)[QK_SUBTILES][Atom::A_WORDS], CacheRows<KEY_HEAD>& keys) {
    const u32 lane = threadIdx.x % WARP, first_vector = column_warp() * (8 / COLUMN_WARPS);
#pragma unroll
    for (int k = 0; k < QK_SUBTILES; ++k) {
#pragma unroll
        for (int n = 0; n < WARP_KEYS / LOAD_N; ++n) {
            u32 b[Atom::B_ATOMS * Atom::B_WORDS];
            Atom::load_b(b, lane, [&](u32 key, u32 vector) { return keys.at(key, first_vector + vector, LOAD_N * n, head_column<COLUMN_WARPS>(Atom::K * k) / 8); });
            multiply_atoms<Bfloat>(scores + LANE_ACCS<LOAD_N> * n, queries[k], b);
        }
    }
}

// Adds up the scores of the warps that share a head. They all get the same bits.
GYRE_INLINE void add_partial_scores(float (&scores)[SCORES], PartialScores& partials) {
    const u32 lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, first = warp - column_warp();
#pragma unroll
    for (int i = 0; i < SCORES / 4; ++i) partials[warp][i][lane] = make_float4(scores[4 * i], scores[4 * i + 1], scores[4 * i + 2], scores[4 * i + 3]);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < SCORES / 4; ++i) {
        float4 sum = partials[first][i][lane];
#pragma unroll
        for (int other = 1; other < COLUMN_WARPS; ++other) sum = scale_add(1.0f, partials[first + other][i][lane], sum);
        scores[4 * i] = sum.x, scores[4 * i + 1] = sum.y, scores[4 * i + 2] = sum.z, scores[4 * i + 3] = sum.w;
    }
}

// A probability of zero does not cancel a NaN, so `Masked` zeroes the values of the keys that no row attends to.
template <bool Bfloat, bool Masked, class Rows>
GYRE_INLINE void accumulate_pv(float (&acc)[ACCS], const float (&scores)[SCORES], Rows& values, u32 first_column, const u32 (&value_masks)[SCORE_ATOMS]) {
    const u32 lane = threadIdx.x % WARP, first_vector = first_column / 8 + column_warp() * (8 / COLUMN_WARPS);
    u32 probs[PV_SUBTILES][Atom::A_WORDS];
    downcast_probs<Bfloat>(scores, probs);
#pragma unroll
    for (int k = 0; k < PV_SUBTILES; ++k) {
#pragma unroll
        for (int n = 0; n < VALUE_COLUMNS / LOAD_N; ++n) {
            u32 b[Atom::B_ATOMS * Atom::B_WORDS];
            Atom::load_b_transposed(b, lane, [&](u32 key, u32 vector) { return values.at(key, first_vector + vector, Atom::K * k, head_column<COLUMN_WARPS>(LOAD_N * n) / 8); });
#pragma unroll
            for (int i = 0; i < Atom::B_ATOMS * Atom::B_WORDS; ++i) b[i] &= Masked ? value_masks[Atom::B_WORDS * k + i % Atom::B_WORDS] : ~0u;
            multiply_atoms<Bfloat>(acc + LANE_ACCS<LOAD_N> * n, probs[k], b);
        }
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

GYRE_KERNEL(THREADS, THREADS > 128 ? 1 : 2) gyre_attention_mma(const AttentionMmaParams params) {
    const AttentionParams& p = params.common;
    const u32 lane = threadIdx.x % WARP, key_warp = threadIdx.x / GROUP;
    const int warp_row = threadIdx.x / (COLUMN_WARPS * WARP) % ROW_WARPS * Atom::M, first_row = warp_row + Atom::first_row(lane);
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
                    p.keys.head(q_tile.cache_head, q_tile.cache(p)), p.values.head(q_tile.cache_head, q_tile.cache(p)), q_tile.sequence, first.start, last.end};
    loader.look_ahead(p);
    Row rows[2];
    const u8* query_rows[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
        const int row = first_row + Atom::row_offset(r);
        const float slope = p.log_slope != 0.0f ? p.slope(q_tile.head(p, row)) : p.mask ? 1.0f : 0.0f;
        rows[r] = {q_tile.mask_row(p, row), p.key_range(key_count, q_tile.query(p, row)), slope * LOG2_E};
        query_rows[r] = row < q_tile.rows ? q_tile.query_row(p, row) : nullptr;
    }
    if (ROW_WARPS <= 2 && q_tile.row_tile == 0 && threadIdx.x % GROUP < (SHARES_KV ? 1 : 2) * WARP_KEYS && loader.cache_row(p) >= 0) {
        const bool is_key = threadIdx.x % GROUP < WARP_KEYS;
        const AttentionTensor& cache = is_key ? p.keys : p.values;
        prefetch((is_key ? loader.keys : loader.values) + loader.cache_row(p) * cache.strides[0], cache.row_bytes);
    }
    begin_kernel();

    QueryRows<KEY_COLUMNS, COLUMN_WARPS> f32_queries;
#pragma unroll
    for (int r = 0; r < 2; ++r) f32_queries.load(r, query_rows[r], p.queries.width, column_warp());
    constexpr int AHEAD = STAGES > 1 ? STAGES - 1 : 1;
    KvTile in_flight[AHEAD];
#pragma unroll
    for (int i = 0; i < AHEAD; ++i) in_flight[i] = loader.fetch(p, pipeline, i);
    // These are loaded one tile ahead, and are unused for a tile that needs no mask.
    u32 mask_values[SCORES] = {};
    const auto load_mask = [&](const KvTile& kv_tile) {
        if (!kv_tile.needs_mask) return;
        const int key = kv_tile.first_key + int(Atom::first_column(lane));
#pragma unroll
        for (int i = 0; i < SCORES; ++i) {
            // Spelled out, because with calls here the compiler reloads `positions` for every value.
            const int column = i / Atom::ACCS * Atom::N + i % Atom::LANE_COLUMNS, r = i / Atom::LANE_COLUMNS % Atom::LANE_ROWS;
            if (column < p.positions - key) mask_values[i] = (rows[r].mask + key)[column];
        }
    };
    load_mask(in_flight[0]);
    u32 queries[QK_SUBTILES][Atom::A_WORDS];
    float factors[2], acc[ACCS] = {};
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
        loader.prepare(p, pipeline, kv_tile, number);
#pragma unroll
        for (int i = 0; i < AHEAD - 1; ++i) in_flight[i] = in_flight[i + 1];
        in_flight[AHEAD - 1] = loader.fetch(p, pipeline, number + AHEAD);

        float scores[SCORES] = {};
        if (has_rows) {
            if (is_bfloat(p.keys)) accumulate_qk<MAY_BE_BFLOAT>(scores, queries, pipeline.keys.ready(p.keys, number));
            else accumulate_qk<false>(scores, queries, pipeline.keys.ready(p.keys, number));
        }
#pragma unroll
        for (int i = 0; i < SCORES; ++i) scores[i] *= factors[Atom::row_of(i)];
        if constexpr (COLUMN_WARPS > 1) add_partial_scores(scores, *reinterpret_cast<PartialScores*>(pipelines + KEY_WARPS));
        if (!has_rows) continue;
        u32 value_masks[SCORE_ATOMS] = {};
        // Decode has no mask block map, and most of its tiles are all zero or all masked too.
        bool has_biases = kv_tile.first_key < rows[1].key_range.start || kv_tile.first_key + WARP_KEYS > rows[0].key_range.end, is_hidden = false;
        if (kv_tile.needs_mask) {
            u32 any = 0, all = ~0u;
#pragma unroll
            for (int i = 0; i < SCORES; ++i) any |= mask_values[i], all &= mask_values[i];
            has_biases |= any != 0;
            is_hidden = !ballot(any != MASKED_F16 || all != MASKED_F16);
        }
        const bool is_plain = !ballot(has_biases) && !has_score_mods && kv_tile.present == ~0u;
        if (!is_plain && !is_hidden) add_biases(p, kv_tile, rows, mask_values, scores, value_masks);
        load_mask(in_flight[0]);
        if (is_hidden) continue;
        softmax.exponentiate(scores, {1.0f, 1.0f});
        softmax.rescale(acc);
        auto& values = pipeline.values().ready(p.values, number);
        const u32 value_column = SHARES_KV ? params.value_column : 0;
        if (is_bfloat(p.values)) {
            if (is_plain) accumulate_pv<MAY_BE_BFLOAT, false>(acc, scores, values, value_column, value_masks);
            else accumulate_pv<MAY_BE_BFLOAT, true>(acc, scores, values, value_column, value_masks);
        } else {
            if (is_plain) accumulate_pv<false, false>(acc, scores, values, value_column, value_masks);
            else accumulate_pv<false, true>(acc, scores, values, value_column, value_masks);
        }
    }

    // Unless other warps or CTAs have partials for it to merge with, a lane writes its own accumulators.
    const bool merges = KEY_WARPS > 1 || (GYRE_CLUSTERS && params.is_cluster);
    WarpPartials& partials = *reinterpret_cast<WarpPartials*>(dynamic_shared());
    if (merges) __syncthreads();
    // The next lane has the same rows. Without the shuffle, the compiler keeps both in registers through the mainloop.
    const int own_row = shuffle_xor(first_row, 1);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
        const int row = own_row + Atom::row_offset(r), first_column = column_warp() * (64 / COLUMN_WARPS) + Atom::first_column(lane);
        const bool has_sink = p.sinks && blockIdx.y == 0 && key_warp == 0;
        float2 statistics;
        const float factor = softmax.finish(r, has_sink ? p.sinks + q_tile.head(p, row) : nullptr, statistics);
        if (row >= q_tile.rows) continue;
        const auto store = [&](float* to, int width, float gain) {
#pragma unroll
            for (int c = 0; c < VALUE_COLUMNS / Atom::N; ++c) {
                const int column = head_column<COLUMN_WARPS>(Atom::N * c);
                const float2 pair = make_float2(acc[Atom::index(r, 2 * c)] * gain, acc[Atom::index(r, 2 * c + 1)] * gain);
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
