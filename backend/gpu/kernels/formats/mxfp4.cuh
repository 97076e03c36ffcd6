// An exponent, and nibbles that are 4-bit floats. Doubling those makes them integers, so the scale is halved.
#pragma once
#include "formats/block.cuh"

struct MXFP4 : Block<17, 1, TABLE_QUANTS> {
    static GYRE_INLINE u32 exponent(const StoredSubBlock& s) { return u8(s.covered(s.low, 0)); }
    static GYRE_INLINE float scale_of(u32 exponent) { return __uint_as_float(exponent < 2 ? 0x00200000u << exponent : (exponent - 1) << 23); }
    static GYRE_INLINE uint4 doubled_values() {
        return make_uint4(four_bytes(0, 1, 2, 3), four_bytes(4, 6, 8, 12), four_bytes(0, -1, -2, -3), four_bytes(-4, -6, -8, -12));
    }
    // The high bytes of F16 numbers that are 2^-14 times the low or the high nibbles of `word`, if masked by F16_FIELDS.
    static constexpr u32 F16_FIELDS = 0x8e008e00u;
    static GYRE_INLINE u32 f16_bytes(u32 word, bool are_high) { return pick_bits(0x80808080u, are_high ? word : word << 4, are_high ? word >> 3 : word << 1); }
    static GYRE_INLINE void load(StoredSubBlock& s, const u8* block, int) { s.cover<5>(s.low, block); }
    static GYRE_INLINE void decode(SubBlock& out, const StoredSubBlock& s, int) {
        out.set_scale(scale_of(exponent(s)));
#pragma unroll
        for (int i = 0; i < 4; ++i) out.look_up_nibbles(i, s.covered(s.low, 1 + 4 * i), doubled_values());
    }
};
