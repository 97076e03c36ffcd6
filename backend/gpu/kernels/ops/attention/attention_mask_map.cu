// Builds the mask block map, so that attention skips fully masked blocks and reads the mask only in mixed ones. A CTA
// takes one block. The mask has one plane, and its rows start and end at multiples of 16 bytes. A key that is missing
// from its volume's row list counts as masked.
#include "ops/attention/mask_map.cuh"

constexpr int THREADS = 128;
constexpr int ROW_VECTORS = MASK_BLOCK_KEYS / 8;
constexpr int LOADS = 4;

// The first `keys` keys of each KV split of each of `heads` KV heads. A split starts at a whole KV tile.
struct KeyPrefetch {
    u32 heads;
    u32 splits;
    int tile_keys;
    int keys;
    int has_values;
};

struct AttentionMaskMapParams {
    AttentionParams common;
    MaskMap mask_map;
    int tile_rows;
    // Whether each volume of the mask has a row list of its own.
    int has_row_lists;
    KeyPrefetch key_prefetch;
};

// Long decode is bound by memory, which would idle until the main kernel has the map.
GYRE_INLINE void prefetch_first_keys(const AttentionParams& p, const KeyPrefetch& first) {
#pragma unroll 1
    for (u32 item = blockIdx.x; item < first.heads * first.splits; item += gridDim.x) {
        const QueryTile q_tile(p, item % first.heads, 0, 1);
        const int start = u32(divide_up(p.positions, first.tile_keys)) * (item / first.heads) / first.splits * first.tile_keys;
#pragma unroll 1
        for (int key = start + threadIdx.x; key < min(start + first.keys, p.positions); key += THREADS) {
            prefetch(p.keys.head(q_tile.cache_head, q_tile.cache(p)) + key * p.keys.strides[0], p.keys.row_bytes);
            if (first.has_values) prefetch(p.values.head(q_tile.cache_head, q_tile.cache(p)) + key * p.values.strides[0], p.values.row_bytes);
        }
    }
}

GYRE_KERNEL(THREADS, 8) gyre_attention_mask_map(const AttentionMaskMapParams params) {
    __shared__ u32 warp_flags[THREADS / WARP][ROW_VECTORS];
    constexpr u32 VISIBLE = 0xff, NONZERO = 0x100;
    const AttentionParams& p = params.common;
    const u32 row_blocks = divide_up(p.positions, MASK_BLOCK_KEYS), tile = blockIdx.x / row_blocks, vector = threadIdx.x % ROW_VECTORS;
    const int key = blockIdx.x % row_blocks * MASK_BLOCK_KEYS + 8 * vector, first_row = tile % p.row_tiles * params.tile_rows;
    const int last_query = min((first_row + params.tile_rows - 1) / p.gqa_ratio, p.query_count - 1);
    const u8* const column = p.mask + tile / p.row_tiles * p.mask_strides[2] + 2 * key;
    prefetch_first_keys(p, params.key_prefetch);
    begin_kernel();

    u32 absent = key < p.positions ? 0 : VISIBLE;
    if (params.has_row_lists) {
#pragma unroll
        for (int k = 0; k < 8; ++k) absent |= u32(p.listed_row(tile / p.row_tiles, key + k) < 0) << k;
    }
    u32 flags = absent ? NONZERO : 0;
    for (int query = first_row / p.gqa_ratio + threadIdx.x / ROW_VECTORS; query <= last_query && key < p.positions; query += LOADS * THREADS / ROW_VECTORS) {
        uint4 mask_values[LOADS];
#pragma unroll
        for (int i = 0; i < LOADS; ++i) {
            mask_values[i] = *reinterpret_cast<const uint4*>(column + min(query + i * THREADS / ROW_VECTORS, last_query) * p.mask_strides[0]);
        }
#pragma unroll
        for (int i = 0; i < LOADS; ++i) {
            const u32 pairs[4] = {mask_values[i].x, mask_values[i].y, mask_values[i].z, mask_values[i].w};
            if ((pairs[0] | pairs[1] | pairs[2] | pairs[3]) & 0x7fff7fff) flags |= NONZERO;
#pragma unroll
            for (int k = 0; k < 8; ++k) flags |= u32(u16(pairs[k / 2] >> k % 2 * 16) != MASKED_F16) << k;
        }
    }
    flags &= ~absent;
    flags |= shuffle_xor(flags, ROW_VECTORS);
    if (threadIdx.x % WARP < ROW_VECTORS) warp_flags[threadIdx.x / WARP][vector] = flags;
    __syncthreads();
    if (threadIdx.x >= WARP) return;
#pragma unroll
    for (int warp = 1; warp < THREADS / WARP; ++warp) flags |= warp_flags[warp][vector];
    if (threadIdx.x < ROW_VECTORS) params.mask_map.visible[i64(blockIdx.x) * ROW_VECTORS + vector] = u8(flags);
    const u32 visible = ballot(flags & VISIBLE), nonzero = ballot(flags & NONZERO);
    // Each quarter is four lanes.
    const u32 quarter = 15u << threadIdx.x % 4 * 4;
    const u8 kind = u8((visible & quarter ? HAS_VISIBLE : 0) | (nonzero & quarter ? HAS_NONZERO : 0));
    if (threadIdx.x < 4) reinterpret_cast<u8*>(params.mask_map.kinds + blockIdx.x)[threadIdx.x] = kind;
}
