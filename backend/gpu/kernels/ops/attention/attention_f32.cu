// Attention in F32 with a running softmax. A block takes rows, each one head of one query, that share a cache head.
// It walks its split of the keys a tile at a time, and stages each tile once for all its rows.
//
// The grid's axes are the tiles of rows, the splits, and the parts of values wider than a block holds.
//
// THREADS, BLOCKS: the launch bounds. LANE_ROWS: the rows of a thread. VALUE_SLICES: slices of a result that it holds.
// FLOAT_MASK: whether the mask is F32.
#include "ops/attention/kv_loader.cuh"

// This many lanes share their rows. Each has four of a tile's keys, and then a quad of each slice of the values.
constexpr int LANES = 16;
constexpr int LANE_KEYS = TILE_KEYS / LANES;
constexpr int ROWS = THREADS / LANES * LANE_ROWS;
static_assert(TILE_KEYS == SLICE && LANES == SLICE_QUADS, "weights take the queries' place, and lanes load quads");

struct AttentionF32Params {
    AttentionParams layer;
    // From attention_mask_f16.cu: a byte for each row of an F32 mask. Unless this is null, only the tiles of marked rows run.
    const u8* marks;
    i64 mark_strides[3];
};

struct Row {
    const u8* query;
    const u16* mask;
    // Its number among the rows of the result. It is negative past the last row.
    i64 result;
    Reach reach;
    float slope;

    GYRE_INLINE float bias(int key) const { return FLOAT_MASK ? reinterpret_cast<const float*>(mask)[key] : half_to_float(mask[key]); }
    GYRE_INLINE bool hides(int key) const { return FLOAT_MASK ? bias(key) == minus_infinity() : mask[key] == HIDDEN_BY_MASK; }
};

// A row past the last is a copy of it that reaches no key.
GYRE_INLINE Row describe_row(const AttentionParams& p, const Place& place, int index) {
    Row row;
    row.query = place.query_row(p, index);
    row.mask = place.mask_row(p, index);
    row.result = index < place.rows ? place.result(p, index) : -1;
    row.reach = p.reach(p.key_count(place.sequence), place.query(p, index));
    if (index >= place.rows) row.reach.end = 0;
    row.slope = p.mask || p.log_slope != 0.0f ? p.slope(place.head(p, index)) : 0.0f;
    return row;
}

// Negative if the cache has none.
GYRE_INLINE int cache_row_at(const AttentionParams& p, int sequence, int position) {
    if (position >= p.positions) return -1;
    return p.page_table ? p.row_in_page(p.page_at(sequence, position), position) : position;
}

GYRE_INLINE float dot_quad(const float4& a, const float4& b, float sum) {
    return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

// Adds the products of the first `quads` quads of a thread's queries and keys.
GYRE_INLINE void add_scores(float (&scores)[LANE_ROWS][LANE_KEYS], const SliceRow* queries, const SliceRow* keys, int quads) {
#pragma unroll 1
    for (int quad = 0; quad < quads; ++quad) {
        float4 x[LANE_ROWS];
#pragma unroll
        for (int r = 0; r < LANE_ROWS; ++r) x[r] = queries[r][quad];
#pragma unroll
        for (int k = 0; k < LANE_KEYS; ++k) {
            const float4 key = keys[k * LANES][quad];
#pragma unroll
            for (int r = 0; r < LANE_ROWS; ++r) scores[r][k] = dot_quad(x[r], key, scores[r][k]);
        }
    }
}

GYRE_INLINE void add_values(float4 (&sums)[LANE_ROWS], const SliceRow* weights, const SliceRow* values, int lane) {
#pragma unroll 1
    for (int quad = 0; quad < TILE_KEYS / 4; ++quad) {
        const SliceRow* const four = values + 4 * quad;
        const float4 a = four[0][lane], b = four[1][lane], c = four[2][lane], d = four[3][lane];
#pragma unroll
        for (int r = 0; r < LANE_ROWS; ++r) {
            const float4 w = weights[r][quad];
            sums[r] = scale_add(w.w, d, scale_add(w.z, c, scale_add(w.y, b, scale_add(w.x, a, sums[r]))));
        }
    }
}

GYRE_KERNEL(THREADS, BLOCKS) gyre_attention_f32(const AttentionF32Params params) {
    const AttentionParams& p = params.layer;
    __shared__ SliceRow cache_slice[TILE_KEYS];
    // A slice of the queries, and then the weights.
    __shared__ SliceRow row_slice[ROWS];
    __shared__ Row rows[ROWS];
    __shared__ KeyMark marks[TILE_KEYS];
    // The cache head's keys and values, kept here to spare registers.
    __shared__ const u8* heads[2];
    // The last even and odd tile of which some row saw a key. With two, no thread writes what another has yet to read.
    __shared__ int seen_tiles[2];

    // Neighbours have the same keys and other rows, which halves the cost of their wide loads from shared memory.
    const int lane = threadIdx.x % WARP / 2, my_row = (threadIdx.x / WARP * 2 + threadIdx.x % 2) * LANE_ROWS;
    const Place place(p, blockIdx.x / p.row_tiles, blockIdx.x % p.row_tiles, ROWS);
    const int first_column = blockIdx.z * VALUE_SLICES * SLICE;
    const int value_slices = min(VALUE_SLICES, divide_up(p.values.width - first_column, SLICE));
    begin_kernel();
    if (FLOAT_MASK && params.marks) {
        float marked = 0.0f;
        for (int row = threadIdx.x % WARP; row < ROWS; row += WARP) marked += params.marks[place.mask_offset(p, row, params.mark_strides)];
        if (lane_max(marked) == 0.0f) return;
    }
    if (threadIdx.x < ROWS) rows[threadIdx.x] = describe_row(p, place, threadIdx.x);
    if (threadIdx.x < TILE_KEYS) marks[threadIdx.x] = {-1, 0};
    if (threadIdx.x == 0) {
        const int cache = place.cache(p);
        heads[0] = p.keys.head(place.cache_head, cache);
        heads[1] = p.values.head(place.cache_head, cache);
    }
    if (threadIdx.x < 2) seen_tiles[threadIdx.x] = -1;

    // `largest` is never minus infinity, so that gaps are not NaN. Each lane has its own part of the total.
    float largest[LANE_ROWS], totals[LANE_ROWS];
    float4 sums[VALUE_SLICES][LANE_ROWS] = {};
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r) {
        const bool has_sink = p.sinks && blockIdx.y == 0;
        const float sink = has_sink ? p.sinks[place.head(p, my_row + r)] : LOWEST;
        largest[r] = fmaxf(sink, LOWEST);
        totals[r] = has_sink && lane == 0 ? expf(sink - largest[r]) : 0.0f;
    }
    __syncthreads();

    const int first_tile = rows[0].reach.start / TILE_KEYS;
    const u32 tiles = max(0, divide_up(rows[place.rows - 1].reach.end, TILE_KEYS) - first_tile);
    const int end_tile = first_tile + tiles * (blockIdx.y + 1) / gridDim.y;
#pragma unroll 1
    for (int tile = first_tile + tiles * blockIdx.y / gridDim.y; tile < end_tile; ++tile) {
        const int first_key = tile * TILE_KEYS + lane;
        int cache_rows[LANE_KEYS];
#pragma unroll
        for (int k = 0; k < LANE_KEYS; ++k) cache_rows[k] = cache_row_at(p, place.sequence, first_key + k * LANES);
        // Bit `k * LANE_ROWS + r` says that row r sees key k.
        u32 seen = 0;
#pragma unroll
        for (int i = 0; i < LANE_KEYS * LANE_ROWS; ++i) {
            const Row& row = rows[my_row + i % LANE_ROWS];
            const int key = first_key + i / LANE_ROWS * LANES;
            const bool is_in_reach = (cache_rows[i / LANE_ROWS] >= 0) & (key >= row.reach.start) & (key < row.reach.end);
            // A load that is always in bounds needs no branch, so that all of them are in flight together.
            const bool is_hidden = p.mask ? row.hides(min(key, p.positions - 1)) : false;
            seen |= u32(is_in_reach & !is_hidden) << i;
        }
#pragma unroll
        for (int k = 0; k < LANE_KEYS; ++k) {
            if (seen >> k * LANE_ROWS & ((1 << LANE_ROWS) - 1)) marks[lane + k * LANES] = {tile, cache_rows[k]};
        }
        if (seen) seen_tiles[tile % 2] = tile;
        __syncthreads();
        if (seen_tiles[tile % 2] != tile) continue;

        float scores[LANE_ROWS][LANE_KEYS] = {};
#pragma unroll 1
        for (int first = 0; first < p.keys.width; first += SLICE) {
            const int quad = threadIdx.x % SLICE_QUADS, first_row = threadIdx.x / SLICE_QUADS * LANE_ROWS;
            uint4 x[LANE_ROWS];
#pragma unroll
            for (int r = 0; r < LANE_ROWS; ++r) {
                const RowFormat floats{FORMAT_F32, p.queries.values.has_vec4};
                x[r] = floats.quad(rows[first_row + r].query, first / 4 + quad, p.keys.width);
            }
#pragma unroll
            for (int r = 0; r < LANE_ROWS; ++r) row_slice[first_row + r][quad] = as_floats(x[r]);
            stage_slice<THREADS>(cache_slice, p.keys, {heads[0], marks, tile}, first);
            __syncthreads();
            if (seen) add_scores(scores, row_slice + my_row, cache_slice + lane, min(SLICE_QUADS, divide_up(p.keys.width - first, 4)));
            __syncthreads();
        }

#pragma unroll
        for (int r = 0; r < LANE_ROWS; ++r) {
            const Row& row = rows[my_row + r];
            float top = largest[r];
#pragma unroll
            for (int k = 0; k < LANE_KEYS; ++k) {
                const int key = first_key + k * LANES;
                const float bias = p.mask ? row.bias(min(key, p.positions - 1)) : -fabsf(float(row.reach.position - key));
                float score = scores[r][k] * p.scale;
                if (p.softcap != 0.0f) score = p.softcap * (1.0f - 2.0f / (expf(2.0f * score) + 1.0f));
                scores[r][k] = seen >> (k * LANE_ROWS + r) & 1 ? fmaf(bias, row.slope, score) : __uint_as_float(0xff800000u);
                top = fmaxf(top, scores[r][k]);
            }
#pragma unroll
            for (int mask = 2; mask < WARP; mask *= 2) top = fmaxf(top, shuffle_xor(top, mask));
            const float shrink = expf(largest[r] - top);
#pragma unroll
            for (int slice = 0; slice < VALUE_SLICES; ++slice) {
                float4& sum = sums[slice][r];
                sum = make_float4(sum.x * shrink, sum.y * shrink, sum.z * shrink, sum.w * shrink);
            }
            largest[r] = top;
            float total = 0.0f;
#pragma unroll
            for (int k = 0; k < LANE_KEYS; ++k) {
                const float weight = expf(scores[r][k] - top);
                reinterpret_cast<float*>(row_slice[my_row + r])[lane + k * LANES] = weight;
                total += weight;
            }
            totals[r] = fmaf(totals[r], shrink, total);
        }

#pragma unroll 1
        for (int slice = 0; slice < value_slices; ++slice) {
            if (slice > 0) __syncthreads();
            stage_slice<THREADS>(cache_slice, p.values, {heads[1], marks, tile}, first_column + slice * SLICE);
            __syncthreads();
            float4 parts[LANE_ROWS] = {};
            if (rows[my_row].result >= 0) add_values(parts, row_slice + my_row, cache_slice, lane);
            // Indexing the sums by the slice would put them in memory.
#pragma unroll
            for (int i = 0; i < VALUE_SLICES * LANE_ROWS; ++i) {
                float4& sum = sums[i / LANE_ROWS][i % LANE_ROWS];
                sum = scale_add(i / LANE_ROWS == slice ? 1.0f : 0.0f, parts[i % LANE_ROWS], sum);
            }
        }
    }

#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r) {
#pragma unroll
        for (int mask = 2; mask < WARP; mask *= 2) totals[r] += shuffle_xor(totals[r], mask);
    }
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r) {
        const i64 row = rows[my_row + r].result;
        if (row < 0) continue;
        const i64 part = row * gridDim.y + blockIdx.y;
        if (gridDim.y > 1 && blockIdx.z == 0 && lane == 0) p.statistics[part] = make_float2(largest[r] * LOG2_E, totals[r]);
        const float factor = gridDim.y > 1 || totals[r] == 0.0f ? 1.0f : 1.0f / totals[r];
#pragma unroll
        for (int slice = 0; slice < VALUE_SLICES; ++slice) {
            const float4 sum = sums[slice][r];
            const float quad[4] = {sum.x, sum.y, sum.z, sum.w};
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const int column = first_column + slice * SLICE + 4 * lane + i;
                if (column < p.values.width) (gridDim.y > 1 ? p.split_sums : p.results)[part * p.values.width + column] = quad[i] * factor;
            }
        }
    }
}
