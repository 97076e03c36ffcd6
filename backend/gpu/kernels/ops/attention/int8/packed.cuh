// The operands of INT8 attention, as attention_int8_pack.cu leaves them in scratch memory.
//
// As in SageAttention, the keys and the values first lose their means. Softmax ignores the keys' mean, and the values' is
// added back to the output. Every row is then rotated, which spreads out its outliers. The rotations of queries and keys
// cancel, and the output is rotated back. A query has one scale, and so have the keys of a tile and its values.
//
// HEAD: the head size, 64 or 128. Narrower heads are padded with zeros.
#pragma once
#include "ops/attention/problem.cuh"

constexpr int TILE_KEYS = 128;
// Values are stored unsigned, with this zero point.
constexpr int VALUE_ZERO = 128;

// Rows of `Bytes` bytes, in core matrices of eight rows by 16 bytes, which wgmma and `ldmatrix` read with no bank conflict.
template <int Rows, int Bytes>
struct CoreMatrices {
    uint4 vectors[Rows / 8][Bytes / 16][8];

    GYRE_INLINE uint4& at(u32 row, u32 vector) { return vectors[row / 8][vector][row % 8]; }
};

using PackedRows = CoreMatrices<TILE_KEYS, HEAD>;
// Transposed. Within each 16, the keys are in the order of `key_at`.
using PackedValues = CoreMatrices<HEAD, TILE_KEYS>;

// A lane has two adjacent keys of each atom of scores, and four adjacent bytes of an A fragment. This order of the keys
// makes those the same keys.
constexpr GYRE_INLINE int key_at(int byte) { return byte / 16 * 16 + byte / 2 % 2 * 8 + byte / 4 % 4 * 2 + byte % 2; }
// Its inverse, within 16 keys.
GYRE_INLINE u32 byte_of(u32 key) { return key / 2 % 4 * 4 + key / 8 * 2 + key % 2; }

// Past the last key, a tile repeats it.
struct PackedTile {
    PackedRows keys;
    PackedValues values;
};

// One pass takes some KV heads, which the grid's y numbers. The arrays have a part for each.
struct AttentionInt8Params {
    // It has one query tile for each KV head.
    AttentionParams common;
    // PackedRows[query_blocks]. Past the last query, they repeat it.
    u8* queries;
    // One for each row of those. They include the op's scale, in log2 units.
    float* query_scales;
    // PackedTile[kv_tiles].
    u8* tiles;
    // For each tile, that of its keys and that of its values.
    float2* tile_scales;
    // Of each column of the keys, and then of the values.
    float* means;
    u32 query_blocks;
    u32 kv_tiles;
    // Among the KV heads of all sequences.
    u32 first_head;

    GYRE_INLINE QueryTile rows() const { return QueryTile(common, first_head + blockIdx.y, 0, 1 << 30); }
    GYRE_INLINE PackedRows* own_queries() const { return reinterpret_cast<PackedRows*>(queries) + blockIdx.y * query_blocks; }
    GYRE_INLINE float* own_query_scales() const { return query_scales + blockIdx.y * query_blocks * TILE_KEYS; }
    GYRE_INLINE PackedTile* own_tiles() const { return reinterpret_cast<PackedTile*>(tiles) + blockIdx.y * kv_tiles; }
    GYRE_INLINE float2* own_tile_scales() const { return tile_scales + blockIdx.y * kv_tiles; }
    GYRE_INLINE float* own_means(bool of_values) const { return means + (2 * blockIdx.y + of_values) * HEAD; }
    GYRE_INLINE const u8* own_head(const AttentionTensor& cache) const { return cache.head(rows().cache_head, rows().cache(common)); }
};

// Eight F16 numbers of a row, from `column` on. They are zeros from `width` on.
GYRE_INLINE void load_halves(float* to, const u8* row, int column, int width) {
    const uint4 bits = column < width ? *reinterpret_cast<const uint4*>(row + 2 * column) : make_uint4(0, 0, 0, 0);
    const u32 words[] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
    for (int i = 0; i < 8; ++i) to[i] = half_to_float(u16(words[i / 2] >> i % 2 * 16));
}
