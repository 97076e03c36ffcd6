// A lane's share of a slab of block weights in shared memory, as the matrix cores take it for several rows of
// activations: of one row, word t of each half of every run, where t counts the four lanes that share the row.
#pragma once
#include "ops/matmul/gemv/run_pairs.cuh"

// Of a slab's eight runs, these many are read at a time.
constexpr int BATCH_RUNS = 4;

// A value is `scales[half] * code + offset`, and each code is a signed byte. No scale has more than 18 bits.
struct RunWords {
    u32 quants[2];
    float scales[2];
    float offset;
};

// Word t from byte `byte` of `words`, which is even.
GYRE_INLINE u32 word_after(const u32* words, int byte, u32 t) {
    const u32* const first = words + t + byte / 4;
    return byte % 4 == 0 ? first[0] : __byte_perm(first[0], first[1], 0x5432);
}

// The slab starts `at` bytes into `stage`, which is aligned.
template <class Format>
GYRE_INLINE void read_batch(RunWords (&runs)[BATCH_RUNS], const u8* stage, u32 at, int batch, u32 t);

template <>
GYRE_INLINE void read_batch<Q8_0>(RunWords (&runs)[BATCH_RUNS], const u8* stage, u32 at, int batch, u32 t) {
#pragma unroll
    for (int run = 0; run < BATCH_RUNS; ++run) {
        runs[run].scales[0] = low_half(load_pair(stage + at + (BATCH_RUNS * batch + run) * Q8_0::BYTES));
#pragma unroll
        for (int half = 0; half < 2; ++half) runs[run].quants[half] = word_after(reinterpret_cast<const u32*>(stage + at), (BATCH_RUNS * batch + run) * Q8_0::BYTES + 2 + 16 * half, t);
    }
}

// At the top of a byte and with its top bit flipped, a nibble is 16 * (code - 8).
template <>
GYRE_INLINE void read_batch<Q4_0>(RunWords (&runs)[BATCH_RUNS], const u8* stage, u32 at, int batch, u32 t) {
#pragma unroll
    for (int run = 0; run < BATCH_RUNS; ++run) {
        runs[run].scales[0] = low_half(load_pair(stage + at + (BATCH_RUNS * batch + run) * Q4_0::BYTES)) * (1.0f / 16.0f);
        const u32 nibbles = word_after(reinterpret_cast<const u32*>(stage + at), (BATCH_RUNS * batch + run) * Q4_0::BYTES + 2, t);
#pragma unroll
        for (int half = 0; half < 2; ++half) runs[run].quants[half] = ptx::mask_and_flip(half ? nibbles : nibbles << 4, 0xf0f0f0f0u, 0x80808080u);
    }
}

template <int PlanesAt>
GYRE_INLINE void read_nibble_planes(RunWords (&runs)[BATCH_RUNS], const u8* block, int batch, u32 t) {
    u32 head[4];
    load_wide<4>(head, block);
    const u32 scales = batch == 0 ? head[1] & 0x3f3f3f3fu : (head[3] & 0x0f0f0f0fu) | (head[1] >> 2 & 0x30303030u);
    const u32 minimums = batch == 0 ? head[2] & 0x3f3f3f3fu : (head[3] >> 4 & 0x0f0f0f0fu) | (head[2] >> 2 & 0x30303030u);
    const u32* const words = reinterpret_cast<const u32*>(block);
#pragma unroll
    for (int run = 0; run < BATCH_RUNS; ++run) {
        runs[run].scales[0] = times_byte(low_half(head[0]), scales, run);
        runs[run].offset = times_byte(-high_half(head[0]), minimums, run);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            runs[run].quants[half] = byte_fields(word_after(words, PlanesAt + 64 * batch + run / 2 * 32 + 16 * half, t), run % 2 * 4, 4);
            if (PlanesAt > 16) runs[run].quants[half] |= byte_fields(word_after(words, 16 + 16 * half, t), BATCH_RUNS * batch + run, 1) << 4;
        }
    }
}

template <>
GYRE_INLINE void read_batch<Q4_K>(RunWords (&runs)[BATCH_RUNS], const u8* stage, u32 at, int batch, u32 t) {
    read_nibble_planes<16>(runs, stage + at, batch, t);
}

template <>
GYRE_INLINE void read_batch<Q5_K>(RunWords (&runs)[BATCH_RUNS], const u8* stage, u32 at, int batch, u32 t) {
    read_nibble_planes<48>(runs, stage + at, batch, t);
}

// At the top of a byte and with their top bit flipped, six bits are 4 * (code - 32).
template <>
GYRE_INLINE void read_batch<Q6_K>(RunWords (&runs)[BATCH_RUNS], const u8* stage, u32 at, int batch, u32 t) {
    const u32 misalignment = at % 4;
    const u32* const words = reinterpret_cast<const u32*>(stage + (at - misalignment));
    const auto word = [&](int byte, u32 later) { return __funnelshift_r(words[later + byte / 4], words[later + byte / 4 + 1], 8 * misalignment); };
    const float unit = low_half(load_pair(stage + at + 208)) * 0.25f;
#pragma unroll
    for (int run = 0; run < BATCH_RUNS; ++run) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            runs[run].scales[half] = times_byte(unit, word(192 + run / 2 * 4, 2 * batch) ^ 0x80808080u, run % 2 * 2 + half, 128.0f);
            const u32 nibbles = word(run % 2 * 32 + 16 * half, 16 * batch + t), tops = word(128 + 16 * half, 8 * batch + t);
            const u32 low = run & 2 ? nibbles >> 2 : nibbles << 2;
            runs[run].quants[half] = ptx::mask_and_flip(low, 0x3c3c3c3cu, ptx::mask_and_flip(tops << (6 - 2 * run), 0xc0c0c0c0u, 0x80808080u));
        }
    }
}
