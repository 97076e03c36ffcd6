// Flash attention by warp-level MMA, over an F16 or BF16 cache, with every option of the op.
//
// A CTA takes a query tile through its split of the keys. For prefill, each warp has its own rows and all share the
// keys. For decode, the warps share the rows, and each streams its own keys without waiting for the others. The grid's
// axes are the query tiles and the KV splits. With clusters, a tile's splits may form one, and merge through
// distributed shared memory.
//
// HEAD: the largest head size. BFLOAT: whether the cache is BF16. ROW_WARPS, KEY_WARPS: one of them is 1. STAGES: the
// stages of the KV pipeline.
#include "ops/attention/mask_map.cuh"
#include "ops/attention/online_softmax.cuh"
#if GYRE_CLUSTERS
#include "arch/hopper.cuh"
#endif

struct AttentionMmaParams {
    AttentionParams common;
    MaskMap mask_map;
    int is_cluster;
};

using Atom = Mma<Float16<BFLOAT>>;
static_assert(Atom::M == 16, "the planner sizes query tiles");
static_assert(Atom::A_WORDS == 4, "an A fragment is stored as a uint4");
static_assert(Atom::N == 8 && Atom::B_WORDS == 2, "word w of a B fragment of V holds the keys that the lane has in score atom w");

// The columns of B that one load brings.
constexpr int LOAD_N = Atom::B_ATOMS * Atom::N;
constexpr int THREADS = ROW_WARPS * KEY_WARPS * WARP;
constexpr int ROWS = ROW_WARPS * Atom::M;
constexpr int WARP_KEYS = ROW_WARPS == 1 ? 16 : 32;
constexpr int TILE_KEYS = KEY_WARPS * WARP_KEYS;
// 16-byte vectors in a row of K or V.
constexpr int KV_VECTORS = HEAD / 8;
// The K subtiles of QK and of PV, and the atoms across a warp's scores.
constexpr int QK_SUBTILES = HEAD / Atom::K, PV_SUBTILES = WARP_KEYS / Atom::K, SCORE_ATOMS = WARP_KEYS / Atom::N;
constexpr int SCORES = LANE_ACCS<WARP_KEYS>;

// Rows are swizzled, so that the same vector of eight consecutive rows covers all the banks.
struct CacheRows {
    uint4 vectors[WARP_KEYS * KV_VECTORS];

    // The vector at `key + more_keys`, `vector + more_vectors`. The constant terms share no bit with the others, and
    // passing them separately leaves a lane few addresses to compute.
    GYRE_INLINE uint4* at(u32 key, u32 vector, u32 more_keys, u32 more_vectors) {
        const u32 own = (key * KV_VECTORS + (vector ^ (key & 7))) * 16 ^ ((more_vectors ^ more_keys) & 7) * 16;
        return reinterpret_cast<uint4*>(reinterpret_cast<u8*>(vectors) + own) + more_keys * KV_VECTORS + (more_vectors & ~7);
    }
};

struct Stage {
    CacheRows keys;
    CacheRows values;
};

// A lane's A fragments of Q. The largest head's accumulators leave no registers for them, so they then lie in shared
// memory, after the pipeline's stages.
struct Queries {
    static constexpr bool IN_SHARED = HEAD > 128;
    u32 fragments[QK_SUBTILES][Atom::A_WORDS];

    static GYRE_INLINE uint4& in_shared(int k) {
        return reinterpret_cast<uint4*>(ptx::dynamic_shared() + KEY_WARPS * STAGES * sizeof(Stage))[k * THREADS + threadIdx.x];
    }

    GYRE_INLINE void store_to_shared() const {
#pragma unroll
        for (int k = 0; k < (IN_SHARED ? QK_SUBTILES : 0); ++k) in_shared(k) = make_uint4(fragments[k][0], fragments[k][1], fragments[k][2], fragments[k][3]);
    }

    GYRE_INLINE uint4 at(int k) const { return IN_SHARED ? in_shared(k) : make_uint4(fragments[k][0], fragments[k][1], fragments[k][2], fragments[k][3]); }
};

// Reuses the pipeline's shared memory after the mainloop. The padding puts the rows in different banks.
struct WarpPartials {
    float4 acc[KEY_WARPS][ROWS][HEAD / 4 + 2];
    float2 statistics[KEY_WARPS][ROWS];
    float2 merged_statistics[ROWS];
};

// A warp's part of one KV tile.
struct KvTile {
    // Negative after the last tile.
    int first_key;
    bool needs_mask;
    // A bit for each key that is in the cache and in the range of some row of the CTA.
    u32 present;
};

// Loads a warp's part of each KV tile. It reads the page table one tile ahead.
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
        upcoming = {tile * TILE_KEYS + int(threadIdx.x / WARP / ROW_WARPS) * WARP_KEYS, kv_tiles.needs_mask(p, tile), 0};
        page = p.page_table && is_in_range() ? p.page_at(sequence, own_key()) : -1;
    }

    GYRE_INLINE KvTile fetch(const AttentionParams& p, Stage& stage) {
        constexpr int OWN_KEYS = WARP_KEYS / ROW_WARPS, KEYS_AT_ONCE = WARP / KV_VECTORS;
        const u32 lane = threadIdx.x % WARP, vector = lane % KV_VECTORS;
        const int own_row = cache_row(p);
        const KvTile kv_tile{upcoming.first_key, upcoming.needs_mask, __ballot_sync(0xffffffffu, own_row >= 0)};
        if (kv_tile.first_key >= 0) {
#pragma unroll
            for (int pass = 0; pass < OWN_KEYS / KEYS_AT_ONCE; ++pass) {
                const u32 key = threadIdx.x / WARP % ROW_WARPS * OWN_KEYS + lane / KV_VECTORS;
                const int row = shuffle_xor(own_row, lane ^ key ^ pass * KEYS_AT_ONCE);
                const auto copy = [&](CacheRows& to, const AttentionTensor& cache, const u8* head) {
                    const bool exists = row >= 0 && int(8 * vector) < cache.width;
                    const u8* const from = head + i64(max(row, 0)) * int(cache.strides[0]);
                    uint4* const destination = to.at(key, vector, pass * KEYS_AT_ONCE, 0);
#if GYRE_CP_ASYNC
                    ptx::cp_async(destination, from, exists ? 16 : 0);
#else
                    *destination = exists ? *reinterpret_cast<const uint4*>(from) : make_uint4(0, 0, 0, 0);
#endif
                };
                copy(stage.keys, p.keys, keys);
                copy(stage.values, p.values, values);
            }
        }
#if GYRE_CP_ASYNC
        ptx::cp_async_commit();
#endif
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

// Applies the soft cap, the mask and ALiBi to the scores. `value_masks` gets ones for each of the lane's keys that some
// row of the warp attends to, in the bits that the key has in a B fragment of V.
GYRE_INLINE void add_biases(const AttentionParams& p, const KvTile& kv_tile, const Row (&rows)[2], const u32 (&mask_values)[SCORES],
                            float (&scores)[SCORES], u32 (&value_masks)[SCORE_ATOMS]) {
    const int own = Atom::first_column(threadIdx.x % WARP);
    if (p.softcap != 0.0f) {
#pragma unroll
        for (int i = 0; i < SCORES; ++i) {
            scores[i] = p.softcap * LOG2_E * fmaf(-2.0f, ptx::reciprocal(power_of_two(2.0f * scores[i]) + 1.0f), 1.0f);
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

GYRE_INLINE void multiply_atoms(float* acc, const u32 (&a)[Atom::A_WORDS], const u32 (&b)[Atom::B_ATOMS * Atom::B_WORDS]) {
#pragma unroll
    for (int j = 0; j < Atom::B_ATOMS; ++j) Atom::multiply(acc + j * Atom::ACCS, a, b + j * Atom::B_WORDS);
}

GYRE_INLINE void accumulate_qk(float (&scores)[SCORES], const Queries& queries, CacheRows& keys) {
    const u32 lane = threadIdx.x % WARP;
#pragma unroll
    for (int k = 0; k < QK_SUBTILES; ++k) {
        const uint4 fragment = queries.at(k);
        const u32 a[Atom::A_WORDS] = {fragment.x, fragment.y, fragment.z, fragment.w};
#pragma unroll
        for (int n = 0; n < WARP_KEYS / LOAD_N; ++n) {
            u32 b[Atom::B_ATOMS * Atom::B_WORDS];
            Atom::load_b(b, lane, [&](u32 key, u32 vector) { return keys.at(key, vector, LOAD_N * n, Atom::K_VECTORS * k); });
            multiply_atoms(scores + LANE_ACCS<LOAD_N> * n, a, b);
        }
    }
}

// A probability of zero does not cancel a NaN, so `Masked` zeroes the values of the keys that no row attends to.
template <bool Masked>
GYRE_INLINE void accumulate_pv(float (&acc)[LANE_ACCS<HEAD>], const u32 (&probs)[PV_SUBTILES][Atom::A_WORDS], CacheRows& values, const u32 (&value_masks)[SCORE_ATOMS]) {
    const int lane = threadIdx.x % WARP;
#pragma unroll
    for (int k = 0; k < PV_SUBTILES; ++k) {
#pragma unroll
        for (int n = 0; n < HEAD / LOAD_N; ++n) {
            u32 b[Atom::B_ATOMS * Atom::B_WORDS];
            Atom::load_b_transposed(b, lane, [&](u32 key, u32 vector) { return values.at(key, vector, Atom::K * k, LOAD_N / 8 * n); });
#pragma unroll
            for (int i = 0; i < Atom::B_ATOMS * Atom::B_WORDS; ++i) b[i] &= Masked ? value_masks[Atom::B_WORDS * k + i % Atom::B_WORDS] : ~0u;
            multiply_atoms(acc + LANE_ACCS<LOAD_N> * n, probs[k], b);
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
    constexpr u32 ROW_VECTORS = HEAD / 4;
    const u32 count = q_tile.rows * ROW_VECTORS;
#pragma unroll 1
    for (u32 i = threadIdx.x; i < count; i += THREADS) {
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
    hopper::sync_cluster();
#pragma unroll 1
    for (u32 i = (threadIdx.x / WARP * gridDim.y + blockIdx.y) * WARP + threadIdx.x % WARP; i < count; i += gridDim.y * THREADS) {
        const u32 row = i / ROW_VECTORS, vector = i % ROW_VECTORS;
        Partial parts[MAX_CLUSTER];
#pragma unroll
        for (u32 rank = 0; rank < MAX_CLUSTER; ++rank) {
            parts[rank] = Partial::none();
            if (rank < gridDim.y) parts[rank] = {hopper::in_block(rank, partials.acc[0][row][vector]), hopper::in_block(rank, partials.merged_statistics[row])};
        }
        store_vector(params.common, q_tile, row, vector, Partial::merge(parts), 1);
    }
    // No CTA may exit while another reads its shared memory.
    hopper::meet_cluster();
#endif
}

GYRE_KERNEL(THREADS, HEAD > 128 ? 1 : 2) gyre_attention_mma(const AttentionMmaParams params) {
    const AttentionParams& p = params.common;
    const u32 lane = threadIdx.x % WARP, key_warp = threadIdx.x / WARP / ROW_WARPS;
    const int first_row = threadIdx.x / WARP % ROW_WARPS * Atom::M + Atom::first_row(lane);
    Stage* const stages = reinterpret_cast<Stage*>(ptx::dynamic_shared()) + key_warp * STAGES;
    const QueryTile q_tile(p, blockIdx.x / p.row_tiles, blockIdx.x % p.row_tiles, ROWS);

    // Under PDL, this address arithmetic overlaps the previous kernel, which matters for decode latency.
    if (p.key_counts || params.mask_map.kinds || (p.page_table && !p.is_table_ready)) pdl_wait();
    const int key_count = p.key_count(q_tile.sequence);
    const KeyRange first = p.key_range(key_count, q_tile.query(p, 0)), last = p.key_range(key_count, q_tile.query(p, ROWS - 1));
    const u32 first_tile = first.start / TILE_KEYS, tiles = max(0, divide_up(last.end, TILE_KEYS) - int(first_tile));
    const auto split_start = [&](u32 split) { return first_tile + tiles / gridDim.y * split + min(split, tiles % gridDim.y); };
    const auto lane_vector = [&](const AttentionTensor& cache) {
        return cache.head(q_tile.cache_head, q_tile.cache(p)) + min(int(lane % KV_VECTORS) * 16, 2 * cache.width - 16);
    };
    KvLoader loader{KvTileIterator<TILE_KEYS>(p, params.mask_map, q_tile, split_start(blockIdx.y), split_start(blockIdx.y + 1)),
                  lane_vector(p.keys), lane_vector(p.values), q_tile.sequence, first.start, last.end};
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
    if (ROW_WARPS == 1 && q_tile.row_tile == 0 && loader.cache_row(p) >= 0) {
        const AttentionTensor& cache = lane < WARP_KEYS ? p.keys : p.values;
        prefetch(cache.head(q_tile.cache_head, q_tile.cache(p)) + loader.cache_row(p) * cache.strides[0], 2 * cache.width);
    }
    begin_kernel();

    QueryRows<HEAD> f32_queries;
#pragma unroll
    for (int r = 0; r < 2; ++r) f32_queries.load(r, query_rows[r], p.queries.width);
    KvTile in_flight[STAGES - 1];
#pragma unroll
    for (int i = 0; i < STAGES - 1; ++i) in_flight[i] = loader.fetch(p, stages[i]);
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
    Queries queries;
    float factors[2], acc[LANE_ACCS<HEAD>] = {};
    f32_queries.template downcast<BFLOAT>(p.scale * LOG2_E, queries.fragments, factors);
    queries.store_to_shared();
    const bool has_score_mods = p.softcap != 0.0f || (!p.mask && p.log_slope != 0.0f);

    OnlineSoftmax softmax;
#pragma unroll 1
    for (int stage = 0, spare = STAGES - 1; in_flight[0].first_key >= 0; spare = stage, stage = stage + 1 == STAGES ? 0 : stage + 1) {
#if GYRE_CP_ASYNC
        ptx::cp_async_wait<STAGES - 2>();
#endif
        // This stage has now arrived, and every thread that shares the spare stage is done with it.
        if constexpr (ROW_WARPS == 1) __syncwarp(); else __syncthreads();
        const KvTile kv_tile = in_flight[0];
#pragma unroll
        for (int i = 0; i < STAGES - 2; ++i) in_flight[i] = in_flight[i + 1];
        in_flight[STAGES - 2] = loader.fetch(p, stages[spare]);

        float scores[SCORES] = {};
        accumulate_qk(scores, queries, stages[stage].keys);
#pragma unroll
        for (int i = 0; i < SCORES; ++i) scores[i] *= factors[Atom::row_of(i)];
        u32 value_masks[SCORE_ATOMS] = {};
        const bool is_plain = !has_score_mods && !kv_tile.needs_mask && kv_tile.present == ~0u && kv_tile.first_key >= last.start && kv_tile.first_key + WARP_KEYS <= first.end;
        if (!is_plain) add_biases(p, kv_tile, rows, mask_values, scores, value_masks);
        load_mask(in_flight[0]);
        softmax.exponentiate(scores, {1.0f, 1.0f});
        softmax.rescale(acc);
        u32 probs[PV_SUBTILES][Atom::A_WORDS];
        downcast_probs<BFLOAT>(scores, probs);
        if (is_plain) accumulate_pv<false>(acc, probs, stages[stage].values, value_masks);
        else accumulate_pv<true>(acc, probs, stages[stage].values, value_masks);
    }

    WarpPartials& partials = *reinterpret_cast<WarpPartials*>(ptx::dynamic_shared());
    __syncthreads();
#pragma unroll
    for (int r = 0; r < 2; ++r) {
        const int row = first_row + Atom::row_offset(r);
        const bool has_sink = p.sinks && blockIdx.y == 0 && key_warp == 0;
        float2 statistics;
        const float factor = softmax.finish(r, has_sink ? p.sinks + q_tile.head(p, row) : nullptr, statistics);
        if (row >= q_tile.rows) continue;
        if (lane % Atom::ROW_LANES == 0) partials.statistics[key_warp][row] = statistics;
        float2* const pairs = reinterpret_cast<float2*>(partials.acc[key_warp][row]) + Atom::first_column(lane) / 2;
#pragma unroll
        for (int c = 0; c < HEAD / Atom::N; ++c) {
            pairs[Atom::N / 2 * c] = make_float2(acc[Atom::index(r, 2 * c)] * factor, acc[Atom::index(r, 2 * c + 1)] * factor);
        }
    }
    __syncthreads();
    merge_partials(params, q_tile, partials);
}
