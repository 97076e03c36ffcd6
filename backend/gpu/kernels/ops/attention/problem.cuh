// What every attention kernel knows about its layer.
#pragma once
#include "formats/floats.cuh"

constexpr float LOWEST = -3.402823466e38f;
constexpr float LOG2_E = 1.44269504089f;
constexpr u16 HIDDEN_BY_MASK = 0xfc00;

GYRE_INLINE float minus_infinity() { return __uint_as_float(0xff800000u); }

// The queries, the keys or the values.
struct AttentionTensor {
    const u8* data;
    RowFormat values;
    i64 strides[3];
    int width;

    GYRE_INLINE const u8* head(int plane, int volume) const { return data + plane * strides[1] + volume * strides[2]; }
};

// Where a query stands, and the positions that it may see.
struct Reach {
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
    // For attention_merge.cu: each split row's sums for each split, and their statistics as `Partial` has them.
    float* split_sums;
    float2* statistics;
    i64 mask_strides[3];
    int mask_planes;
    int mask_volumes;
    int query_count;
    int heads;
    int group;
    int row_tiles;
    int sequences_per_cache;
    int cache_rows;
    int positions;
    int page_size;
    // How far a query sees on either side of its position.
    int behind;
    int ahead;
    // With a soft cap, the scale is divided by it.
    float scale;
    float softcap;
    // The logarithm of the first head's slope, and the largest power of two among the heads.
    float log_slope;
    int whole_heads;

    GYRE_INLINE int key_count(int sequence) const { return key_counts ? max(0, min(key_counts[sequence], positions)) : positions; }

    GYRE_INLINE Reach reach(int keys, int query) const {
        const int position = keys - query_count + query;
        return {position, max(0, position - behind), max(0, min(keys, position + ahead + 1))};
    }

    GYRE_INLINE float slope(int head) const {
        return expf(log_slope * (head < whole_heads ? float(head) + 1.0f : float(head - whole_heads) + 0.5f));
    }

    // The entry of the page table for a position, which must be one of the sequence's.
    GYRE_INLINE int page_at(int sequence, int position) const {
        return page_table[i64(sequence) * (positions / page_size) + position / page_size];
    }

    // Negative if the cache has none.
    GYRE_INLINE int row_in_page(int page, int position) const {
        const i64 row = i64(page) * page_size + position % page_size;
        return page >= 0 && row < cache_rows ? int(row) : -1;
    }
};

// A tile of rows, each one head of one query, that share a cache head. Rows count through the heads of a group
// first and then through the queries. A row past the last stands for the last.
struct Place {
    int sequence;
    int cache_head;
    int row_tile;
    int first_row;
    int rows;

    // `cache` counts the cache heads of all sequences. Later queries see more keys, so they have the first turns.
    GYRE_INLINE Place(const AttentionParams& p, u32 cache, int turn, int tile_rows) {
        const u32 cache_heads = u32(p.heads) / u32(p.group);
        sequence = cache / cache_heads;
        cache_head = cache % cache_heads;
        row_tile = p.row_tiles - 1 - turn;
        first_row = row_tile * tile_rows;
        rows = min(tile_rows, p.query_count * p.group - first_row);
    }

    GYRE_INLINE u32 flat(int row) const { return first_row + min(row, rows - 1); }
    GYRE_INLINE int query(const AttentionParams& p, int row) const { return flat(row) / u32(p.group); }
    GYRE_INLINE int head(const AttentionParams& p, int row) const { return cache_head * p.group + flat(row) % u32(p.group); }
    GYRE_INLINE int cache(const AttentionParams& p) const { return u32(sequence) / u32(p.sequences_per_cache); }

    // Its number among the rows of the result.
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

// Four of a row's sums over some of its keys.
struct Partial {
    float4 sums;
    // The score, as a power of two, that weighs 1, and the total of the weights.
    float2 statistics;

    static GYRE_INLINE Partial none() { return {make_float4(0.0f, 0.0f, 0.0f, 0.0f), make_float2(LOWEST, 0.0f)}; }

    GYRE_INLINE float4 scaled(float factor) const { return make_float4(sums.x * factor, sums.y * factor, sums.z * factor, sums.w * factor); }

    template <int Count>
    static GYRE_INLINE Partial join(const Partial (&parts)[Count]) {
        if constexpr (Count == 1) return parts[0];
        Partial whole = none();
#pragma unroll
        for (int i = 0; i < Count; ++i) whole.statistics.x = fmaxf(whole.statistics.x, parts[i].statistics.x);
#pragma unroll
        for (int i = 0; i < Count; ++i) {
            const float weight = power_of_two(parts[i].statistics.x - whole.statistics.x);
            whole.sums = scale_add(weight, parts[i].sums, whole.sums);
            whole.statistics.y = fmaf(weight, parts[i].statistics.y, whole.statistics.y);
        }
        return whole;
    }
};
