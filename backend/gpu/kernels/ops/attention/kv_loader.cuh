// The way from a cache of any type into shared memory.
#pragma once
#include "ops/attention/problem.cuh"
#include "formats/dispatch.cuh"

// A tile has this many keys, and is staged this many of their values at a time.
constexpr int TILE_KEYS = 64;
constexpr int SLICE = 64;
constexpr int SLICE_VECTORS = SLICE / 4;
// The spare vector puts the rows in different banks.
using SliceRow = float4[SLICE_VECTORS + 1];

// A key of the current tile that some query sees is marked with the tile's number.
struct alignas(8) KeyMark {
    int tile;
    int cache_row;
};

// The rows of one cache head that a tile needs. Those of hidden keys are never read, and are staged as zeros.
struct TileSource {
    const u8* head;
    const KeyMark* marks;
    int tile;

    GYRE_INLINE bool is_seen(int key) const { return marks[key].tile == tile; }
    GYRE_INLINE const u8* row(const AttentionTensor& cache, int key) const { return head + marks[key].cache_row * cache.strides[0]; }
};

GYRE_INLINE float4 as_floats(const uint4& bits) {
    return make_float4(__uint_as_float(bits.x), __uint_as_float(bits.y), __uint_as_float(bits.z), __uint_as_float(bits.w));
}

// Aligned floats of 16 bits or of 8, with all of a thread's loads in flight together.
template <int Threads, bool IsFp8>
GYRE_INLINE void stage_narrow_floats(SliceRow* slice, const AttentionTensor& cache, const TileSource& source, int first) {
    constexpr int STEP = Threads / SLICE_VECTORS, LOADS = TILE_KEYS / STEP;
    const int vector = threadIdx.x % SLICE_VECTORS, first_key = threadIdx.x / SLICE_VECTORS;
    uint4 stored[LOADS];
#pragma unroll
    for (int n = 0; n < LOADS; ++n) {
        const int key = first_key + n * STEP;
        stored[n] = make_uint4(0, 0, 0, 0);
        if (source.is_seen(key) && first + 4 * vector < cache.width) stored[n] = load_vec4(IsFp8 ? FORMAT_F8_E4M3 : FORMAT_F16, source.row(cache, key), first / 4 + vector);
    }
#pragma unroll
    for (int n = 0; n < LOADS; ++n) {
        const uint4 bits = IsFp8                               ? widen_vec4(FORMAT_F8_E4M3, stored[n])
                           : cache.values.format == FORMAT_F16 ? widen_vec4(FORMAT_F16, stored[n])
                                                               : widen_vec4(FORMAT_BF16, stored[n]);
        slice[first_key + n * STEP][vector] = as_floats(bits);
    }
}

template <int Threads>
GYRE_INLINE void stage_floats(SliceRow* slice, const AttentionTensor& cache, const TileSource& source, int first) {
    const int vector = threadIdx.x % SLICE_VECTORS;
#pragma unroll 1
    for (int key = threadIdx.x / SLICE_VECTORS; key < TILE_KEYS; key += Threads / SLICE_VECTORS) {
        uint4 stored = make_uint4(0, 0, 0, 0);
        if (source.is_seen(key)) stored = cache.values.vec4(source.row(cache, key), first / 4 + vector, cache.width);
        slice[key][vector] = as_floats(widen_vec4(cache.values.format, stored));
    }
}

// A thread takes a block, which in every format of a cache is one sub-block.
GYRE_INLINE void stage_blocks(SliceRow* slice, const AttentionTensor& cache, const TileSource& source, int first) {
    const int key = threadIdx.x % TILE_KEYS, sub_block = threadIdx.x / TILE_KEYS;
    if (sub_block >= SLICE / SUB_BLOCK) return;
    SubBlock decoded{};
    if (source.is_seen(key) && first + sub_block * SUB_BLOCK < cache.width) {
        const u8* const row = source.row(cache, key);
        StoredSubBlock stored{};
#define GYRE_CASE(Format) \
    case FORMAT_##Format: load_row_sub_block<Format>(stored, row, first / SUB_BLOCK + sub_block), Format::decode(decoded, stored, 0); break;
        switch (cache.values.format) { GYRE_CACHE_FORMATS(GYRE_CASE) }
#undef GYRE_CASE
    }
#pragma unroll
    for (int word = 0; word < SUB_BLOCK_WORDS; ++word) {
        const auto value = [&](int i) {
            return fmaf(decoded.scales[0], float(i8(decoded.quants[word] >> 8 * i) - decoded.zero_point), decoded.offsets[0]);
        };
        slice[key][sub_block * SUB_BLOCK_WORDS + word] = make_float4(value(0), value(1), value(2), value(3));
    }
}

// Stages the tile's values from `first` on as F32. Those past the head's end are zero.
template <int Threads>
GYRE_INLINE void stage_slice(SliceRow* slice, const AttentionTensor& cache, const TileSource& source, int first) {
    static_assert(Threads >= TILE_KEYS * SLICE / SUB_BLOCK, "each block has a thread");
    if (cache.values.has_blocks()) {
        stage_blocks(slice, cache, source, first);
    } else if (cache.values.format != FORMAT_F32 && cache.values.has_vec4 && cache.width % 4 == 0) {
        if (cache.values.format == FORMAT_F8_E4M3) stage_narrow_floats<Threads, true>(slice, cache, source, first);
        else stage_narrow_floats<Threads, false>(slice, cache, source, first);
    } else {
        stage_floats<Threads>(slice, cache, source, first);
    }
}
