// Keeps the subnormal operands of a convolution on a card whose MMA takes them for zeros.
//
// conv_mma multiplies each operand by 2^10, which makes every F16 normal, and divides the sums again. If that would overflow,
// the power is as much less as conv_pack has noted. A value is then lost only if it is under 2^-29 of the operand's largest.
#pragma once
#include "arch/mma.cuh"

constexpr int FULL_SHIFT = 10;

// How much of FULL_SHIFT each operand has no room for. It is the vector before the packed filters.
struct Excess {
    u32 filters, pixels, unused[2];

    static GYRE_INLINE Excess& before(const uint4* packed_filters) { return *reinterpret_cast<Excess*>(const_cast<uint4*>(packed_filters - 1)); }
};

template <int Count>
GYRE_INLINE void note_excess(u32& noted, const u16 (&f16)[Count]) {
    constexpr int TOP_EXPONENT = 30;
    int largest = 0;
#pragma unroll
    for (int i = 0; i < Count; ++i) largest = max(largest, f16[i] & 0x7fff);
    const int excess = min(largest >> 10, TOP_EXPONENT) + FULL_SHIFT - TOP_EXPONENT;
    // The comparisons only save atomics, so it does no harm if `noted` is stale.
    if (excess > 0 && excess > int(noted)) atomicMax(&noted, u32(excess));
}

template <int Count>
GYRE_INLINE void scale_up(uint4 (&vectors)[Count], u32 excess) {
    const u32 powers = (15 + FULL_SHIFT - excess) * 0x04000400u;
    const auto scaled = [&](u32 pair) { return fma_f16x2(pair, powers, 0x80008000u); };
#pragma unroll
    for (uint4& it : vectors) it = make_uint4(scaled(it.x), scaled(it.y), scaled(it.z), scaled(it.w));
}

// What undoes both operands' powers in a sum.
GYRE_INLINE float inverse_scale(const Excess& excess) { return __uint_as_float((127 - 2 * FULL_SHIFT + excess.filters + excess.pixels) << 23); }
