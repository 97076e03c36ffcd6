// The mask of sparse attention. A CTA hides a part of a row, and then copies those picked values that lie in that part.
// Threads that copy the same key store the same value.
#include "tile/indexer.cuh"

constexpr int MAX_THREADS = 1024;

struct TopKMaskParams {
    const u8* mask;
    const u8* picks;
    // These three may be null.
    const u8* scores;
    const u8* blocks;
    const u8* extra;
    u8* results;
    Indexer mask_rows, pick_rows, score_rows, extra_rows;
    i64 block_stride;
    // The first thread of this launch.
    i64 first;
    int width, parts, part_keys, pick_count, candidates, block_size, extra_count, is_f32;
};

template <class Bits>
GYRE_INLINE void mask_part(const TopKMaskParams& p, u32 hidden) {
    constexpr int VECTOR = 16 / sizeof(Bits);
    const i64 task = p.first / blockDim.x + blockIdx.x, row = task / p.parts;
    const int first = task % p.parts * p.part_keys, count = min(p.part_keys, p.width - first), thread = threadIdx.x, threads = blockDim.x;
    Bits* const results = reinterpret_cast<Bits*>(p.results) + row * p.width + first;
    const int head = min(count, int(-reinterpret_cast<u64>(results) % 16 / sizeof(Bits))), vectors = (count - head) / VECTOR;
    for (int at = thread; at < vectors; at += threads) reinterpret_cast<uint4*>(results + head)[at] = make_uint4(hidden, hidden, hidden, hidden);
    if (thread < count - vectors * VECTOR) results[thread < head ? thread : thread + vectors * VECTOR] = Bits(hidden);
    __syncthreads();

    const Bits* const mask = reinterpret_cast<const Bits*>(p.mask + p.mask_rows.offset(row)) + first;
    const auto keep = [&](u32 key) {
        if (key - first < u32(count)) results[key - first] = mask[key - first];
    };
    const u32* const picks = reinterpret_cast<const u32*>(p.picks + p.pick_rows.offset(row));
    const float* const scores = reinterpret_cast<const float*>(p.scores + p.score_rows.offset(row));
    for (u32 at = thread; at < u32(p.pick_count * p.block_size); at += threads) {
        const u32 pick = picks[at / p.block_size];
        if (pick >= u32(p.candidates) || (p.scores && !(scores[pick] > __uint_as_float(0xff800000u)))) continue;
        keep(p.blocks ? reinterpret_cast<const u32*>(p.blocks + pick * p.block_stride)[at % p.block_size] : pick);
    }
    for (int at = thread; at < p.extra_count; at += threads) keep(reinterpret_cast<const u32*>(p.extra + p.extra_rows.offset(row))[at]);
}

GYRE_KERNEL(MAX_THREADS, 1) gyre_top_k_mask(const TopKMaskParams p) {
    begin_kernel();
    if (p.is_f32) mask_part<u32>(p, 0xff800000u);
    else mask_part<u16>(p, 0xfc00fc00u);
}
