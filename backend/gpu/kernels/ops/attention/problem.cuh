// The argument that all attention kernels share, and their common helpers.
#pragma once
#include "formats/floats.cuh"

constexpr float LOWEST = -3.402823466e38f;
constexpr float LOG2_E = 1.44269504089f;
constexpr u16 MASKED_F16 = 0xfc00;

GYRE_INLINE float minus_infinity() { return __uint_as_float(0xff800000u); }

// The queries, the keys or the values.
struct AttentionTensor {
    const u8* data;
    RowFormat values;
    i64 strides[3];
    int width;
    int row_bytes;

    GYRE_INLINE const u8* head(int plane, int volume) const { return data + plane * strides[1] + volume * strides[2]; }
};

// A query's position, and the range of key positions that it may attend to.
struct KeyRange {
    int position;
    int start;
    int end;
};

struct AttentionParams {
    AttentionTensor queries;
    AttentionTensor keys;
    AttentionTensor values;
    // These four may be null.
    const u8* mask;
    const float* sinks;
    const int* page_table;
    const int* key_counts;
    float* results;
    // Split-KV outputs for attention_merge.cu: each row's unnormalized accumulators for each split, and their
    // statistics as in `Partial`.
    float* split_acc;
    float2* statistics;
    i64 mask_strides[3];
    int mask_planes;
    int mask_volumes;
    int query_count;
    int heads;
    int gqa_ratio;
    int row_tiles;
    int sequences_per_cache;
    int cache_rows;
    int positions;
    int page_size;
    // Whether the page table may be read before the PDL wait.
    int is_table_ready;
    // How far a query attends on either side of its position.
    int window_left;
    int window_right;
    // With a soft cap, the scale is divided by it.
    float scale;
    float softcap;
    // ALiBi: the logarithm of the first head's slope, and the number of heads rounded down to a power of two.
    float log_slope;
    int heads_pow2;

    GYRE_INLINE int key_count(int sequence) const { return key_counts ? max(0, min(key_counts[sequence], positions)) : positions; }

    GYRE_INLINE KeyRange key_range(int keys, int query) const {
        const int position = keys - query_count + query;
        return {position, max(0, position - window_left), max(0, min(keys, position + window_right + 1))};
    }

    GYRE_INLINE float slope(int head) const {
        return expf(log_slope * (head < heads_pow2 ? float(head) + 1.0f : float(head - heads_pow2) + 0.5f));
    }

    // The entry of the page table for a position, which must be one of the sequence's.
    GYRE_INLINE int page_at(int sequence, int position) const {
        if (page_size == 1) return page_table[i64(sequence) * positions + position];
        return page_table[i64(sequence) * (positions / page_size) + position / page_size];
    }

    // The cache row of a position in `page`. Negative if there is none.
    GYRE_INLINE int row_in_page(int page, int position) const {
        const i64 row = page_size == 1 ? page : i64(page) * page_size + position % page_size;
        return page >= 0 && row < cache_rows ? int(row) : -1;
    }

    // Both in one, for a row list, which is a table of one-row pages. The position may lie past the last.
    GYRE_INLINE int listed_row(int sequence, int position) const {
        const int row = page_table[i64(sequence) * positions + min(position, positions - 1)];
        return position < positions && u32(row) < u32(cache_rows) ? row : -1;
    }
};

// A tile of rows that share a KV head, where a row is one head of one query. Rows count through the heads of a GQA
// group first, then through the queries. An index past the last row is clamped to it.
struct QueryTile {
    int sequence;
    int cache_head;
    int row_tile;
    int first_row;
    int rows;

    // `cache` numbers the KV heads of all sequences. Later queries attend to more keys, so they come first in `order`.
    GYRE_INLINE QueryTile(const AttentionParams& p, u32 cache, int order, int tile_rows) {
        const u32 cache_heads = u32(p.heads) / u32(p.gqa_ratio);
        sequence = cache / cache_heads;
        cache_head = cache % cache_heads;
        row_tile = p.row_tiles - 1 - order;
        first_row = row_tile * tile_rows;
        rows = min(tile_rows, p.query_count * p.gqa_ratio - first_row);
    }

    GYRE_INLINE u32 flat(int row) const { return first_row + min(row, rows - 1); }
    GYRE_INLINE int query(const AttentionParams& p, int row) const { return flat(row) / u32(p.gqa_ratio); }
    GYRE_INLINE int head(const AttentionParams& p, int row) const { return cache_head * p.gqa_ratio + flat(row) % u32(p.gqa_ratio); }
    GYRE_INLINE int cache(const AttentionParams& p) const { return u32(sequence) / u32(p.sequences_per_cache); }

    // The row's index in the output.
    GYRE_INLINE i64 result(const AttentionParams& p, int row) const { return (i64(sequence) * p.query_count + query(p, row)) * p.heads + head(p, row); }

    GYRE_INLINE const u8* query_row(const AttentionParams& p, int row) const {
        return p.queries.head(head(p, row), sequence) + query(p, row) * p.queries.strides[0];
    }

    GYRE_INLINE i64 mask_offset(const AttentionParams& p, int row, const i64 (&strides)[3]) const {
        const u32 plane = u32(head(p, row)) % u32(p.mask_planes), volume = u32(sequence) % u32(p.mask_volumes);
        return query(p, row) * strides[0] + plane * strides[1] + volume * strides[2];
    }

    GYRE_INLINE const u16* mask_row(const AttentionParams& p, int row) const { return reinterpret_cast<const u16*>(p.mask + mask_offset(p, row, p.mask_strides)); }
};

GYRE_INLINE float4 scale_add(float factor, const float4& a, const float4& b) {
    return make_float4(fmaf(factor, a.x, b.x), fmaf(factor, a.y, b.y), fmaf(factor, a.z, b.z), fmaf(factor, a.w, b.w));
}

// Four of a row's unnormalized outputs, over a subset of its keys.
struct Partial {
    float4 acc;
    // The softmax's reference score in log2 units, and the sum of the exponentials relative to it.
    float2 statistics;

    static GYRE_INLINE Partial none() { return {make_float4(0.0f, 0.0f, 0.0f, 0.0f), make_float2(LOWEST, 0.0f)}; }

    GYRE_INLINE float4 scaled(float factor) const { return make_float4(acc.x * factor, acc.y * factor, acc.z * factor, acc.w * factor); }

    template <int Count>
    static GYRE_INLINE Partial merge(const Partial (&parts)[Count]) {
        if constexpr (Count == 1) return parts[0];
        Partial merged = none();
#pragma unroll
        for (int i = 0; i < Count; ++i) merged.statistics.x = fmaxf(merged.statistics.x, parts[i].statistics.x);
#pragma unroll
        for (int i = 0; i < Count; ++i) {
            const float weight = power_of_two(parts[i].statistics.x - merged.statistics.x);
            merged.acc = scale_add(weight, parts[i].acc, merged.acc);
            merged.statistics.y = fmaf(weight, parts[i].statistics.y, merged.statistics.y);
        }
        return merged;
    }
};
