// FP8 weights, for the kernels that multiply F16 on tensor cores. They see each 32 as a block with a scale of 1. Rows are
// aligned to 16 bytes.
#pragma once
#include "arch/fp8.cuh"
#include "formats/block.cuh"

// `Type` is an `element`.
template <u32 Type>
struct Fp8 : Block<SUB_BLOCK, 1, 0> {
    static GYRE_INLINE void load(StoredSubBlock& s, const u8* block, int) { load_wide<SUB_BLOCK_WORDS>(s.low, block); }
    static GYRE_INLINE void decode(SubBlock& out, const StoredSubBlock& s, int) {
        out.set_scale(1.0f);
        out.fp8_type = Type;
#pragma unroll
        for (int i = 0; i < SUB_BLOCK_WORDS; ++i) out.quants[i] = s.low[i];
    }

    // Sixteen values as pairs of F16.
    static GYRE_INLINE void load_f16(u32 (&pairs)[8], const u8* from) {
        u32 words[4];
        load_wide<4>(words, from);
#pragma unroll
        for (int i = 0; i < 8; ++i) pairs[i] = Type == element::F8_E4M3 ? widen_e4m3_pair(words[i / 2] >> i % 2 * 16) : __byte_perm(words[i / 2], 0, i % 2 ? 0x3424 : 0x1404);
    }
};

using F8_E4M3 = Fp8<element::F8_E4M3>;
using F8_E5M2 = Fp8<element::F8_E5M2>;
