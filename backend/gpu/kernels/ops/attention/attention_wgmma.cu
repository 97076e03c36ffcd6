// Attention for Hopper over an F16 cache: tensor copies and warpgroup products.
//
// One warp feeds rings of keys and values. Two warpgroups have 64 rows each, with their queries in registers. Each
// starts the scores of a tile together with the values of the tile before, and then lets the other do so, so that
// the matrix cores work for one while the other takes exponentials.
//
// HEAD: the most values in a key or a value. STAGES: the length of the rings. A mask comes with its survey.
#include "arch/hopper.cuh"
#include "ops/attention/mask_map.cuh"
#include "ops/attention/online_softmax.cuh"

using namespace hopper;

struct AttentionWgmmaParams {
    TensorMap keys;
    TensorMap values;
    AttentionParams layer;
    MaskMap survey;
    // The row of the result that each split row belongs to, or -1.
    i64* targets;
    // Tiles of rows. Each is one piece of work, but for the last `split_tiles`, which are `splits` each.
    u32 tiles;
    u32 split_tiles;
    u32 splits;
    // This many cache heads take turns with their tiles. It divides their number.
    u32 band;

    GYRE_INLINE u32 pieces() const { return tiles + split_tiles * (splits - 1); }
};

constexpr int CONSUMERS = 2;
constexpr int ROWS = CONSUMERS * 64;
constexpr int KEYS = SURVEY_KEYS;
// A box is 128 bytes of each of a tile's rows.
constexpr int BOXES = HEAD / 64;
constexpr int BOX_BYTES = KEYS * 128;
// Named barriers, one of each kind for each consumer.
constexpr int TURN = 1, CLEARED = TURN + CONSUMERS;

using Tile = uint4[BOXES][KEYS][8];

struct Gates {
    MBarrier filled[STAGES];
    MBarrier emptied[STAGES];
};

struct Shared {
    Tile keys[STAGES];
    Tile values[STAGES];
    Gates key_gates;
    Gates value_gates;
};

struct Piece {
    // The tile's number among the split ones. It is negative for a whole one.
    int slot;
    u32 split;
    Place place;

    static GYRE_INLINE Place place_of(const AttentionWgmmaParams& p, u32 tile) {
        const u32 turn = tile / p.band;
        return Place(p.layer, turn / p.layer.row_tiles * p.band + tile % p.band, turn % p.layer.row_tiles, ROWS);
    }

    GYRE_INLINE Piece(const AttentionWgmmaParams& p, u32 index)
        : slot(index < p.tiles - p.split_tiles ? -1 : int((index - (p.tiles - p.split_tiles)) % p.split_tiles)),
          split(slot < 0 ? 0 : (index - (p.tiles - p.split_tiles)) / p.split_tiles),
          place(place_of(p, index - split * p.split_tiles)) {}

    GYRE_INLINE int end_of(const AttentionParams& p, int row) const { return p.reach(p.positions, place.query(p, row)).end; }

    GYRE_INLINE TileWalk<KEYS> walk(const AttentionWgmmaParams& p) const {
        const u32 tiles = divide_up(end_of(p.layer, ROWS - 1), KEYS), splits = slot < 0 ? 1 : p.splits;
        return TileWalk<KEYS>(p.layer, p.survey, place, tiles * split / splits, tiles * (split + 1) / splits);
    }
};

GYRE_INLINE void produce(const AttentionWgmmaParams& p, Shared& shared) {
    PipelineState<STAGES> at;
    pdl_wait();
    for (u32 index = blockIdx.x; index < p.pieces(); index += gridDim.x) {
        const Piece piece(p, index);
        const int cache = piece.place.cache(p.layer);
        TileWalk<KEYS> walk = piece.walk(p);
        for (int tile = walk.next(); tile >= 0; tile = walk.next(), at.advance()) {
            const auto fill = [&](Tile& to, Gates& gates, const TensorMap& map) {
                gates.emptied[at.stage].wait(at.parity ^ 1);
                gates.filled[at.stage].arrive_expecting(sizeof(Tile));
#pragma unroll
                for (int box = 0; box < BOXES; ++box) {
                    tma_load_4d(to[box], map, 128 * box, tile * KEYS, piece.place.cache_head, cache, gates.filled[at.stage]);
                }
            };
            if (threadIdx.x == 0) {
                fill(shared.keys[at.stage], shared.key_gates, p.keys);
                fill(shared.values[at.stage], shared.value_gates, p.values);
            }
            __syncwarp();
        }
    }
    pdl_launch_dependents();
}

GYRE_INLINE void start_scores(float (&scores)[KEYS / 2], const u32 (&queries)[HEAD / 16][4], const Tile& keys, bool has_biases) {
    const u64 operand = smem_descriptor(keys);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < HEAD / 16; ++k) wgmma_f16<false>(scores, queries[k], operand + (k / 4 * BOX_BYTES + k % 4 * 32) / 16, k > 0 || has_biases);
    wgmma_commit();
}

GYRE_INLINE void start_sums(float (&sums)[HEAD / 2], const u32 (&weights)[KEYS / 16][4], const Tile& values) {
    const u64 operand = transposed_smem_descriptor(values, BOX_BYTES);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < KEYS / 16; ++k) wgmma_f16<true>(sums, weights[k], operand + k * 128, true);
    wgmma_commit();
}

// Starts two rows' scores, which lack their factors, at their mask from `key` on.
GYRE_INLINE void load_mask(float (&scores)[KEYS / 2], const float (&factors)[2], const u16* const (&rows)[2], int key, int positions) {
    u32 pairs[KEYS / 4];
#pragma unroll
    for (int i = 0; i < KEYS / 4; ++i) {
        pairs[i] = i / 2 * 8 < positions - key ? reinterpret_cast<const u32*>(rows[i % 2] + key)[i / 2 * 4] : HIDDEN_BY_MASK * 0x10001u;
    }
    const float gains[2] = {LOG2_E * ptx::reciprocal(factors[0]), LOG2_E * ptx::reciprocal(factors[1])};
#pragma unroll
    for (int i = 0; i < KEYS / 2; ++i) scores[i] = half_to_float(u16(pairs[i / 2] >> i % 2 * 16)) * gains[i / 2 % 2];
}

// No mask or weight cancels a NaN, so each thread wipes one key and its value unless some row sees them.
GYRE_INLINE void clear_unseen(Tile& keys, Tile& values, bool is_seen, int consumer) {
    const u32 key = threadIdx.x % WARPGROUP;
    if (!is_seen) {
#pragma unroll
        for (u32 i = 0; i < 8 * BOXES; ++i) keys[i / 8][key][(i ^ key) % 8] = values[i / 8][key][(i ^ key) % 8] = make_uint4(0, 0, 0, 0);
    }
    fence_proxy_async();
    sync_named(CLEARED + consumer, WARPGROUP);
}

GYRE_INLINE void store_rows(const AttentionWgmmaParams& p, const Piece& piece, int first_row, const float (&sums)[HEAD / 2], const RunningSoftmax& softmax) {
    const AttentionParams& layer = p.layer;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
        const int row = first_row + 8 * r;
        const i64 result = piece.place.result(layer, row), split_row = i64(piece.slot) * ROWS + row;
        float2 statistics;
        float factor = softmax.finish(r, layer.sinks && piece.split == 0 ? layer.sinks + piece.place.head(layer, row) : nullptr, statistics);
        float* to = layer.results + result * layer.values.width;
        if (piece.slot < 0) {
            factor *= normalizer(statistics.y);
        } else {
            to = layer.split_sums + (split_row * p.splits + piece.split) * layer.values.width;
            if (threadIdx.x % 4 == 0) layer.statistics[split_row * p.splits + piece.split] = statistics;
            if (threadIdx.x % 4 == 0 && piece.split == 0) p.targets[split_row] = row < piece.place.rows ? result : -1;
        }
        const int columns = row < piece.place.rows ? layer.values.width : 0;
#pragma unroll
        for (int c = 0; c < HEAD / 8; ++c) {
            const float2 pair = make_float2(sums[4 * c + 2 * r] * factor, sums[4 * c + 2 * r + 1] * factor);
            if (8 * c < columns) reinterpret_cast<float2*>(to)[4 * c + threadIdx.x % 4] = pair;
        }
    }
}

GYRE_INLINE void consume(const AttentionWgmmaParams& p, Shared& shared, int consumer) {
    const AttentionParams& layer = p.layer;
    const int lane = threadIdx.x % WARP, first_row = (threadIdx.x - WARPGROUP) / WARP * 16 + lane / 4;
    WideQueries<HEAD> wide;
    const auto load_queries = [&](u32 index) {
        const Place place = Piece(p, min(index, p.pieces() - 1)).place;
#pragma unroll
        for (int r = 0; r < 2; ++r) wide.load(r, index < p.pieces() ? place.query_row(layer, first_row + 8 * r) : nullptr, layer.queries.width);
    };
    const auto release = [&](Gates& gates, u32 stage) {
        if (lane == 0) gates.emptied[stage].arrive();
    };

    // A survey lets this kernel start only once the queries are written, so they can load while it runs.
    if (!layer.mask) pdl_wait();
    load_queries(blockIdx.x);
    pdl_wait();
    if (consumer == 1) arrive_named(TURN, CONSUMERS * WARPGROUP);

    PipelineState<STAGES> at;
    for (u32 index = blockIdx.x; index < p.pieces(); index += gridDim.x) {
        const Piece piece(p, index);
        TileWalk<KEYS> walk = piece.walk(p);
        int tile = walk.next();
        const int common_end = piece.end_of(layer, 0);
        u32 queries[HEAD / 16][4], weights[KEYS / 16][4];
        float factors[2], scores[KEYS / 2] = {}, sums[HEAD / 2] = {};
        wide.narrow<false>(layer.scale * LOG2_E, queries, factors);
        RunningSoftmax softmax;

        // Waits for the tile's keys, and returns whether the scores now hold biases.
        const auto prepare = [&] {
            const int key = tile * KEYS + lane % 4 * 2;
            const bool needs_mask = walk.needs_mask(layer, tile), is_cut = (tile + 1) * KEYS > common_end;
            if (needs_mask) {
                const u32 own_key = threadIdx.x % WARPGROUP;
                const u8 seen = p.survey.seen[i64(MaskMap::first_patch(layer, piece.place) + tile) * (KEYS / 8) + own_key / 8];
                load_mask(scores, factors, {piece.place.mask_row(layer, first_row), piece.place.mask_row(layer, first_row + 8)}, key, layer.positions);
                shared.key_gates.filled[at.stage].wait(at.parity);
                shared.value_gates.filled[at.stage].wait(at.parity);
                clear_unseen(shared.keys[at.stage], shared.values[at.stage], seen >> own_key % 8 & 1, consumer);
            } else if (is_cut) {
                const int ends[2] = {piece.end_of(layer, first_row) - key, piece.end_of(layer, first_row + 8) - key};
#pragma unroll
                for (int i = 0; i < KEYS / 2; ++i) scores[i] = i / 4 * 8 + i % 2 < ends[i / 2 % 2] ? 0.0f : minus_infinity();
            }
            shared.key_gates.filled[at.stage].wait(at.parity);
            return needs_mask || is_cut;
        };

        if (tile >= 0) {
            start_scores(scores, queries, shared.keys[at.stage], prepare());
            wgmma_wait<0>();
            pin(scores);
            release(shared.key_gates, at.stage);
            softmax.weigh(scores, factors);
            narrow_weights<false>(scores, weights);
#pragma unroll 1
            while ((tile = walk.next()) >= 0) {
                shared.value_gates.filled[at.stage].wait(at.parity);
                const u32 before = at.stage;
                at.advance();
                const bool has_biases = prepare();
                sync_named(TURN + consumer, CONSUMERS * WARPGROUP);
                start_scores(scores, queries, shared.keys[at.stage], has_biases);
                start_sums(sums, weights, shared.values[before]);
                arrive_named(TURN + (consumer ^ 1), CONSUMERS * WARPGROUP);
                wgmma_wait<1>();
                pin(scores);
                release(shared.key_gates, at.stage);
                softmax.weigh(scores, factors);
                pin(scores);
                wgmma_wait<0>();
                pin(sums);
                release(shared.value_gates, before);
                narrow_weights<false>(scores, weights);
                softmax.rescale(sums);
            }
            shared.value_gates.filled[at.stage].wait(at.parity);
            start_sums(sums, weights, shared.values[at.stage]);
            load_queries(index + gridDim.x);
            wgmma_wait<0>();
            pin(sums);
            release(shared.value_gates, at.stage);
            at.advance();
        } else {
            load_queries(index + gridDim.x);
        }
        store_rows(p, piece, first_row, sums, softmax);
    }
}

GYRE_KERNEL((1 + CONSUMERS) * WARPGROUP, 1) gyre_attention_wgmma(const __grid_constant__ AttentionWgmmaParams p) {
    Shared& shared = *reinterpret_cast<Shared*>(ptx::dynamic_shared());
    // The shuffle tells the compiler that a warp agrees on its role.
    const int warp = __shfl_sync(0xffffffffu, threadIdx.x / WARP, 0), role = warp / (WARPGROUP / WARP);
    if (threadIdx.x < STAGES) {
        prefetch_map(p.keys);
        prefetch_map(p.values);
        shared.key_gates.filled[threadIdx.x].init(1);
        shared.value_gates.filled[threadIdx.x].init(1);
        shared.key_gates.emptied[threadIdx.x].init(ROWS / 16);
        shared.value_gates.emptied[threadIdx.x].init(ROWS / 16);
        MBarrier::publish();
    }
    __syncthreads();
    if (role == 0) {
        shrink_registers<24>();
        if (warp == 0) produce(p, shared);
    } else {
        grow_registers<240>();
        consume(p, shared, role - 1);
    }
}
