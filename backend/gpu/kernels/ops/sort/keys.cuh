// The argument that the kernels for long rows share.
//
// They order keys that hold a value's `sort_key` above its column. No two keys of a row are equal, so equal values keep
// their order whatever the algorithm does.
#pragma once
#include "tile/indexer.cuh"
#include "tile/sort_key.cuh"

constexpr u64 NO_KEY = ~0ull;

struct SortParams {
    const u8* x;
    Indexer x_rows;
    // The keys that the previous launch left. If null, keys are made from `x`.
    const u64* keys;
    // Where this launch leaves its keys. If null, it is the last, and writes the results.
    u64* next_keys;
    int* results;
    // The row of `x` and of the results that is row 0 of the keys.
    i64 first_row;
    // Keys in a row, and CTAs that share it.
    u32 length;
    u32 parts;
    // Columns to write per row.
    u32 count;
    // All ones for descending order, zero for ascending.
    u32 flip;
    u32 column_bits;
    // The length of the sorted runs that are merged, a power of two.
    u32 run;
};

// A CTA's row of keys.
struct KeyRow {
    u32 row, part;
    const u64* keys;
    const float* x;

    GYRE_INLINE explicit KeyRow(const SortParams& p) : row(blockIdx.x / p.parts), part(blockIdx.x % p.parts) {
        keys = p.keys + i64(row) * p.length;
        x = reinterpret_cast<const float*>(p.x + p.x_rows.offset(p.first_row + row));
    }

    static GYRE_INLINE u64 key_of(const SortParams& p, float value, u32 column) { return u64(sort_key(value, p.flip)) << p.column_bits | column; }

    // Stores a key that has reached `position`.
    GYRE_INLINE void put(const SortParams& p, u32 position, u64 key) const {
        if (p.next_keys) p.next_keys[i64(row) * p.length + position] = key;
        else if (position < p.count) p.results[(p.first_row + row) * p.count + position] = int(u32(key) & ((1u << p.column_bits) - 1));
    }
};
