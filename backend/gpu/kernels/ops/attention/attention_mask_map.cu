// Sorts the patches of a mask, so that attention skips the hidden ones and reads only the mixed ones. A block
// takes a patch. The mask has one plane, and its rows start and end at multiples of 16 bytes.
#include "ops/attention/mask_map.cuh"

constexpr int THREADS = 128;
constexpr int CHUNKS = SURVEY_KEYS / 8;
constexpr int LOADS = 4;

struct AttentionMaskMapParams {
    AttentionParams layer;
    MaskMap survey;
    int tile_rows;
};

GYRE_KERNEL(THREADS, 8) gyre_attention_mask_map(const AttentionMaskMapParams params) {
    __shared__ u32 findings[THREADS / WARP][CHUNKS];
    constexpr u32 SEEN = 0xff, NONZERO = 0x100;
    const AttentionParams& p = params.layer;
    const u32 patches = divide_up(p.positions, SURVEY_KEYS), tile = blockIdx.x / patches, chunk = threadIdx.x % CHUNKS;
    const int key = blockIdx.x % patches * SURVEY_KEYS + 8 * chunk, first_row = tile % p.row_tiles * params.tile_rows;
    const int last_query = min((first_row + params.tile_rows - 1) / p.group, p.query_count - 1);
    const u8* const column = p.mask + tile / p.row_tiles * p.mask_strides[2] + 2 * key;
    begin_kernel();

    u32 found = key < p.positions ? 0 : NONZERO;
    for (int query = first_row / p.group + threadIdx.x / CHUNKS; query <= last_query && key < p.positions; query += LOADS * THREADS / CHUNKS) {
        uint4 entries[LOADS];
#pragma unroll
        for (int i = 0; i < LOADS; ++i) {
            entries[i] = *reinterpret_cast<const uint4*>(column + min(query + i * THREADS / CHUNKS, last_query) * p.mask_strides[0]);
        }
#pragma unroll
        for (int i = 0; i < LOADS; ++i) {
            const u32 pairs[4] = {entries[i].x, entries[i].y, entries[i].z, entries[i].w};
            if ((pairs[0] | pairs[1] | pairs[2] | pairs[3]) & 0x7fff7fff) found |= NONZERO;
#pragma unroll
            for (int k = 0; k < 8; ++k) found |= u32(u16(pairs[k / 2] >> k % 2 * 16) != HIDDEN_BY_MASK) << k;
        }
    }
    found |= shuffle_xor(found, CHUNKS);
    if (threadIdx.x % WARP < CHUNKS) findings[threadIdx.x / WARP][chunk] = found;
    __syncthreads();
    if (threadIdx.x >= WARP) return;
#pragma unroll
    for (int warp = 1; warp < THREADS / WARP; ++warp) found |= findings[warp][chunk];
    if (threadIdx.x < CHUNKS) params.survey.seen[i64(blockIdx.x) * CHUNKS + chunk] = u8(found);
    const bool is_seen = __ballot_sync(0xffffffffu, found & SEEN), is_nonzero = __ballot_sync(0xffffffffu, found & NONZERO);
    if (threadIdx.x == 0) params.survey.kinds[blockIdx.x] = !is_seen ? PATCH_HIDDEN : is_nonzero ? PATCH_MIXED : PATCH_ZERO;
}
