// Attention on the matrix cores of Turing and later, over an F16 or BF16 cache, with every option of the op.
//
// A block takes a tile of rows through its split of the keys. For prompts, its warps have 16 rows each and share
// the keys. For decoding they share 16 rows, and each streams keys of its own without waiting for the others.
// The grid's axes are the tiles of rows and the splits. On Hopper a tile's splits may form a cluster, which joins
// them through its shared memory.
//
// HEAD: the most values in a key or a value. BFLOAT: the cache's type. ROW_WARPS, KEY_WARPS: one of them is 1.
// STAGES: the length of the ring of tiles.
#include "ops/attention/mask_map.cuh"
#include "ops/attention/online_softmax.cuh"
#if GYRE_CLUSTERS
#include "arch/hopper.cuh"
#endif

struct AttentionMmaParams {
    AttentionParams layer;
    MaskMap survey;
    int is_cluster;
};

constexpr int THREADS = ROW_WARPS * KEY_WARPS * WARP;
constexpr int ROWS = ROW_WARPS * 16;
constexpr int WARP_KEYS = ROW_WARPS == 1 ? 16 : 32;
constexpr int TILE_KEYS = KEY_WARPS * WARP_KEYS;
// Of 16 bytes, in a key or a value.
constexpr int CHUNKS = HEAD / 8;

// The chunks of a row are permuted so that one chunk of eight consecutive rows covers all the banks.
struct CacheRows {
    uint4 chunks[WARP_KEYS * CHUNKS];

    // The chunk at `key + more_keys`, `chunk + more_chunks`. The constant terms share no bit with the others, and
    // passing them apart leaves a lane few addresses to compute.
    GYRE_INLINE uint4* at(u32 key, u32 chunk, u32 more_keys, u32 more_chunks) {
        const u32 own = (key * CHUNKS + (chunk ^ (key & 7))) * 16 ^ ((more_chunks ^ more_keys) & 7) * 16;
        return reinterpret_cast<uint4*>(reinterpret_cast<u8*>(chunks) + own) + more_keys * CHUNKS + (more_chunks & ~7);
    }
};

struct Stage {
    CacheRows keys;
    CacheRows values;
};

// A lane's left operands. Beside the sums of the widest head there are no registers for them, so they lie after the ring.
struct Queries {
    static constexpr bool ARE_PARKED = HEAD > 128;
    u32 operands[HEAD / 16][4];

    static GYRE_INLINE uint4& parked(int k) {
        return reinterpret_cast<uint4*>(ptx::dynamic_shared() + KEY_WARPS * STAGES * sizeof(Stage))[k * THREADS + threadIdx.x];
    }

    GYRE_INLINE void park() const {
#pragma unroll
        for (int k = 0; k < (ARE_PARKED ? HEAD / 16 : 0); ++k) parked(k) = make_uint4(operands[k][0], operands[k][1], operands[k][2], operands[k][3]);
    }

    GYRE_INLINE uint4 at(int k) const { return ARE_PARKED ? parked(k) : make_uint4(operands[k][0], operands[k][1], operands[k][2], operands[k][3]); }
};

// Takes the ring's place at the end. The spare columns put the rows in different banks.
struct Outcome {
    float4 sums[KEY_WARPS][ROWS][HEAD / 4 + 2];
    float2 statistics[KEY_WARPS][ROWS];
    float2 joined_statistics[ROWS];
};

// A warp's keys of one tile.
struct Step {
    // Negative after the last tile.
    int first_key;
    bool needs_mask;
    // A bit for each key that the cache has and some row of the block may reach.
    u32 present;
};

// Copies a warp's share of each tile. It looks at the page table a tile ahead.
struct Loader {
    TileWalk<TILE_KEYS> walk;
    const u8* keys;
    const u8* values;
    int sequence;
    int start;
    int end;
    Step coming;
    int page;

    GYRE_INLINE int own_key() const { return coming.first_key + threadIdx.x % WARP_KEYS; }
    GYRE_INLINE bool is_in_reach() const { return own_key() >= start && own_key() < end; }

    GYRE_INLINE void look_ahead(const AttentionParams& p) {
        const int tile = walk.next();
        coming = {tile * TILE_KEYS + int(threadIdx.x / WARP / ROW_WARPS) * WARP_KEYS, walk.needs_mask(p, tile), 0};
        page = p.page_table && is_in_reach() ? p.page_at(sequence, own_key()) : -1;
    }

    GYRE_INLINE Step fetch(const AttentionParams& p, Stage& stage) {
        constexpr int OWN_KEYS = WARP_KEYS / ROW_WARPS, KEYS_AT_ONCE = WARP / CHUNKS;
        const u32 lane = threadIdx.x % WARP, chunk = lane % CHUNKS;
        const int own_row = p.page_table ? p.row_in_page(page, own_key()) : is_in_reach() ? own_key() : -1;
        const Step step{coming.first_key, coming.needs_mask, __ballot_sync(0xffffffffu, own_row >= 0)};
        if (step.first_key >= 0) {
#pragma unroll
            for (int pass = 0; pass < OWN_KEYS / KEYS_AT_ONCE; ++pass) {
                const u32 key = threadIdx.x / WARP % ROW_WARPS * OWN_KEYS + lane / CHUNKS;
                const int row = shuffle_xor(own_row, lane ^ key ^ pass * KEYS_AT_ONCE);
                const auto copy = [&](CacheRows& to, const AttentionTensor& cache, const u8* head) {
                    const bool exists = row >= 0 && int(8 * chunk) < cache.width;
                    const u8* const from = head + i64(max(row, 0)) * int(cache.strides[0]);
                    uint4* const place = to.at(key, chunk, pass * KEYS_AT_ONCE, 0);
#if GYRE_CP_ASYNC
                    ptx::cp_async(place, from, exists ? 16 : 0);
#else
                    *place = exists ? *reinterpret_cast<const uint4*>(from) : make_uint4(0, 0, 0, 0);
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
        return step;
    }
};

// One of a lane's two rows.
struct Row {
    const u16* mask;
    Reach reach;
    // Times log2(e).
    float slope;
};

// Completes the scores. `kept` gets ones for the lane's keys that a row of the warp sees, in the places of their values.
GYRE_INLINE void add_biases(const AttentionParams& p, const Step& step, const Row (&rows)[2], const u32 (&entries)[WARP_KEYS / 2],
                            float (&scores)[WARP_KEYS / 2], u32 (&kept)[WARP_KEYS / 8]) {
    const int own = threadIdx.x % 4 * 2;
    if (p.softcap != 0.0f) {
#pragma unroll
        for (int i = 0; i < WARP_KEYS / 2; ++i) {
            scores[i] = p.softcap * LOG2_E * fmaf(-2.0f, ptx::reciprocal(ptx::power_of_two(2.0f * scores[i]) + 1.0f), 1.0f);
        }
    }
    u32 seen = 0;
#pragma unroll
    for (int i = 0; i < WARP_KEYS / 2; ++i) {
        const Row& row = rows[i / 2 % 2];
        const int offset = i / 4 * 8 + i % 2, key = step.first_key + own + offset;
        const u32 entry = step.needs_mask ? entries[i] : 0;
        const bool is_seen = (step.present >> own >> offset & 1) & (key >= row.reach.start) & (key < row.reach.end) & (entry != HIDDEN_BY_MASK);
        const float bias = p.mask ? half_to_float(u16(entry)) : -fabsf(float(row.reach.position - key));
        scores[i] = is_seen ? fmaf(bias, row.slope, scores[i]) : minus_infinity();
        seen |= u32(is_seen) << (i / 4 + i % 2 * 16);
    }
#pragma unroll
    for (int mask = 4; mask < WARP; mask *= 2) seen |= shuffle_xor(seen, mask);
#pragma unroll
    for (int c = 0; c < WARP_KEYS / 8; ++c) kept[c] = (seen >> c & 0x10001) * 0xffff;
}

GYRE_INLINE void add_scores(float (&scores)[WARP_KEYS / 2], const Queries& queries, CacheRows& keys) {
    const u32 lane = threadIdx.x % WARP;
#pragma unroll
    for (int k = 0; k < HEAD / 16; ++k) {
        const uint4 held = queries.at(k);
        const u32 query[4] = {held.x, held.y, held.z, held.w};
#pragma unroll
        for (int n = 0; n < WARP_KEYS / 16; ++n) {
            u32 words[4];
            ptx::ldmatrix(words, keys.at(lane / 16 * 8 + lane % 8, lane / 8 % 2, 16 * n, 2 * k));
            mma_16x8x16<BFLOAT>(scores + 8 * n, query, words[0], words[1]);
            mma_16x8x16<BFLOAT>(scores + 8 * n + 4, query, words[2], words[3]);
        }
    }
}

// A weight of zero does not cancel a NaN, so where keys may be unseen, only the `kept` ones' values count.
template <bool Wipes>
GYRE_INLINE void add_values(float (&sums)[HEAD / 2], const u32 (&weights)[WARP_KEYS / 16][4], CacheRows& values, const u32 (&kept)[WARP_KEYS / 8]) {
    const u32 lane = threadIdx.x % WARP;
#pragma unroll
    for (int k = 0; k < WARP_KEYS / 16; ++k) {
#pragma unroll
        for (int n = 0; n < HEAD / 16; ++n) {
            u32 words[4];
            ptx::ldmatrix_trans(words, values.at(lane % 16, lane / 16, 16 * k, 2 * n));
#pragma unroll
            for (int i = 0; i < 4; ++i) words[i] &= Wipes ? kept[2 * k + i % 2] : ~0u;
            mma_16x8x16<BFLOAT>(sums + 8 * n, weights[k], words[0], words[1]);
            mma_16x8x16<BFLOAT>(sums + 8 * n + 4, weights[k], words[2], words[3]);
        }
    }
}

// Writes four columns of a row: its results, or with `splits` above 1 this block's part of them.
GYRE_INLINE void store_quad(const AttentionParams& p, const Place& place, int row, int quad, const Partial& part, u32 splits) {
    if (4 * quad >= p.values.width) return;
    const i64 index = place.result(p, row) * splits + (splits > 1 ? blockIdx.y : 0);
    if (splits > 1 && quad == 0) p.statistics[index] = part.statistics;
    const float factor = splits > 1 ? 1.0f : normalizer(part.statistics.y);
    reinterpret_cast<float4*>((splits > 1 ? p.split_sums : p.results) + index * p.values.width)[quad] = part.scaled(factor);
}

// Joins what the warps found, and then what the blocks of a cluster found.
GYRE_INLINE void conclude(const AttentionMmaParams& params, const Place& place, Outcome& outcome) {
    constexpr u32 QUADS = HEAD / 4;
    const u32 count = place.rows * QUADS;
#pragma unroll 1
    for (u32 i = threadIdx.x; i < count; i += THREADS) {
        const u32 row = i / QUADS, quad = i % QUADS;
        Partial parts[KEY_WARPS];
#pragma unroll
        for (int warp = 0; warp < KEY_WARPS; ++warp) parts[warp] = {outcome.sums[warp][row][quad], outcome.statistics[warp][row]};
        const Partial joined = Partial::join(parts);
        if (params.is_cluster) {
            outcome.sums[0][row][quad] = joined.sums;
            if (quad == 0) outcome.joined_statistics[row] = joined.statistics;
        } else {
            store_quad(params.layer, place, row, quad, joined, gridDim.y);
        }
    }
#if GYRE_CLUSTERS
    constexpr u32 MAX_CLUSTER = 8;
    if (!params.is_cluster) return;
    hopper::sync_cluster();
#pragma unroll 1
    for (u32 i = (threadIdx.x / WARP * gridDim.y + blockIdx.y) * WARP + threadIdx.x % WARP; i < count; i += gridDim.y * THREADS) {
        const u32 row = i / QUADS, quad = i % QUADS;
        Partial parts[MAX_CLUSTER];
#pragma unroll
        for (u32 rank = 0; rank < MAX_CLUSTER; ++rank) {
            parts[rank] = Partial::none();
            if (rank < gridDim.y) parts[rank] = {hopper::in_block(rank, outcome.sums[0][row][quad]), hopper::in_block(rank, outcome.joined_statistics[row])};
        }
        store_quad(params.layer, place, row, quad, Partial::join(parts), 1);
    }
    // No block may end while another reads its memory.
    hopper::meet_cluster();
#endif
}

GYRE_KERNEL(THREADS, HEAD > 128 ? 1 : 2) gyre_attention_mma(const AttentionMmaParams params) {
    const AttentionParams& p = params.layer;
    const u32 lane = threadIdx.x % WARP, key_warp = threadIdx.x / WARP / ROW_WARPS;
    const int first_row = threadIdx.x / WARP % ROW_WARPS * 16 + lane / 4;
    Stage* const ring = reinterpret_cast<Stage*>(ptx::dynamic_shared()) + key_warp * STAGES;
    const Place place(p, blockIdx.x / p.row_tiles, blockIdx.x % p.row_tiles, ROWS);

    // Up to the wait, this is arithmetic that a decoding step cannot spare the time for after it.
    if (p.key_counts || params.survey.kinds || p.page_table) pdl_wait();
    const int key_count = p.key_count(place.sequence);
    const Reach first = p.reach(key_count, place.query(p, 0)), last = p.reach(key_count, place.query(p, ROWS - 1));
    const u32 first_tile = first.start / TILE_KEYS, tiles = max(0, divide_up(last.end, TILE_KEYS) - int(first_tile));
    const auto split_start = [&](u32 split) { return first_tile + tiles / gridDim.y * split + min(split, tiles % gridDim.y); };
    const auto own_chunk = [&](const AttentionTensor& cache) {
        return cache.head(place.cache_head, place.cache(p)) + min(int(lane % CHUNKS) * 16, 2 * cache.width - 16);
    };
    Loader loader{TileWalk<TILE_KEYS>(p, params.survey, place, split_start(blockIdx.y), split_start(blockIdx.y + 1)),
                  own_chunk(p.keys), own_chunk(p.values), place.sequence, first.start, last.end};
    loader.look_ahead(p);
    Row rows[2];
    const u8* query_rows[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
        const int row = first_row + 8 * r;
        const float slope = p.log_slope != 0.0f ? p.slope(place.head(p, row)) : p.mask ? 1.0f : 0.0f;
        rows[r] = {place.mask_row(p, row), p.reach(key_count, place.query(p, row)), slope * LOG2_E};
        query_rows[r] = row < place.rows ? place.query_row(p, row) : nullptr;
    }
    if (ROW_WARPS == 1 && !p.page_table && place.row_tile == 0 && loader.is_in_reach()) {
        const AttentionTensor& cache = lane < WARP_KEYS ? p.keys : p.values;
        prefetch(cache.head(place.cache_head, place.cache(p)) + loader.own_key() * cache.strides[0], 2 * cache.width);
    }
    begin_kernel();

    WideQueries<HEAD> wide;
#pragma unroll
    for (int r = 0; r < 2; ++r) wide.load(r, query_rows[r], p.queries.width);
    Step steps[STAGES - 1];
#pragma unroll
    for (int i = 0; i < STAGES - 1; ++i) steps[i] = loader.fetch(p, ring[i]);
    // They are loaded a step ahead, and mean nothing for a step that needs no mask.
    u32 entries[WARP_KEYS / 2] = {};
    const auto load_entries = [&](const Step& step) {
        if (!step.needs_mask) return;
        const int key = step.first_key + int(lane % 4) * 2;
#pragma unroll
        for (int i = 0; i < WARP_KEYS / 2; ++i) {
            if (i / 4 * 8 + i % 2 < p.positions - key) entries[i] = (rows[i / 2 % 2].mask + key)[i / 4 * 8 + i % 2];
        }
    };
    load_entries(steps[0]);
    Queries queries;
    float factors[2], sums[HEAD / 2] = {};
    wide.template narrow<BFLOAT>(p.scale * LOG2_E, queries.operands, factors);
    queries.park();
    const bool has_terms = p.softcap != 0.0f || (!p.mask && p.log_slope != 0.0f);

    RunningSoftmax softmax;
#pragma unroll 1
    for (int stage = 0, spare = STAGES - 1; steps[0].first_key >= 0; spare = stage, stage = stage + 1 == STAGES ? 0 : stage + 1) {
#if GYRE_CP_ASYNC
        ptx::cp_async_wait<STAGES - 2>();
#endif
        // This stage is now whole, and every thread that shares the spare one is done with it.
        if constexpr (ROW_WARPS == 1) __syncwarp(); else __syncthreads();
        const Step step = steps[0];
#pragma unroll
        for (int i = 0; i < STAGES - 2; ++i) steps[i] = steps[i + 1];
        steps[STAGES - 2] = loader.fetch(p, ring[spare]);

        float scores[WARP_KEYS / 2] = {};
        add_scores(scores, queries, ring[stage].keys);
#pragma unroll
        for (int i = 0; i < WARP_KEYS / 2; ++i) scores[i] *= factors[i / 2 % 2];
        u32 kept[WARP_KEYS / 8] = {};
        const bool is_plain = !has_terms && !step.needs_mask && step.present == ~0u && step.first_key >= last.start && step.first_key + WARP_KEYS <= first.end;
        if (!is_plain) add_biases(p, step, rows, entries, scores, kept);
        load_entries(steps[0]);
        softmax.weigh(scores, {1.0f, 1.0f});
        softmax.rescale(sums);
        u32 weights[WARP_KEYS / 16][4];
        narrow_weights<BFLOAT>(scores, weights);
        if (is_plain) add_values<false>(sums, weights, ring[stage].values, kept);
        else add_values<true>(sums, weights, ring[stage].values, kept);
    }

    Outcome& outcome = *reinterpret_cast<Outcome*>(ptx::dynamic_shared());
    __syncthreads();
#pragma unroll
    for (int r = 0; r < 2; ++r) {
        const int row = first_row + 8 * r;
        const bool has_sink = p.sinks && blockIdx.y == 0 && key_warp == 0;
        float2 statistics;
        const float factor = softmax.finish(r, has_sink ? p.sinks + place.head(p, row) : nullptr, statistics);
        if (row >= place.rows) continue;
        if (lane % 4 == 0) outcome.statistics[key_warp][row] = statistics;
        float2* const pairs = reinterpret_cast<float2*>(outcome.sums[key_warp][row]) + lane % 4;
#pragma unroll
        for (int c = 0; c < HEAD / 8; ++c) pairs[4 * c] = make_float2(sums[4 * c + 2 * r] * factor, sums[4 * c + 2 * r + 1] * factor);
    }
    __syncthreads();
    conclude(params, place, outcome);
}
