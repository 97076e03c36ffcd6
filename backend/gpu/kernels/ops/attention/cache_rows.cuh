// How the tensor-core kernels bring rows of a cache into shared memory. Rows of F16 or BF16 are copied as they are.
// Quantized rows, which include those of FP8, are copied to a staging buffer and then dequantized to F16.
#pragma once
#include "formats/dispatch.cuh"
#include "formats/fp8.cuh"
#include "ops/attention/problem.cuh"

GYRE_INLINE bool is_quantized(const AttentionTensor& cache) { return cache.values.format != FORMAT_F16 && cache.values.format != FORMAT_BF16; }

GYRE_INLINE u32 misalignment_of(const u8* row) { return u32(reinterpret_cast<u64>(row)) % 16; }

// `Lanes` threads copy a row of `Vectors` 16-byte vectors, of which the first `bytes` are read and the rest are zero. The
// thread's first vector is `lane`, and `at(more)` is the place of the one `more` further on.
template <int Lanes, int Vectors, bool WholeVectors, class At>
GYRE_INLINE void copy_row(At at, const u8* row, int bytes, int lane) {
#pragma unroll
    for (int more = 0; more < Vectors; more += Lanes) {
        if (more + Lanes > Vectors && lane >= Vectors - more) break;
        const u8* const from = row + 16 * lane + 16 * more;
        const int left = bytes - 16 * lane - 16 * more;
#if GYRE_CP_ASYNC
        ptx::cp_async(at(more), from, WholeVectors ? (left > 0 ? 16 : 0) : max(0, min(left, 16)));
#else
        *at(more) = left > 0 ? *reinterpret_cast<const uint4*>(from) : make_uint4(0, 0, 0, 0);
#endif
    }
}

// A quantized row of up to `Width` values, as the aligned vectors that cover it. It is an odd number of vectors long,
// which spreads consecutive rows over the banks.
template <int Width>
struct StagedRow {
    static constexpr int VECTORS = (Width / SUB_BLOCK * Q8_0::BYTES + 14 + 15) / 16;
    uint4 vectors[VECTORS + VECTORS % 2];
    // The bytes before the row's first.
    u32 skipped;

    // What lies past the row's end becomes zeros, which every format decodes as zeros.
    template <int Lanes>
    GYRE_INLINE void fetch(const u8* row, u32 misalignment, int row_bytes, int lane) {
        if (lane == 0) skipped = misalignment;
        copy_row<Lanes, VECTORS, false>([&](int more) { return vectors + lane + more; }, row - misalignment, row_bytes + misalignment, lane);
    }

    GYRE_INLINE const u8* bytes() const { return reinterpret_cast<const u8*>(vectors) + skipped; }
};

// `Threads` threads stage `Keys` rows of a head, `Lanes` to a row. `own_row` is the cache row of key `lane % Keys`. For
// a negative one they stage row 0, which the kernel must mask.
template <int Threads, int Lanes, int Keys, int Width>
GYRE_INLINE void stage_rows(StagedRow<Width>* staged, const AttentionTensor& cache, const u8* head, int own_row, u32 thread) {
    const u32 stride = u32(cache.strides[0]), first_key = thread / Lanes, lane = thread % Lanes, row_or_first = max(own_row, 0);
    const auto offset_of = [&](u32 key) { return u64(shuffle_xor(row_or_first, thread % WARP ^ key)) * stride; };
    // If all rows are aligned alike, the sizes of a lane's copies are computed once.
    if (stride % 16 == 0) {
#pragma unroll
        for (u32 more = 0; more < Keys; more += Threads / Lanes) {
            staged[first_key + more].template fetch<Lanes>(head + offset_of(first_key + more), misalignment_of(head), cache.row_bytes, lane);
        }
    } else {
#pragma unroll 1
        for (u32 more = 0; more < Keys; more += Threads / Lanes) {
            const u8* const row = head + offset_of(first_key + more);
            staged[first_key + more].template fetch<Lanes>(row, misalignment_of(row), cache.row_bytes, lane);
        }
    }
}

// The values of a block as pairs of F16, each rounded once.
template <class Format>
GYRE_INLINE void dequantize_block(u32 (&pairs)[SUB_BLOCK / 2], const StoredSubBlock& stored) {
    if constexpr (IS_SAME<Format, F8_E4M3>) {
#pragma unroll
        for (int i = 0; i < SUB_BLOCK / 2; ++i) pairs[i] = widen_e4m3_pair(stored.low[i / 2] >> i % 2 * 16);
    } else {
        constexpr bool IS_SIGNED = Format::FEATURES & SIGNED_QUANTS;
        SubBlock decoded;
        Format::decode(decoded, stored, 0);
        const u32 origin = QUANT_ORIGIN + (IS_SIGNED ? 128 : decoded.zero_point) * 0x10001u;
        const u32 scale = pack_pair<false>(decoded.scales[0], decoded.scales[0]);
        const u32 offset = Format::FEATURES & HAS_OFFSETS ? pack_pair<false>(decoded.offsets[0], decoded.offsets[0]) : 0x80008000u;
#pragma unroll
        for (int i = 0; i < SUB_BLOCK / 2; ++i) {
            const u32 quants = decoded.quants[i / 2] ^ (IS_SIGNED ? 0x80808080u : 0);
            pairs[i] = fma_f16x2(sub_f16x2(__byte_perm(quants, QUANT_ORIGIN, i % 2 ? 0x5352 : 0x5150), origin), scale, offset);
        }
    }
}

// `Threads` threads dequantize `Keys` rows of `Width` values. Thread t takes blocks of key `t % Keys`, whose row is `row`.
// Its blocks from `present` on are zeros. `at(vector, more)` is the place of that row's vector `vector + more`, where the
// two share no bit. Neighbouring threads have the same block of eight rows, so their stores to a swizzled tile cover all
// the banks.
template <class Format, int Threads, int Keys, int Width, class At>
GYRE_INLINE void dequantize_rows(u32 thread, const u8* row, u32 present, At at) {
    constexpr u32 BLOCKS = Width / SUB_BLOCK, STEP = Threads / Keys;
    // The next eight rows go in another order, which spreads the loads over more banks.
    const u32 flip = BLOCKS % 4 == 0 ? thread % Keys / 8 % 2 * 2 : 0;
    StoredSubBlock stored{};
    const auto load = [&](u32 i) {
        if (i < BLOCKS && (i ^ flip) < present) load_row_sub_block<Format>(stored, row, i ^ flip);
        else if (present < BLOCKS) stored = {};
    };
    load(thread / Keys);
#pragma unroll 1
    for (u32 i = thread / Keys; i < BLOCKS; i += STEP) {
        u32 pairs[SUB_BLOCK / 2];
        const StoredSubBlock current = stored;
        // The compiler cannot move a load above the stores, which might alias it.
        if (STEP < BLOCKS) load(i + STEP);
        dequantize_block<Format>(pairs, current);
#pragma unroll
        for (int v = 0; v < 4; ++v) *at(4 * (i ^ flip), v) = make_uint4(pairs[4 * v], pairs[4 * v + 1], pairs[4 * v + 2], pairs[4 * v + 3]);
    }
}

template <int Threads, int Keys, int Width, class At>
GYRE_INLINE void dequantize_rows(int format, u32 thread, const u8* row, u32 present, At at) {
#define GYRE_CASE(Format) \
    case FORMAT_##Format: return dequantize_rows<Format, Threads, Keys, Width>(thread, row, present, at);
    switch (format) { GYRE_CACHE_FORMATS(GYRE_CASE) GYRE_CASE(F8_E4M3) }
#undef GYRE_CASE
}
