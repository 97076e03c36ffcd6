// Flash attention in F32, without tensor cores. A CTA takes a query tile through its split of the keys, one KV tile at
// a time, and loads each KV tile into shared memory once for all its rows.
//
// The grid's axes are the query tiles, the KV splits, and the column ranges of values that are wider than a CTA holds.
//
// THREADS, BLOCKS: the launch bounds. LANE_ROWS: rows per thread. VALUE_SLICES: slices of an output row that a thread
// accumulates. FLOAT_MASK: whether the mask is F32.
#include "ops/attention/kv_loader.cuh"

// This many lanes share their rows. Each takes four keys of a KV tile for QK, then one vector of each slice of V for
// PV.
constexpr int LANES = 16;
constexpr int LANE_KEYS = TILE_KEYS / LANES;
constexpr int ROWS = THREADS / LANES * LANE_ROWS;
static_assert(TILE_KEYS == SLICE && LANES == SLICE_VECTORS, "probabilities reuse the queries' buffer, and a lane loads one vector");

struct AttentionF32Params {
    AttentionParams common;
    // From attention_mask_f16.cu: a byte for each row of an F32 mask. Unless this is null, only the tiles of marked rows run.
    const u8* marks;
    i64 mark_strides[3];
};

struct Row {
    const u8* query;
    const u16* mask;
    // The row's index in the output. Negative past the last row.
    i64 result;
    KeyRange key_range;
    float slope;

    GYRE_INLINE float bias(int key) const { return FLOAT_MASK ? reinterpret_cast<const float*>(mask)[key] : half_to_float(mask[key]); }
    GYRE_INLINE bool is_masked(int key) const { return FLOAT_MASK ? bias(key) == minus_infinity() : mask[key] == MASKED_F16; }
};

// A row past the last is a copy of it with an empty key range.
GYRE_INLINE Row describe_row(const AttentionParams& p, const QueryTile& q_tile, int index) {
    Row row;
    row.query = q_tile.query_row(p, index);
    row.mask = q_tile.mask_row(p, index);
    row.result = index < q_tile.rows ? q_tile.result(p, index) : -1;
    row.key_range = p.key_range(p.key_count(q_tile.sequence), q_tile.query(p, index));
    if (index >= q_tile.rows) row.key_range.end = 0;
    row.slope = p.mask || p.log_slope != 0.0f ? p.slope(q_tile.head(p, index)) : 0.0f;
    return row;
}

// The cache row of a position. Negative if there is none.
GYRE_INLINE int cache_row_at(const AttentionParams& p, int sequence, int position) {
    if (position >= p.positions) return -1;
    return p.page_table ? p.row_in_page(p.page_at(sequence, position), position) : position;
}

GYRE_INLINE float dot_vector(const float4& a, const float4& b, float sum) {
    return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

// Accumulates the dot products of a thread's queries and keys over their first `vectors` vectors.
GYRE_INLINE void accumulate_qk(float (&scores)[LANE_ROWS][LANE_KEYS], const SliceRow* queries, const SliceRow* keys, int vectors) {
#pragma unroll 1
    for (int vector = 0; vector < vectors; ++vector) {
        float4 x[LANE_ROWS];
#pragma unroll
        for (int r = 0; r < LANE_ROWS; ++r) x[r] = queries[r][vector];
#pragma unroll
        for (int k = 0; k < LANE_KEYS; ++k) {
            const float4 key = keys[k * LANES][vector];
#pragma unroll
            for (int r = 0; r < LANE_ROWS; ++r) scores[r][k] = dot_vector(x[r], key, scores[r][k]);
        }
    }
}

GYRE_INLINE void accumulate_pv(float4 (&acc)[LANE_ROWS], const SliceRow* probs, const SliceRow* values, int lane) {
#pragma unroll 1
    for (int vector = 0; vector < TILE_KEYS / 4; ++vector) {
        const SliceRow* const four = values + 4 * vector;
        const float4 a = four[0][lane], b = four[1][lane], c = four[2][lane], d = four[3][lane];
#pragma unroll
        for (int r = 0; r < LANE_ROWS; ++r) {
            const float4 w = probs[r][vector];
            acc[r] = scale_add(w.w, d, scale_add(w.z, c, scale_add(w.y, b, scale_add(w.x, a, acc[r]))));
        }
    }
}

GYRE_KERNEL(THREADS, BLOCKS) gyre_attention_f32(const AttentionF32Params params) {
    const AttentionParams& p = params.common;
    __shared__ SliceRow cache_slice[TILE_KEYS];
    // Holds a slice of the queries, and later the probabilities.
    __shared__ SliceRow row_slice[ROWS];
    __shared__ Row rows[ROWS];
    __shared__ KeyMark marks[TILE_KEYS];
    // The addresses of the KV head's keys and values, kept here to save registers.
    __shared__ const u8* heads[2];
    // The last even and the last odd tile in which some row attended to a key. With two, no thread overwrites what
    // another has yet to read.
    __shared__ int visible_tiles[2];

    // Neighbouring lanes have the same keys and different rows, which halves the cost of their vector loads from shared
    // memory.
    const int lane = threadIdx.x % WARP / 2, my_row = (threadIdx.x / WARP * 2 + threadIdx.x % 2) * LANE_ROWS;
    const QueryTile q_tile(p, blockIdx.x / p.row_tiles, blockIdx.x % p.row_tiles, ROWS);
    const int first_column = blockIdx.z * VALUE_SLICES * SLICE;
    const int value_slices = min(VALUE_SLICES, divide_up(p.values.width - first_column, SLICE));
    begin_kernel();
    if (FLOAT_MASK && params.marks) {
        float marked = 0.0f;
        for (int row = threadIdx.x % WARP; row < ROWS; row += WARP) marked += params.marks[q_tile.mask_offset(p, row, params.mark_strides)];
        if (lane_max(marked) == 0.0f) return;
    }
    if (threadIdx.x < ROWS) rows[threadIdx.x] = describe_row(p, q_tile, threadIdx.x);
    if (threadIdx.x < TILE_KEYS) marks[threadIdx.x] = {-1, 0};
    if (threadIdx.x == 0) {
        const int cache = q_tile.cache(p);
        heads[0] = p.keys.head(q_tile.cache_head, cache);
        heads[1] = p.values.head(q_tile.cache_head, cache);
    }
    if (threadIdx.x < 2) visible_tiles[threadIdx.x] = -1;

    // `row_max` is never minus infinity, so that differences are not NaN. Each lane holds its own part of `row_sum`.
    float row_max[LANE_ROWS], row_sum[LANE_ROWS];
    float4 acc[VALUE_SLICES][LANE_ROWS] = {};
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r) {
        const bool has_sink = p.sinks && blockIdx.y == 0;
        const float sink = has_sink ? p.sinks[q_tile.head(p, my_row + r)] : LOWEST;
        row_max[r] = fmaxf(sink, LOWEST);
        row_sum[r] = has_sink && lane == 0 ? expf(sink - row_max[r]) : 0.0f;
    }
    __syncthreads();

    const int first_tile = rows[0].key_range.start / TILE_KEYS;
    const u32 tiles = max(0, divide_up(rows[q_tile.rows - 1].key_range.end, TILE_KEYS) - first_tile);
    const int end_tile = first_tile + tiles * (blockIdx.y + 1) / gridDim.y;
#pragma unroll 1
    for (int tile = first_tile + tiles * blockIdx.y / gridDim.y; tile < end_tile; ++tile) {
        const int first_key = tile * TILE_KEYS + lane;
        int cache_rows[LANE_KEYS];
#pragma unroll
        for (int k = 0; k < LANE_KEYS; ++k) cache_rows[k] = cache_row_at(p, q_tile.sequence, first_key + k * LANES);
        // Bit `k * LANE_ROWS + r` is set if row r attends to key k.
        u32 visible = 0;
#pragma unroll
        for (int i = 0; i < LANE_KEYS * LANE_ROWS; ++i) {
            const Row& row = rows[my_row + i % LANE_ROWS];
            const int key = first_key + i / LANE_ROWS * LANES;
            const bool is_in_range = (cache_rows[i / LANE_ROWS] >= 0) & (key >= row.key_range.start) & (key < row.key_range.end);
            // A load that is always in bounds needs no branch, so that all of them are in flight together.
            const bool is_masked = p.mask ? row.is_masked(min(key, p.positions - 1)) : false;
            visible |= u32(is_in_range & !is_masked) << i;
        }
#pragma unroll
        for (int k = 0; k < LANE_KEYS; ++k) {
            if (visible >> k * LANE_ROWS & ((1 << LANE_ROWS) - 1)) marks[lane + k * LANES] = {tile, cache_rows[k]};
        }
        if (visible) visible_tiles[tile % 2] = tile;
        __syncthreads();
        if (visible_tiles[tile % 2] != tile) continue;

        float scores[LANE_ROWS][LANE_KEYS] = {};
#pragma unroll 1
        for (int first = 0; first < p.keys.width; first += SLICE) {
            const int vector = threadIdx.x % SLICE_VECTORS, first_row = threadIdx.x / SLICE_VECTORS * LANE_ROWS;
            uint4 x[LANE_ROWS];
#pragma unroll
            for (int r = 0; r < LANE_ROWS; ++r) {
                const RowFormat floats{FORMAT_F32, p.queries.values.has_vec4};
                x[r] = floats.vec4(rows[first_row + r].query, first / 4 + vector, p.keys.width);
            }
#pragma unroll
            for (int r = 0; r < LANE_ROWS; ++r) row_slice[first_row + r][vector] = as_floats(x[r]);
            stage_slice<THREADS>(cache_slice, p.keys, {heads[0], marks, tile}, first);
            __syncthreads();
            if (visible) accumulate_qk(scores, row_slice + my_row, cache_slice + lane, min(SLICE_VECTORS, divide_up(p.keys.width - first, 4)));
            __syncthreads();
        }

#pragma unroll
        for (int r = 0; r < LANE_ROWS; ++r) {
            const Row& row = rows[my_row + r];
            float maximum = row_max[r];
#pragma unroll
            for (int k = 0; k < LANE_KEYS; ++k) {
                const int key = first_key + k * LANES;
                const float bias = p.mask ? row.bias(min(key, p.positions - 1)) : -fabsf(float(row.key_range.position - key));
                float score = scores[r][k] * p.scale;
                if (p.softcap != 0.0f) score = p.softcap * (1.0f - 2.0f / (expf(2.0f * score) + 1.0f));
                scores[r][k] = visible >> (k * LANE_ROWS + r) & 1 ? fmaf(bias, row.slope, score) : __uint_as_float(0xff800000u);
                maximum = fmaxf(maximum, scores[r][k]);
            }
#pragma unroll
            for (int mask = 2; mask < WARP; mask *= 2) maximum = fmaxf(maximum, shuffle_xor(maximum, mask));
            const float correction = expf(row_max[r] - maximum);
#pragma unroll
            for (int slice = 0; slice < VALUE_SLICES; ++slice) {
                float4& sum = acc[slice][r];
                sum = make_float4(sum.x * correction, sum.y * correction, sum.z * correction, sum.w * correction);
            }
            row_max[r] = maximum;
            float total = 0.0f;
#pragma unroll
            for (int k = 0; k < LANE_KEYS; ++k) {
                const float prob = expf(scores[r][k] - maximum);
                reinterpret_cast<float*>(row_slice[my_row + r])[lane + k * LANES] = prob;
                total += prob;
            }
            row_sum[r] = fmaf(row_sum[r], correction, total);
        }

#pragma unroll 1
        for (int slice = 0; slice < value_slices; ++slice) {
            if (slice > 0) __syncthreads();
            stage_slice<THREADS>(cache_slice, p.values, {heads[1], marks, tile}, first_column + slice * SLICE);
            __syncthreads();
            float4 parts[LANE_ROWS] = {};
            if (rows[my_row].result >= 0) accumulate_pv(parts, row_slice + my_row, cache_slice, lane);
            // Indexing the accumulators by `slice` would move them to local memory.
#pragma unroll
            for (int i = 0; i < VALUE_SLICES * LANE_ROWS; ++i) {
                float4& sum = acc[i / LANE_ROWS][i % LANE_ROWS];
                sum = scale_add(i / LANE_ROWS == slice ? 1.0f : 0.0f, parts[i % LANE_ROWS], sum);
            }
        }
    }

#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r) {
#pragma unroll
        for (int mask = 2; mask < WARP; mask *= 2) row_sum[r] += shuffle_xor(row_sum[r], mask);
    }
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r) {
        const i64 row = rows[my_row + r].result;
        if (row < 0) continue;
        const i64 part = row * gridDim.y + blockIdx.y;
        if (gridDim.y > 1 && blockIdx.z == 0 && lane == 0) p.statistics[part] = make_float2(row_max[r] * LOG2_E, row_sum[r]);
        const float factor = gridDim.y > 1 || row_sum[r] == 0.0f ? 1.0f : 1.0f / row_sum[r];
#pragma unroll
        for (int slice = 0; slice < VALUE_SLICES; ++slice) {
            const float4 sum = acc[slice][r];
            const float vector[4] = {sum.x, sum.y, sum.z, sum.w};
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const int column = first_column + slice * SLICE + 4 * lane + i;
                if (column < p.values.width) (gridDim.y > 1 ? p.split_acc : p.results)[part * p.values.width + column] = vector[i] * factor;
            }
        }
    }
}
